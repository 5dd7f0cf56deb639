//! The rings that lead to a function, and the socket by which they come.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;

use hwmodel::Layout;
use hwmodel::roce::EthernetHeader;

use super::outbound::BACKLOG_BYTES;
use super::peer::{self, Offer};
use super::presence::PresencePage;
use super::ring::Consumer;
use super::{Request, ShmPort};
use crate::port::Receiver;
use crate::sys::ipc;

/// So many rings are polled even if they are idle, which saves their next frame the time that a notice takes.
const ALWAYS_POLLED: usize = 2;

pub(super) struct Sender {
    address: Ipv4Addr,
    /// `None` if it was not to be found when its ring came.
    presence: Option<PresencePage>,
}

struct Source {
    ring: Consumer,
    /// `None` for a ring from this process.
    sender: Option<Sender>,
    /// Its bit among the presence page's notices.
    bit: u64,
    /// How many frames it had given at the last tick.
    seen: u32,
}

#[derive(Default)]
pub(super) struct Inbound {
    polled: Vec<Source>,
    /// Rings that have been idle. Their producers give notice of new frames, so that a poll need not read them all.
    idle: Vec<Source>,
    /// Rings that there have ever been.
    added: u32,
    /// What senders had no room for when they left. Each follows its sender's ring.
    backlogs: Vec<(Ipv4Addr, VecDeque<Vec<u8>>)>,
    /// The ring that is served first next time.
    turn: usize,
    /// The presence page's count when the socket was last read.
    notifications: u32,
    /// A message is still in the socket, for want of a descriptor or of memory.
    pub(super) deferred: bool,
    /// Each with the socket for its answer.
    pub(super) requests: Vec<(Request, File)>,
}

impl Inbound {
    /// A ring with no sender is from this process.
    pub(super) fn add(&mut self, ring: Consumer, sender: Option<Sender>) {
        self.added = self.added.wrapping_add(1);
        self.polled.push(Source { ring, sender, bit: 1u64.rotate_left(self.added), seen: 0 });
    }

    /// Stops polling rings that have had no frame since the last call.
    pub(super) fn retire_idle_rings(&mut self) {
        let mut spare = self.polled.len().saturating_sub(ALWAYS_POLLED);
        let retires = |Source { ring, sender, bit, seen }: &mut Source| {
            if std::mem::replace(seen, ring.taken()) != *seen || spare == 0 || sender.is_none() {
                return false;
            }
            ring.set_notice(*bit);
            let is_busy = ring.has_frame();
            if is_busy {
                ring.set_notice(0)
            } else {
                spare -= 1
            }
            !is_busy
        };
        self.idle.extend(self.polled.extract_if(.., retires));
    }

    #[cfg(test)]
    pub(super) fn polled_rings(&self) -> usize {
        self.polled.len()
    }

    fn resume_polling(&mut self, is_wanted: impl Fn(&Source) -> bool) {
        for source in self.idle.extract_if(.., |source| is_wanted(source) && source.ring.has_frame()) {
            source.ring.set_notice(0);
            self.polled.push(source);
        }
    }
}

fn read_backlog(file: &File) -> VecDeque<Vec<u8>> {
    let mut bytes = Vec::new();
    // What could be read is delivered.
    let _ = file.take(2 * BACKLOG_BYTES as u64).read_to_end(&mut bytes);
    let mut rest = &bytes[..];
    let next = || {
        let len = u16::from_le_bytes(*rest.split_off(..2)?.as_array()?);
        rest.split_off(..usize::from(len))
            .filter(|frame| frame.len() >= EthernetHeader::SIZE)
            .map(<[u8]>::to_vec)
    };
    std::iter::from_fn(next).collect()
}

impl ShmPort {
    #[inline(always)]
    fn is_notified(&self) -> bool {
        self.presence.notifications().load(Ordering::Acquire) != self.inbound.notifications
            || self.presence.notices().load(Ordering::Relaxed) != 0
    }

    /// Whether [`receive`](Self::receive) has anything to do.
    #[inline(always)]
    pub fn has_input(&self) -> bool {
        self.inbound.polled.iter().any(|source| source.ring.has_frame()) || self.is_notified()
    }

