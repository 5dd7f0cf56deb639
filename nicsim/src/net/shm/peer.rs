//! The ring to one peer, and whether that peer is taking frames from it.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use hwmodel::Mac;

use super::directory::Directory;
use super::presence::PresencePage;
use super::ring::{self, Producer};
use crate::port::Presence;
use crate::sys::ipc;
use crate::sys::parker::SleepState;

/// Frames that have waited this long show that the peer's application has stopped polling.
const KICK_AFTER: Duration = Duration::from_micros(50);
/// A peer that has taken nothing for this long counts as stopped.
const STOPPED_AFTER: Duration = Duration::from_millis(200);
/// A ring that has had no long frame for so long gives up its share of memory.
const BULK_IDLE_AFTER: Duration = Duration::from_secs(1);

/// The message that comes with a file: what the file is, and the sender's address.
pub(super) type Offer = [u8; 5];
pub(super) const RING: u8 = ring::VERSION;
/// Frames that the sender had no room for when it left, each behind its length.
pub(super) const BACKLOG: u8 = ring::VERSION | 0x80;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    None,
    Since(Duration),
    Kicked(Duration),
    Stopped,
}

pub(super) struct Peer {
    pub(super) ring: Producer,
    pub(super) presence: PresencePage,
    /// Frames have been sent since it was last woken.
    pub(super) unannounced: bool,
    pub(super) mac: Mac,
    address: Ipv4Addr,
    /// The ring's file, until the peer's socket has taken it.
    undelivered: Option<File>,
    /// How many frames it had taken when it was last watched, and how long others have waited since.
    taken: u32,
    wait: Wait,
    /// The ring's count of bulk bytes when it was last watched, and when that was seen to change.
    bulk: (u32, Option<Duration>),
}

impl Peer {
    pub(super) fn open(directory: &Directory, mac: Mac, address: Ipv4Addr) -> io::Result<Self> {
        let presence = PresencePage::open(&directory.page(address))?;
        let (ring, file) = Producer::create()?;
        let taken = ring.taken();
        Ok(Self {
            ring,
            presence,
            unannounced: false,
            mac,
            address,
            undelivered: Some(file),
            taken,
            wait: Wait::None,
            bulk: (0, None),
        })
    }

    /// Lets the peer see the frames that it has been sent, and wakes it if it is asleep. Says whether there were any.
    #[inline(always)]
    pub(super) fn announce(&mut self, streaming: bool) -> bool {
        self.unannounced = false;
        if !self.ring.publish(streaming) {
            return false;
        }
        // It stands for that of `Parker::unpark` too.
        fence(Ordering::SeqCst);
        match self.ring.notice() {
            0 => self.presence.parker().unpark_in_order(SleepState::OnCall),
            bit => self.presence.give_notice(bit),
        }
        true
    }

    /// Sends the peer its end of the ring, if that is still to do.
    pub(super) fn offer_ring(&mut self, directory: &Directory, socket: &UnixDatagram, from: Ipv4Addr) {
        if let Some(file) = self.undelivered.take()
            && !self.offer(directory, socket, from, RING, &file)
        {
            self.undelivered = Some(file);
        }
    }

    /// Says whether the peer's socket had room.
    pub(super) fn offer(
        &self,
        directory: &Directory,
        socket: &UnixDatagram,
        from: Ipv4Addr,
        kind: u8,
        file: &File,
    ) -> bool {
        let [a, b, c, d] = from.octets();
        let sent = ipc::send_file(socket, &directory.socket(self.address), &[kind, a, b, c, d], file);
        sent.inspect(|()| self.presence.notify()).is_ok()
    }

    /// Whether it has frames in a ring that would be lost with this process.
    pub(super) fn lacks_ring(&self) -> bool {
        self.undelivered.is_some() && !self.ring.is_drained()
    }

    pub(super) fn is_alive(&mut self, directory: &Directory) -> bool {
        !self.ring.is_closed() && self.presence.is_alive(|| directory.page(self.address))
    }

    pub(super) fn presence(&mut self) -> Presence {
        self.ring.refresh();
        match self.wait {
            _ if self.ring.is_one_way() => Presence::Unknown,
            Wait::Stopped if self.ring.taken() == self.taken => Presence::Stopped,
            _ => Presence::Running,
        }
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
            Wait::Since(since) if now >= since + KICK_AFTER => {
                self.presence.parker().kick();
                Wait::Kicked(since)
            }
            Wait::Kicked(since) if now >= since + STOPPED_AFTER => Wait::Stopped,
            wait => wait,
        };
    }

    /// Whether it has lately been sent long frames.
    pub(super) fn takes_bulk(&mut self, now: Duration) -> bool {
        if self.bulk.0 != self.ring.bulk_sent() {
            self.bulk = (self.ring.bulk_sent(), Some(now));
        }
        self.bulk.1.take_if(|then| now >= *then + BULK_IDLE_AFTER);
        self.bulk.1.is_some()
    }

    /// When [`watch`](Self::watch) next has something to do.
    pub(super) fn next_deadline(&self, now: Duration) -> Option<Duration> {
        match self.wait {
            _ if self.ring.is_drained() => self.bulk.1.map(|then| then + BULK_IDLE_AFTER),
            Wait::None | Wait::Since(_) => Some(now + KICK_AFTER),
            Wait::Kicked(since) => Some(since + STOPPED_AFTER),
            Wait::Stopped => None,
        }
    }
}
