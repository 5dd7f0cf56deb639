//! The thread that sleeps on a link, and passes the frames of its peers to the function's inlet.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hwmodel::roce::EthernetHeader;
use hwmodel::{Layout, Mac};
use rustix::event::{PollFd, PollFlags, poll};

use super::medium::Medium;
use crate::fabric::Inlet;
use crate::frame::Outline;
use crate::wire::MAX_FRAME_BYTES;

/// Beyond this many, the MACs that were learnt are forgotten.
const MAX_LEARNT: usize = 4096;
/// How soon a full inlet is tried again.
const INLET_RETRY: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Arrivals {
    pub(super) frames: AtomicU64,
    pub(super) bytes: AtomicU64,
    /// Datagrams from anyone who is not a peer.
    pub(super) strangers: AtomicU64,
    /// Frames that are not whole RoCE v2 packets, such as ARP.
    pub(super) foreign: AtomicU64,
}

/// What the thread shares with the function.
pub(super) struct Reader {
    pub(super) medium: Medium,
    /// The function's own.
    pub(super) mac: Mac,
    pub(super) arrivals: Arrivals,
    /// The peer from which each MAC last addressed the function.
    pub(super) learnt: Mutex<HashMap<Mac, usize>>,
    /// An eventfd that ends the thread.
    pub(super) stop: OwnedFd,
}

impl Reader {
    pub(super) fn learnt(&self) -> MutexGuard<'_, HashMap<Mac, usize>> {
        self.learnt.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn run(&self, mut inlet: Inlet) -> io::Result<()> {
        let mut buffer = vec![0; MAX_FRAME_BYTES];
        while self.wait(None)? {
            let (len, peer) = match self.medium.receive(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                received => received?,
            };
            let Some(frame) = self.admit(&buffer[..len], peer) else { continue };
            while !inlet.offer(frame) && self.wait(Some(INLET_RETRY))? {}
        }
        Ok(())
    }

    /// Sleeps for a time, or else until there is a frame. Returns false if the thread is to end.
    fn wait(&self, time: Option<Duration>) -> io::Result<bool> {
        let mut watched = [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&self.medium, PollFlags::IN)];
        let timeout = time.and_then(|time| time.try_into().ok());
        rustix::io::retry_on_intr(|| {
            poll(&mut watched[..2 - usize::from(time.is_some())], timeout.as_ref())
        })?;
        Ok(watched[0].revents().is_empty())
    }

    /// Only frames that have an invariant CRC pass, so that the function checks it.
    fn admit<'a>(&self, frame: &'a [u8], peer: Option<usize>) -> Option<&'a [u8]> {
        let Arrivals { frames, bytes, strangers, foreign } = &self.arrivals;
        let whole = Outline::of(frame).and_then(|outline| frame.get(..outline.end()));
        let Some((peer, whole)) = peer.zip(whole) else {
            if peer.is_none() { strangers } else { foreign }.fetch_add(1, Ordering::Relaxed);
            return None;
        };
        frames.fetch_add(1, Ordering::Relaxed);
        bytes.fetch_add(whole.len() as u64, Ordering::Relaxed);
        let ethernet = EthernetHeader::from_prefix(whole);
        // A frame for another may come from this fabric, by a sender that is better reached over a ring.
        if ethernet.destination() == self.mac {
            let mut learnt = self.learnt();
            if learnt.len() >= MAX_LEARNT {
                learnt.clear();
            }
            learnt.insert(ethernet.source(), peer);
        }
        Some(whole)
    }
}
