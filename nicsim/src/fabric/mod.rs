//! A fabric: the functions of one user that can reach each other over shared-memory rings.
//!
//! A function that first sends to another makes a ring and passes it over the other's socket. Every ring has one
//! writer and one reader, so a process that dies at any point holds up nobody else.

mod beacon;
mod cache;
mod control;
mod directory;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod inlet;
mod peer;
mod ring;
mod roster;
mod sys;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use hwmodel::Mac;

pub(crate) use self::beacon::Beacon;
pub(crate) use self::control::Request;
use self::directory::{Directory, file_error};
pub(crate) use self::inlet::Inlet;
use self::peer::{Greeting, Peer};
use self::ring::Consumer;
pub use self::roster::RunningFunction;
use crate::bell::Rest;
use crate::wire::MAX_FRAME_BYTES;
use crate::{Config, Error, Wire};

/// Peers are watched no more often than this, because it takes a cache line from each.
const WATCH_INTERVAL: Duration = Duration::from_micros(20);
/// How often a busy port lets go of the rings of peers that have gone.
const REAP_INTERVAL: Duration = Duration::from_secs(1);
/// Stands for no peer. The frame goes nowhere.
const NOBODY: usize = usize::MAX;

/// One function's place on a fabric. It is a [`Wire`] that delivers by destination MAC.
pub struct FabricPort {
    inbound: Vec<(Consumer, Ipv4Addr)>,
    /// The inbound ring that is served first next time.
    turn: usize,
    /// The beacon's count when the socket was last emptied.
    knocks: u32,
    beacon: Arc<Beacon>,
    peers: Vec<Peer>,
    by_mac: HashMap<Mac, usize>,
    /// The destination of the last frame, and its place in `peers`.
    last: (Mac, usize),
    /// The peer whose ring holds the reserved frame.
    reserved: usize,
    unannounced: Vec<usize>,
    discard: Box<[u8; MAX_FRAME_BYTES]>,
    watched_at: Duration,
    reaped_at: Duration,
    address: Ipv4Addr,
    socket: UnixDatagram,
    directory: Directory,
    /// Each with the socket for its answer.
    requests: Vec<(Request, File)>,
}

impl FabricPort {
    /// Joins the fabric that `config` names, under the address that it names or a free one.
    pub fn join(config: &Config) -> Result<Self, Error> {
        let directory = Directory::of(config)?;
        let (address, beacon) = directory.claim(config)?;
        let socket = UnixDatagram::bind(directory.socket(address)).map_err(|error| {
            directory.leave(address);
            file_error(&directory.socket(address), error)
        })?;
        Ok(Self {
            inbound: Vec::new(),
            turn: 0,
            knocks: 0,
            beacon: Arc::new(beacon),
            peers: Vec::new(),
            by_mac: HashMap::new(),
            last: (Mac::default(), NOBODY),
            reserved: NOBODY,
            unannounced: Vec::new(),
            discard: Box::new([0; _]),
            watched_at: Duration::ZERO,
            reaped_at: Duration::ZERO,
            address,
            socket,
            directory,
            requests: Vec::new(),
        })
    }

    /// The port's address. Its MAC is [`Mac::from_ipv4`] of it.
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub(crate) fn beacon(&self) -> Arc<Beacon> {
        Arc::clone(&self.beacon)
    }

    #[inline(always)]
    fn has_knocks(&self) -> bool {
        self.beacon.knocks().load(Ordering::Acquire) != self.knocks
    }

    /// Whether [`receive`](Self::receive) has anything to do.
    #[inline(always)]
    pub fn has_input(&self) -> bool {
        self.inbound.iter().any(|(ring, _)| ring.has_frame()) || self.has_knocks()
    }

    /// Hands over up to `budget` waiting frames, and returns how many.
    #[inline(always)]
    pub fn receive(&mut self, budget: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        if self.has_knocks() {
            self.accept_rings();
        }
        let mut count = 0;
        for _ in 0..self.inbound.len() {
            self.turn = if self.turn + 1 < self.inbound.len() { self.turn + 1 } else { 0 };
            count += self.inbound[self.turn].0.receive(budget - count, &mut deliver);
            if count == budget {
                break;
            }
        }
        count
    }

    #[cold]
    fn accept_rings(&mut self) {
        self.knocks = self.beacon.knocks().load(Ordering::Acquire);
        let mut greeting = Greeting::default();
        while let Ok((len, file)) = sys::receive_file(&self.socket, &mut greeting) {
            if let Some(request) = Request::of(&greeting[..len]) {
                self.requests.extend(file.map(|asker| (request, asker)));
                continue;
            }
            match (peer::sender_of(&greeting[..len]), file.map(|file| Consumer::map(&file))) {
                (Some(sender), Some(Ok(ring))) => self.inbound.push((ring, sender)),
                (None, _) => {
                    tracing::warn!(target: "nicsim", "refused a ring from another version of nicsim")
                }
                _ => {
                    tracing::warn!(target: "nicsim", "cannot map a peer's ring; check the limit on open files")
                }
            }
        }
        self.inbound.retain(|(ring, _)| !ring.is_closed() || ring.has_frame());
    }

