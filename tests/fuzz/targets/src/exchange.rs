//! The address exchange, from a peer that has a real queue pair and a damaged greeting. It meets a blocking
//! handshake or a listener, on loopback.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use bareverbs::testing::Fabric;
use bareverbs::{
    Access, CompletionQueue, Endpoint, Export, HubOptions, Listener, MAX_PRIVATE_DATA, Notice,
    ProtectionDomain, QpOptions, QueuePair, Region,
};

use crate::input::Input;
use crate::memory::GUARD;

const PATIENCE: Duration = Duration::from_secs(60);
const HEADER_BYTES: usize = 7;
const MESSAGE: [u8; 8] = *b"verified";

/// Devices take too long to open for each input.
struct Stage {
    domain: ProtectionDomain,
    cq: CompletionQueue,
    socket: TcpListener,
    listener: Listener,
    /// A word for the peer to write, between guards.
    region: Region,
    export: Export,
    peer_domain: ProtectionDomain,
    peer_cq: CompletionQueue,
}

thread_local!(static STAGE: RefCell<Stage> = RefCell::new(Stage::new().unwrap()));

/// A greeting and the confirmation after it.
fn speech(own: &Endpoint, input: &mut Input) -> Vec<u8> {
    let private = vec![0x33; input.pick(&[0, 5, MAX_PRIVATE_DATA, MAX_PRIVATE_DATA + 1])];
    let mut header = [&b"BVRB\x01"[..], &(private.len() as u16).to_be_bytes()].concat();
    let mut endpoint = own.to_bytes();
    match input.below(6) {
        2 => input.damage(&mut header),
        3 | 4 => input.damage(&mut endpoint),
        5 => header[3] = b'N',
        _ => {}
    }
    let mut speech = [&header[..], &endpoint, &private, b"R"].concat();
    if input.one_in(4) {
        speech.truncate(input.below(speech.len()));
        speech.extend(input.bytes(64));
    }
    speech
}

impl Stage {
    fn new() -> bareverbs::Result<Self> {
        let [domain, peer_domain] = Fabric::new().domains()?;
        let region = domain.region(24)?;
        Ok(Self {
            cq: domain.device().completion_queue(16)?,
            socket: TcpListener::bind("127.0.0.1:0").unwrap(),
            listener: Listener::bind(&domain, "127.0.0.1:0", &domain.pool(4, 64)?, &HubOptions::default())?,
            export: region.export(8..16, Access::WRITE)?,
            region,
            peer_cq: peer_domain.device().completion_queue(16)?,
            domain,
            peer_domain,
        })
    }

    /// If the peer's endpoint came through unharmed, it must be able to write.
    fn prove(&mut self, peer: &mut QueuePair, speech: &[u8], mut stream: &TcpStream) -> usize {
        if speech[HEADER_BYTES..][..Endpoint::BYTES] != peer.endpoint().to_bytes() {
            return 0;
        }
        let (mut greeting, mut found) = ([0; HEADER_BYTES + Endpoint::BYTES], [GUARD; 24]);
        stream.read_exact(&mut greeting).unwrap();
        peer.connect(&Endpoint::from_bytes(&greeting[HEADER_BYTES..]).unwrap()).unwrap();
        self.region.write(0, &found).unwrap();
        peer.write(&MESSAGE, self.export.remote()).unwrap();
        // The poll runs the other function sooner than its own thread would.
        self.cq.poll();
        self.peer_cq.wait(PATIENCE).unwrap().expect("the write did not complete").check().unwrap();
        self.region.read(0, &mut found).unwrap();
        assert_eq!(found, [[GUARD; 8], MESSAGE, [GUARD; 8]].as_flattened());
        1
    }

    fn meet_handshake(&mut self, peer: &mut QueuePair, speech: &[u8]) -> usize {
        let mut stream = dial(self.socket.local_addr().unwrap());
        let (accepted, _) = self.socket.accept().unwrap();
        close_abruptly(&accepted);
        stream.write_all(speech).and(stream.shutdown(Shutdown::Write)).unwrap();
        let mut pair = self.domain.queue_pair(&self.cq, &options()).unwrap();
        match pair.handshake(&accepted, b"", PATIENCE) {
            Ok(_) => pair.ping().map_or(0, |()| self.prove(peer, speech, &stream)),
            Err(error) => {
                assert!(!error.to_string().contains("no answer"), "it waited for a peer that had hung up");
                0
            }
        }
    }

    fn meet_listener(&mut self, peer: &mut QueuePair, speech: &[u8], piece: usize) -> usize {
        let (stream, start) = (dial(self.listener.local_addr()), Instant::now());
        let (mut pieces, mut client, mut joined) = (speech.chunks(piece), None, false);
        // Until the listener hangs up, as it must once it has heard everything.
        loop {
            let hung_up = has_hung_up(&stream);
            while let Some(notice) = self.listener.try_next().unwrap() {
                match notice {
                    Notice::Applied(applicant) => client = self.listener.accept(applicant, b"").ok(),
                    Notice::Joined(_) => joined = true,
                    _ => {}
                }
            }
            if hung_up {
                break;
            }
            assert!(start.elapsed() < PATIENCE, "the listener kept a client that had hung up");
            _ = pieces
                .next()
                .map_or_else(|| stream.shutdown(Shutdown::Write), |piece| (&stream).write_all(piece));
        }
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let proved = if joined { self.prove(peer, speech, &stream) } else { 0 };
        client.inspect(|&client| self.listener.abort(client));
        proved
    }
}

fn options() -> QpOptions {
    QpOptions::default().send_depth(1).receive_depth(1)
}

/// So that thousands of closed sockets do not keep their ports.
fn close_abruptly(stream: &TcpStream) {
    rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO)).unwrap();
}

fn dial(address: std::net::SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    close_abruptly(&stream);
    stream
}

fn has_hung_up(stream: &TcpStream) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

pub fn run(input: &mut Input) -> usize {
    STAGE.with_borrow_mut(|stage| {
        let mut peer = stage.peer_domain.queue_pair(&stage.peer_cq, &options()).unwrap();
        let speech = speech(&peer.endpoint(), input);
        let proved = match input.any() {
            false => stage.meet_handshake(&mut peer, &speech),
            true => stage.meet_listener(&mut peer, &speech, 1 + speech.len() / input.pick(&[1, 3, 60])),
        };
        while stage.cq.poll().is_some() {}
        proved
    })
}
