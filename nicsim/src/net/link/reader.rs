//! The thread that sleeps on a link, and passes the frames of its peers to the function's receive ring.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hwmodel::roce::EthernetHeader;
use hwmodel::{Layout, Mac};
use rustix::event::{PollFd, PollFlags, poll};

use super::medium::Medium;
use crate::net::shm::RxRing;
use crate::port::MAX_FRAME_BYTES;
use crate::port::frame::RoceFrame;
use crate::port::probe::Probe;
use crate::sys::lock;

/// Beyond this many, the MACs that were learnt are forgotten.
const MAX_LEARNT: usize = 4096;
/// How soon a full receive ring is tried again.
const RING_RETRY: Duration = Duration::from_micros(100);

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
    pub(super) fn run(&self, mut rx_ring: RxRing) -> io::Result<()> {
        // One more, so that a frame which was cut short shows.
        let mut buffer = vec![0; MAX_FRAME_BYTES + 1];
        while self.wait(None)? {
            let (len, peer) = match self.medium.receive(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                received => received?,
            };
            let Some(frame) = self.admit(&buffer[..len], peer) else { continue };
            while !rx_ring.offer(frame) && self.wait(Some(RING_RETRY))? {}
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

    /// A RoCE frame passes only with an invariant CRC, so that the function checks it.
    fn admit<'a>(&self, frame: &'a [u8], peer: Option<usize>) -> Option<&'a [u8]> {
        let Arrivals { frames, bytes, strangers, foreign } = &self.arrivals;
        let Some(peer) = peer else {
            strangers.fetch_add(1, Ordering::Relaxed);
            return None;
        };
        let roce = RoceFrame::parse(frame);
        let Some(whole) =
            roce.and_then(|roce| frame.get(..roce.end())).filter(|whole| whole.len() <= MAX_FRAME_BYTES)
        else {
            foreign.fetch_add(1, Ordering::Relaxed);
            let fits = (EthernetHeader::SIZE..=MAX_FRAME_BYTES).contains(&frame.len());
            let passes = fits && roce.is_none() && Probe::parse(frame).is_none();
            return passes.then(|| self.learn(frame, peer));
        };
        frames.fetch_add(1, Ordering::Relaxed);
        bytes.fetch_add(whole.len() as u64, Ordering::Relaxed);
        Some(self.learn(whole, peer))
    }

    fn learn<'a>(&self, frame: &'a [u8], peer: usize) -> &'a [u8] {
        let ethernet = EthernetHeader::from_prefix(frame);
        // A frame for another may come from this fabric, by a sender that is better reached over a ring.
        if ethernet.destination() == self.mac {
            let mut learnt = lock(&self.learnt);
            if learnt.len() >= MAX_LEARNT {
                learnt.clear();
            }
            learnt.insert(ethernet.source(), peer);
        }
        frame
    }
}