    /// Ends a burst: lets peers see the frames that they have been sent, and wakes those that are asleep.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.unannounced.is_empty() {
            return;
        }
        self.unannounced.iter().for_each(|&index| self.peers[index].ring.publish());
        // One fence stands for that of `Bell::ring`, for all of them.
        fence(Ordering::SeqCst);
        while let Some(index) = self.unannounced.pop() {
            let peer = &mut self.peers[index];
            peer.unannounced = false;
            peer.beacon.bell().ring_in_order(Rest::OnCall);
        }
    }

    /// Chases peers that are not taking their frames, and forgets those that have gone.
    pub fn tick(&mut self, now: Duration) {
        if now < self.watched_at + WATCH_INTERVAL {
            return;
        }
        self.flush();
        self.watched_at = now;
        let reap = now >= self.reaped_at + REAP_INTERVAL;
        let (directory, before) = (&self.directory, self.peers.len());
        self.peers.retain_mut(|peer| {
            peer.offer_ring(directory, &self.socket, self.address);
            peer.watch(directory, now) && !(reap && peer.is_gone(directory))
        });
        if self.peers.len() != before {
            self.by_mac =
                self.peers.iter().enumerate().map(|(at, peer)| (Mac::from_ipv4(peer.address), at)).collect();
            self.last = (Mac::default(), NOBODY);
        }
        if reap {
            self.reaped_at = now;
            let is_gone = |ring: &Consumer, sender| {
                ring.is_closed() || Beacon::is_gone(&directory.beacon(sender), None)
            };
            self.inbound.retain(|(ring, sender)| !is_gone(ring, *sender) || ring.has_frame());
        }
    }

    /// When [`tick`](Self::tick) next has something to do.
    pub fn next_deadline(&self) -> Option<Duration> {
        let asked = (!self.requests.is_empty()).then_some(Duration::ZERO);
        self.peers.iter().filter_map(|peer| peer.next_deadline(self.watched_at)).chain(asked).min()
    }

    /// The peers that have left frames waiting. One that runs takes them, whatever state its port is in.
    pub(crate) fn stopped_peers(&self) -> impl Iterator<Item = Mac> {
        self.peers.iter().filter(|peer| peer.was_nudged()).map(|peer| Mac::from_ipv4(peer.address))
    }

    /// Whether a function on the fabric has this MAC.
    pub(crate) fn reaches(&mut self, mac: Mac) -> bool {
        self.find(mac) != NOBODY
    }

    #[inline(never)]
    fn find(&mut self, mac: Mac) -> usize {
        let index = self.by_mac.get(&mac).copied().or_else(|| self.connect(mac));
        // An absent peer is looked for again next time.
        self.last = index.map_or((Mac::default(), NOBODY), |index| (mac, index));
        self.last.1
    }

    fn connect(&mut self, mac: Mac) -> Option<usize> {
        let mut peer = match Peer::open(&self.directory, mac.to_ipv4()?) {
            Ok(peer) => peer,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => {
                tracing::warn!(target: "nicsim", "cannot make a ring to {mac}: {error}");
                return None;
            }
        };
        peer.offer_ring(&self.directory, &self.socket, self.address);
        self.peers.push(peer);
        self.by_mac.insert(mac, self.peers.len() - 1);
        Some(self.peers.len() - 1)
    }
}

impl Wire for FabricPort {
    #[inline(always)]
    fn reserve(&mut self, to: Mac, len: usize) -> Option<&mut [u8]> {
        self.reserved = if to == self.last.0 { self.last.1 } else { self.find(to) };
        if let Some(Peer { ring, stalled, unannounced, .. }) = self.peers.get_mut(self.reserved) {
            let room = ring.reserve(len, *unannounced);
            if room.is_some() || !*stalled {
                return room;
            }
        }
        self.reserved = NOBODY;
        Some(&mut self.discard[..len])
    }

    #[inline(always)]
    fn send(&mut self) {
        if let Some(peer) = self.peers.get_mut(self.reserved) {
            peer.ring.send();
            if !std::mem::replace(&mut peer.unannounced, true) {
                self.unannounced.push(self.reserved);
            }
        }
    }
}

impl Drop for FabricPort {
    fn drop(&mut self) {
        self.directory.leave(self.address);
    }
}
