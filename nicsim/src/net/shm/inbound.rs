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
use crate::sys::ipc;

pub(super) struct Sender {
    address: Ipv4Addr,
    /// `None` if it was not to be found when its ring came.
    presence: Option<PresencePage>,
}

#[derive(Default)]
pub(super) struct Inbound {
    rings: Vec<(Consumer, Option<Sender>)>,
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
        self.rings.push((ring, sender));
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
    }

    /// Whether [`receive`](Self::receive) has anything to do.
    #[inline(always)]
    pub fn has_input(&self) -> bool {
        self.inbound.rings.iter().any(|(ring, _)| ring.has_frame()) || self.is_notified()
    }

    pub(super) fn rings_from(&self, address: Ipv4Addr) -> impl Iterator<Item = &Consumer> {
        let is_theirs = move |sender: &Sender| sender.address == address;
        self.inbound
            .rings
            .iter()
            .filter_map(move |(ring, sender)| sender.as_ref().is_some_and(is_theirs).then_some(ring))
    }

    /// Whether frames from this address may still be waiting.
    pub(super) fn has_input_from(&self, address: Ipv4Addr) -> bool {
        self.is_notified() || self.rings_from(address).any(Consumer::has_frame)
    }

    /// Hands over up to `budget` waiting frames, and returns how many.
    #[inline(always)]
    pub fn receive(&mut self, budget: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        let mut count = if self.is_notified() { self.receive_notified(budget, &mut deliver) } else { 0 };
        let Inbound { rings, turn, .. } = &mut self.inbound;
        for _ in 0..rings.len() {
            *turn = if *turn + 1 < rings.len() { *turn + 1 } else { 0 };
            count += rings[*turn].0.receive(budget - count, &mut deliver);
            if count == budget {
                break;
            }
        }
        count
    }

    #[cold]
    fn receive_notified(&mut self, budget: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        self.read_socket();
        let is_due = |(sender, _): &(Ipv4Addr, _)| !self.rings_from(*sender).any(Consumer::has_frame);
        let Some(index) = self.inbound.backlogs.iter().position(is_due) else { return 0 };
        let frames = &mut self.inbound.backlogs[index].1;
        let count = budget.min(frames.len());
        frames.drain(..count).for_each(|frame| deliver(&frame));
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
        self.inbound.rings.retain_mut(|(ring, sender)| {
            !(ring.is_closed() || sender.as_mut().is_some_and(is_gone)) || ring.has_frame()
        });
    }
}
