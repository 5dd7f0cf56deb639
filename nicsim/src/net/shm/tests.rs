//! What a port with many peers holds and polls.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use hwmodel::Mac;

use super::ring::BULK_BYTES;
use super::*;
use crate::port::Port;

struct Fabric(FabricOptions);

impl AsRef<FabricOptions> for Fabric {
    fn as_ref(&self) -> &FabricOptions {
        &self.0
    }
}

fn ports(count: usize) -> Vec<ShmPort> {
    let name = format!("ports-{}-{count}", std::process::id());
    let fabric = Fabric(FabricOptions { name: Some(name), ..FabricOptions::default() });
    (0..count).map(|_| ShmPort::join(&fabric).unwrap()).collect()
}

fn send(from: &mut ShmPort, to: Ipv4Addr, len: usize) -> bool {
    let sent = from.reserve(Mac::from_ipv4(to), len).is_some();
    if sent {
        from.send();
    }
    from.flush();
    sent
}

/// Ticks are this far apart, so that each one watches the peers and a thousand do not reap the rings.
const STEP: Duration = WATCH_INTERVAL;

#[test]
fn idle_rings_are_not_polled_and_their_frames_still_arrive() {
    let mut senders = ports(9);
    let (mut receiver, mut now) = (senders.pop().unwrap(), Duration::ZERO);
    for sender in (0..senders.len()).cycle().take(50) {
        assert!(send(&mut senders[sender], receiver.address(), 60));
        assert!(receiver.has_input());
        assert_eq!(receiver.receive(8, |_| ()), 1);
        for _ in 0..2 {
            now += STEP;
            receiver.tick(now);
        }
        assert!(!receiver.has_input() && receiver.inbound.polled_rings() <= 2);
    }
}

#[test]
fn no_frame_is_missed_while_its_ring_is_being_retired() {
    let mut senders = ports(5);
    let mut receiver = senders.pop().unwrap();
    let (to, received, done) = (receiver.address(), AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let sending = scope.spawn(|| {
            let start = Instant::now();
            let arrives = (0..5000).all(|number| {
                assert!(send(&mut senders[number % 4], to, 60));
                while received.load(SeqCst) == number && start.elapsed() < Duration::from_secs(60) {
                    std::thread::yield_now();
                }
                received.load(SeqCst) > number
            });
            done.store(true, SeqCst);
            arrives
        });
        while !done.load(SeqCst) {
            // No tick, which would in the end find a frame that had been missed.
            received.fetch_add(receiver.receive(8, |_| ()), SeqCst);
            (0..2).for_each(|_| receiver.inbound.retire_idle_rings());
            std::thread::yield_now();
        }
        assert!(sending.join().unwrap(), "frame {received:?} was missed");
    });
}

#[test]
fn peers_that_take_long_frames_share_the_memory_for_them() {
    const LEN: usize = 4000;
    let mut peers = ports(13);
    let (mut sender, mut now) = (peers.pop().unwrap(), Duration::ZERO);
    // How many bytes the first peer's ring takes, once so many peers have been sent some.
    let mut room = |busy: usize, pause: Duration| {
        for _ in 0..3 {
            now += pause;
            for peer in &mut peers[..busy] {
                assert!(send(&mut sender, peer.address(), LEN));
                peer.receive(usize::MAX, |_| ());
            }
            sender.tick(now);
        }
        let frames = (0..).take_while(|_| send(&mut sender, peers[0].address(), LEN)).count();
        peers[0].receive(usize::MAX, |_| ());
        (frames * LEN) as u32
    };
    let most = |bytes: u32| bytes * 9 / 10..=bytes;
    assert!(most(BULK_BYTES).contains(&room(3, STEP)));
    assert!(most(BULK_BYTES / 4).contains(&room(12, STEP)));
    assert!(most(BULK_BYTES).contains(&room(1, Duration::from_secs(1))));
}
