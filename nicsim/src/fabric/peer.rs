//! The ring to one peer, and what to do when that peer stops taking frames from it.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::beacon::Beacon;
use super::directory::Directory;
use super::ring::{self, Producer};
use super::sys;
use crate::bell::Rest;

/// Frames that have waited this long show that the peer's application has stopped polling.
const NUDGE_AFTER: Duration = Duration::from_micros(50);
/// A peer that has taken nothing for this long may be dead. If it is only stopped, its frames are dropped once the
/// ring is full, as a switch gives up on a port that pauses for ever.
const STALLED_AFTER: Duration = Duration::from_millis(200);
/// How soon a peer whose socket was full is offered its ring again.
const OFFER_AGAIN_AFTER: Duration = Duration::from_millis(1);

/// The message that comes with a ring: its version, and the sender's address.
pub(super) type Greeting = [u8; 5];

pub(super) fn sender_of(greeting: &[u8]) -> Option<Ipv4Addr> {
    match *greeting {
        [ring::VERSION, a, b, c, d] => Some(Ipv4Addr::new(a, b, c, d)),
        _ => None,
    }
}

pub(super) struct Peer {
    pub(super) ring: Producer,
    pub(super) beacon: Beacon,
    /// Frames have been sent since the bell was last rung.
    pub(super) unannounced: bool,
    pub(super) stalled: bool,
    pub(super) address: Ipv4Addr,
    /// The ring's file, until the peer's socket has taken it.
    undelivered: Option<File>,
    /// Since when frames have been waiting with none taken, and whether the peer has been nudged about them.
    waiting: Option<(Duration, bool)>,
}

impl Peer {
    pub(super) fn open(directory: &Directory, address: Ipv4Addr) -> io::Result<Self> {
        let beacon = Beacon::open(&directory.beacon(address))?;
        let (ring, file) = Producer::create()?;
        Ok(Self {
            ring,
            beacon,
            unannounced: false,
            stalled: false,
            address,
            undelivered: Some(file),
            waiting: None,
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
            self.beacon.knocks().fetch_add(1, Ordering::Release);
            self.beacon.bell().ring(Rest::OnCall);
        }
    }

    pub(super) fn is_gone(&self, directory: &Directory) -> bool {
        self.ring.is_closed()
            || Beacon::is_gone(&directory.beacon(self.address), Some(self.beacon.incarnation))
    }

    /// Looks at whether the peer is taking its frames. Returns false if it has gone.
    pub(super) fn watch(&mut self, directory: &Directory, now: Duration) -> bool {
        if self.ring.is_drained() {
            (self.waiting, self.stalled) = (None, false);
            return true;
        }
        if self.ring.refresh() {
            (self.waiting, self.stalled) = (None, false);
        }
        let (since, nudged) = self.waiting.get_or_insert((now, false));
        if now >= *since + STALLED_AFTER {
            (*since, self.stalled) = (now, true);
            return !self.is_gone(directory);
        }
        if now >= *since + NUDGE_AFTER && !std::mem::replace(nudged, true) {
            self.beacon.bell().nudge();
        }
        !self.ring.is_closed()
    }

    /// Whether it has been woken for its frames, and has taken none since.
    pub(super) fn was_nudged(&self) -> bool {
        matches!(self.waiting, Some((_, true)))
    }

    /// When [`watch`](Self::watch) next has something to do.
    pub(super) fn next_deadline(&self, now: Duration) -> Option<Duration> {
        match self.waiting {
            _ if self.ring.is_drained() || self.stalled => None,
            _ if self.undelivered.is_some() => Some(now + OFFER_AGAIN_AFTER),
            Some((since, true)) => Some(since + STALLED_AFTER),
            _ => Some(now + NUDGE_AFTER),
        }
    }
}
