//! The rings that lead to a function, and the socket by which they come.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;

use super::beacon::Beacon;
use super::peer::{self, Greeting};
use super::ring::Consumer;
use super::{FabricPort, Request, sys};

pub(super) struct Sender {
    address: Ipv4Addr,
    /// `None` if it was not to be found when its ring came.
    beacon: Option<Beacon>,
}

#[derive(Default)]
pub(super) struct Inbound {
    rings: Vec<(Consumer, Option<Sender>)>,
    /// The ring that is served first next time.
    turn: usize,
    /// The beacon's count when the socket was last read.
    knocks: u32,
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

impl FabricPort {
    #[inline(always)]
    fn has_knocks(&self) -> bool {
        self.beacon.knocks().load(Ordering::Acquire) != self.inbound.knocks
    }

    /// Whether [`receive`](Self::receive) has anything to do.
    #[inline(always)]
    pub fn has_input(&self) -> bool {
        self.inbound.rings.iter().any(|(ring, _)| ring.has_frame()) || self.has_knocks()
    }

    /// Whether frames from this address may still be waiting.
    pub(super) fn has_input_from(&self, address: Ipv4Addr) -> bool {
        let is_theirs =
            |sender: &Option<Sender>| sender.as_ref().is_some_and(|sender| sender.address == address);
        self.has_knocks()
            || self.inbound.rings.iter().any(|(ring, sender)| is_theirs(sender) && ring.has_frame())
    }

    /// Hands over up to `budget` waiting frames, and returns how many.
    #[inline(always)]
    pub fn receive(&mut self, budget: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        if self.has_knocks() {
            self.read_socket();
        }
        let (Inbound { rings, turn, .. }, mut count) = (&mut self.inbound, 0);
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
    pub(super) fn read_socket(&mut self) {
        self.inbound.knocks = self.beacon.knocks().load(Ordering::Acquire);
        self.drop_finished_rings();
        let error = loop {
            if let Err(error) = self.take_message().and_then(|()| sys::discard_message(&self.socket)) {
                break error;
            }
        };
        let deferred = error.kind() != io::ErrorKind::WouldBlock;
        if !std::mem::replace(&mut self.inbound.deferred, deferred) && deferred {
            self.explain_once(format!("a new peer waits until its ring can be mapped: {error}"));
        }
    }

    fn take_message(&mut self) -> io::Result<()> {
        let Self { socket, directory, inbound, spare, .. } = self;
        let understood = spare.lend(|| {
            let mut greeting = Greeting::default();
            let (len, Some(file)) = sys::peek_file(socket, &mut greeting)? else { return Ok(false) };
            if let Some(request) = Request::of(&greeting[..len]) {
                inbound.requests.push((request, file));
                return Ok(true);
            }
            let Some(address) = peer::sender_of(&greeting[..len]) else { return Ok(false) };
            let ring = match Consumer::map(&file) {
                Ok(ring) => ring,
                Err(error) if sys::is_shortage(&error) => return Err(error),
                Err(_) => return Ok(false),
            };
            drop(file);
            inbound
                .add(ring, Some(Sender { address, beacon: Beacon::open(&directory.beacon(address)).ok() }));
            Ok(true)
        })?;
        if !understood {
            self.explain_once("refused a ring from another version of nicsim".into());
        }
        Ok(())
    }

    pub(super) fn drop_finished_rings(&mut self) {
        let directory = &self.directory;
        let is_gone = |Sender { address, beacon }: &mut Sender| match beacon {
            Some(beacon) => !beacon.is_alive(|| directory.beacon(*address)),
            None => Beacon::is_gone(&directory.beacon(*address)),
        };
        self.inbound.rings.retain_mut(|(ring, sender)| {
            !(ring.is_closed() || sender.as_mut().is_some_and(is_gone)) || ring.has_frame()
        });
    }
}
