//! The ring to one peer, and whether that peer is taking frames from it.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use super::beacon::Beacon;
use super::directory::Directory;
use super::ring::{self, Producer};
use super::sys;

/// Frames that have waited this long show that the peer's application has stopped polling.
const NUDGE_AFTER: Duration = Duration::from_micros(50);
/// A peer that has taken nothing for this long counts as stopped.
const STOPPED_AFTER: Duration = Duration::from_millis(200);

/// The message that comes with a ring: its version, and the sender's address.
pub(super) type Greeting = [u8; 5];

pub(super) fn sender_of(greeting: &[u8]) -> Option<Ipv4Addr> {
    match *greeting {
        [ring::VERSION, a, b, c, d] => Some(Ipv4Addr::new(a, b, c, d)),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    None,
    Since(Duration),
    Nudged(Duration),
    Stopped,
}

pub(super) struct Peer {
    pub(super) ring: Producer,
    pub(super) beacon: Beacon,
    /// Frames have been sent since the bell was last rung.
    pub(super) unannounced: bool,
    pub(super) address: Ipv4Addr,
    /// The ring's file, until the peer's socket has taken it.
    undelivered: Option<File>,
    /// How many frames it had taken when it was last watched, and how long others have waited since.
    taken: u32,
    wait: Wait,
}

impl Peer {
    pub(super) fn open(directory: &Directory, address: Ipv4Addr) -> io::Result<Self> {
        let beacon = Beacon::open(&directory.beacon(address))?;
        let (ring, file) = Producer::create()?;
        Ok(Self {
            ring,
            beacon,
            unannounced: false,
            address,
            undelivered: Some(file),
            taken: 0,
            wait: Wait::None,
        })
    }

    /// Sends the peer its end of the ring, if that is still to do.
    pub(super) fn offer_ring(&mut self, directory: &Directory, socket: &UnixDatagram, from: Ipv4Addr) {
        let [a, b, c, d] = from.octets();
        let greeting: Greeting = [ring::VERSION, a, b, c, d];
        let send = |file: &mut File| {
            sys::send_file(socket, &directory.socket(self.address), &greeting, file).is_ok()
        };
        if self.undelivered.take_if(send).is_some() {
            self.beacon.knock();
        }
    }

    /// Whether it has frames in a ring that would be lost with this process.
    pub(super) fn lacks_ring(&self) -> bool {
        self.undelivered.is_some() && !self.ring.is_drained()
    }

    pub(super) fn is_alive(&mut self, directory: &Directory) -> bool {
        !self.ring.is_closed() && self.beacon.is_alive(|| directory.beacon(self.address))
    }

    pub(super) fn is_stopped(&mut self) -> bool {
        self.ring.refresh();
        self.wait == Wait::Stopped && self.ring.taken() == self.taken
    }

    /// Looks at whether the peer is taking its frames, and wakes it if not.
    pub(super) fn watch(&mut self, now: Duration) {
        if !self.ring.is_drained() {
            self.ring.refresh();
        }
        let moved = std::mem::replace(&mut self.taken, self.ring.taken()) != self.taken;
        self.wait = match self.wait {
            _ if self.ring.is_drained() => Wait::None,
            wait if moved || wait == Wait::None => Wait::Since(now),
            Wait::Since(since) if now >= since + NUDGE_AFTER => {
                self.beacon.bell().nudge();
                Wait::Nudged(since)
            }
            Wait::Nudged(since) if now >= since + STOPPED_AFTER => Wait::Stopped,
            wait => wait,
        };
    }

    /// When [`watch`](Self::watch) next has something to do.
    pub(super) fn next_deadline(&self, now: Duration) -> Option<Duration> {
        match self.wait {
            _ if self.ring.is_drained() => None,
            Wait::None | Wait::Since(_) => Some(now + NUDGE_AFTER),
            Wait::Nudged(since) => Some(since + STOPPED_AFTER),
            Wait::Stopped => None,
        }
    }
}