    /// The same, for a caller that asks again and again.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> bool {
        self.inbound.polled.iter_mut().any(|source| source.ring.poll()) || self.is_notified()
    }

    pub(super) fn rings_from(&self, address: Ipv4Addr) -> impl Iterator<Item = &Consumer> {
        let is_theirs =
            move |source: &&Source| source.sender.as_ref().is_some_and(|from| from.address == address);
        self.inbound.polled.iter().chain(&self.inbound.idle).filter(is_theirs).map(|source| &source.ring)
    }

    /// Whether frames from this address may still be waiting.
    pub(super) fn has_input_from(&self, address: Ipv4Addr) -> bool {
        self.is_notified() || self.rings_from(address).any(Consumer::has_frame)
    }

    /// Hands over up to `budget` waiting frames, and returns how many.
    pub fn receive(&mut self, budget: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        self.receive_bursts(budget, &mut deliver)
    }

    /// The same, a run at a time.
    #[inline(always)]
    pub(crate) fn receive_bursts(&mut self, budget: usize, receiver: &mut impl Receiver) -> usize {
        let mut count = if self.is_notified() { self.receive_notified(budget, receiver) } else { 0 };
        let Inbound { polled, turn, .. } = &mut self.inbound;
        for _ in 0..polled.len() {
            *turn = if *turn + 1 < polled.len() { *turn + 1 } else { 0 };
            let ring = &mut polled[*turn].ring;
            if ring.has_frame() {
                self.outbound.note_reception();
                count += ring.receive(budget - count, |run| receiver.receive_burst(run));
                if count == budget {
                    break;
                }
            }
        }
        count
    }

    #[cold]
    fn receive_notified(&mut self, budget: usize, receiver: &mut impl Receiver) -> usize {
        let notices = self.presence.notices().swap(0, Ordering::Acquire);
        self.inbound.resume_polling(|source| source.bit & notices != 0);
        if self.presence.notifications().load(Ordering::Acquire) == self.inbound.notifications {
            return 0;
        }
        self.read_socket();
        let is_due = |(sender, _): &(Ipv4Addr, _)| !self.rings_from(*sender).any(Consumer::has_frame);
        let Some(index) = self.inbound.backlogs.iter().position(is_due) else { return 0 };
        let frames = &mut self.inbound.backlogs[index].1;
        let count = budget.min(frames.len());
        frames.drain(..count).for_each(|frame| receiver.receive_burst(&mut Some(&frame[..])));
        self.inbound.backlogs.retain(|(_, frames)| !frames.is_empty());
        count
    }

    pub(super) fn read_socket(&mut self) {
        self.inbound.notifications = self.presence.notifications().load(Ordering::Acquire);
        self.drop_finished_rings();
        let error = loop {
            if let Err(error) = self.take_message().and_then(|()| ipc::discard_message(&self.socket)) {
                break error;
            }
        };
        // A backlog keeps the port notified, so the fast path need not look for one.
        self.inbound.notifications =
            self.inbound.notifications.wrapping_sub(!self.inbound.backlogs.is_empty() as u32);
        let deferred = error.kind() != io::ErrorKind::WouldBlock;
        if !std::mem::replace(&mut self.inbound.deferred, deferred) && deferred {
            self.explain_once(format!("a new peer waits until its ring can be mapped: {error}"));
        }
    }

    fn take_message(&mut self) -> io::Result<()> {
        let Self { socket, directory, inbound, spare, .. } = self;
        let understood = spare.lend(|| {
            let mut offer = Offer::default();
            let (len, Some(file)) = ipc::peek_file(socket, &mut offer)? else { return Ok(false) };
            if let Some(request) = Request::of(&offer[..len]) {
                inbound.requests.push((request, file));
                return Ok(true);
            }
            let [kind @ (peer::RING | peer::BACKLOG), a, b, c, d] = offer[..len] else { return Ok(false) };
            let address = Ipv4Addr::new(a, b, c, d);
            if kind == peer::BACKLOG {
                inbound.backlogs.push((address, read_backlog(&file)));
                return Ok(true);
            }
            let ring = match Consumer::map(&file) {
                Ok(ring) => ring,
                Err(error) if ipc::is_shortage(&error) => return Err(error),
                Err(_) => return Ok(false),
            };
            drop(file);
            inbound.add(
                ring,
                Some(Sender { address, presence: PresencePage::open(&directory.page(address)).ok() }),
            );
            Ok(true)
        })?;
        if !understood {
            self.explain_once("refused a ring from another version of nicsim".into());
        }
        Ok(())
    }

    pub(super) fn drop_finished_rings(&mut self) {
        let directory = &self.directory;
        let is_gone = |Sender { address, presence }: &mut Sender| match presence {
            Some(presence) => !presence.is_alive(|| directory.page(*address)),
            None => PresencePage::is_gone(&directory.page(*address)),
        };
        let is_needed = |Source { ring, sender, .. }: &mut Source| {
            !(ring.is_closed() || sender.as_mut().is_some_and(is_gone)) || ring.has_frame()
        };
        self.inbound.polled.retain_mut(is_needed);
        self.inbound.idle.retain_mut(is_needed);
        // A producer may have died before it gave notice, or have given it to a page that has since been replaced.
        self.inbound.resume_polling(|_| true);
    }
}
