//! Datagrams on a function's socket link, from its peer and from a stranger. The peer is a mirror.

use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use hwmodel::roce::ICRC_BYTES;
use hwmodel::wqe::SendOpcode;
use nicsim::{Embedded, seal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, SocketAddrAny, recvfrom, sendto};

use crate::Reached;
use crate::card::{ADDRESS, Bus, Card, Network, PLAIN, SHARED, XRC};
use crate::frames::spoil;
use crate::input::Input;
use crate::memory::{LeakDetector, Memory};
use crate::mirror::{PEER, reflect};
use crate::work::Quality;

const DATAGRAMS: usize = 3;
/// Less than libFuzzer allows an input.
const PATIENCE: Duration = Duration::from_secs(15);
const MOMENT: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000 };

impl Bus for Embedded {
    /// None, so that the load on the machine fails no request.
    const ACK_TIMEOUT: u8 = 0;

    fn config_write(&mut self, offset: u64, data: &[u8]) {
        Embedded::config_write(self, offset, data);
    }

    fn bar_write(&mut self, offset: u64, data: &[u8]) {
        Embedded::bar_write(self, offset, data);
    }
}

struct Scene {
    card: Card<Embedded>,
    peer: OwnedFd,
    /// The function's socket, once it has sent something.
    link: Option<SocketAddrAny>,
    leaks: LeakDetector,
}

impl Scene {
    /// The function's next frame as it would come back, without its CRC.
    fn reflection(&mut self) -> Option<Vec<u8>> {
        self.card.bus.progress();
        self.card.poll();
        _ = poll(&mut [PollFd::new(&self.peer, PollFlags::IN)], Some(&MOMENT));
        let mut frame = vec![0; 8192];
        let (len, _, from) = recvfrom(&self.peer, &mut frame[..], RecvFlags::DONTWAIT).ok()?;
        frame.truncate(len - ICRC_BYTES);
        self.leaks.check(&frame);
        self.link = from;
        Some(reflect(frame))
    }

    fn send(&self, from: &OwnedFd, datagram: &[u8]) {
        // A full socket loses it.
        _ = sendto(from, datagram, SendFlags::DONTWAIT, self.link.as_ref().expect("a message has crossed"));
    }

    fn converse(&mut self) {
        for _ in 0..16 {
            let Some(mut frame) = self.reflection() else { return };
            seal(&mut frame);
            self.send(&self.peer, &frame);
        }
    }

    /// Sees a message cross both ways. Bad datagrams that are still on their way may spoil the first tries.
    fn prove(&mut self) {
        let (start, received, plain) = (Instant::now(), self.card.completions.received, &mut Input::new(&[]));
        for round in 0u32.. {
            assert!(start.elapsed() < PATIENCE, "the link no longer carries a message");
            if round == 0 || round >= 32 && round.is_power_of_two() {
                self.card.reconnect(DATAGRAMS);
                let request = self.card.transfer(plain, DATAGRAMS, SendOpcode::SEND);
                self.card.submit(plain, DATAGRAMS, request, Quality::Sound);
            }
            self.converse();
            if self.card.completions.received > received {
                return;
            }
        }
    }
}

pub fn run(input: &mut Input) -> Reached {
    let folder = tempfile::Builder::new().prefix("fuzz-").tempdir().unwrap();
    let (peer, stranger, options, medium): (OwnedFd, OwnedFd, _, _) = if input.any() {
        let [peer, stranger] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let options = format!("udp=127.0.0.1:0,peer={}", peer.local_addr().unwrap());
        (peer.into(), stranger.into(), options, Reached::UDP_LINK)
    } else {
        let [own, peer] = ["link", "peer"].map(|name| folder.path().join(name));
        let options = format!("unix={},peer={}", own.display(), peer.display());
        let (peer, stranger) = (UnixDatagram::bind(peer).unwrap(), UnixDatagram::unbound().unwrap());
        (peer.into(), stranger.into(), options, Reached::UNIX_LINK)
    };
    let fabric = folder.path().file_name().unwrap().display();
    let memory = Memory::new();
    let function =
        Embedded::start(format!("{options},fabric={fabric},address={ADDRESS}").parse().unwrap()).unwrap();
    #[allow(unsafe_code, reason = "lends memory to the function")]
    // SAFETY: the card drops its function before its memory.
    unsafe {
        memory.lend(|iova, start, len| function.dma_map(iova, start, len, true));
    }
    let network = input.pick(&[Network::Ipv4, Network::TaggedIpv6]);
    let card = Card::start(function, memory, network, input.pick(&[PLAIN, XRC]), PEER);
    let mut scene = Scene { card, peer, link: None, leaks: LeakDetector::new(input) };
    scene.prove();

    let mut spoilt = Reached::empty();
    // Fewer steps than would overrun the completion queue, which no later message could mend.
    for _ in 0..24 {
        let Some(step) = input.step(8) else { break };
        match step {
            0..3 => scene.card.post(input, Quality::Sound),
            3 => scene.converse(),
            4..7 => {
                let Some(mut frame) = scene.reflection() else { continue };
                // With the right CRC, the damage gets past the link.
                spoil(&mut frame, input);
                seal(&mut frame);
                match input.below(8) {
                    5 => frame.resize(input.pick(&[0, 13, 60, 4224, 4225, 9000, 65_000]), 0),
                    6 => input.damage(&mut frame),
                    _ => {}
                }
                scene.send(if input.one_in(8) { &stranger } else { &scene.peer }, &frame);
                spoilt = medium;
            }
            _ if input.any() => scene.card.reconnect(input.below(SHARED)),
            _ => scene.send(&scene.peer, input.bytes(100)),
        }
    }
    scene.converse();
    scene.prove();
    scene.card.check_guards();
    scene.card.reached | spoilt
}
