//! The messages to one peer that its bond has not taken yet.

use std::collections::{BTreeSet, VecDeque};

use super::frame::{EAGER_LIMIT, Receipt};
use super::net::RailId;
use super::{CREDITS, Violation};
use crate::verbs::Remote;

pub struct Outgoing<S> {
    pub source: S,
    /// The NUMA node of the thread that sent it.
    pub node: usize,
    /// Made once, when a large message is first announced.
    pub keys: Option<Vec<(RailId, Remote)>>,
}

pub struct Outbound<S> {
    /// Starts at sequence number `taken`.
    queue: VecDeque<Outgoing<S>>,
    taken: u64,
    consumed: u64,
    /// The first message that has never been sent.
    fresh: u64,
    /// The bytes of the large messages that have been announced.
    announced: u64,
    /// The first message that has not been [looked ahead to](Self::look_ahead), and the bytes of the large ones before it.
    ahead: (u64, u64),
    again: BTreeSet<u64>,
    /// Somebody is waiting until this many have been taken.
    pub awaited: u64,
}

fn large_bytes<S: AsRef<[u8]>>(message: &Outgoing<S>) -> u64 {
    Some(message.source.as_ref().len()).filter(|&len| len > EAGER_LIMIT).unwrap_or(0) as u64
}

impl<S: AsRef<[u8]>> Outbound<S> {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            taken: 0,
            consumed: 0,
            fresh: 0,
            announced: 0,
            ahead: (0, 0),
            again: BTreeSet::new(),
            awaited: 0,
        }
    }

    #[inline]
    pub fn taken(&self) -> u64 {
        self.taken
    }

    #[inline]
    pub fn posted(&self) -> u64 {
        self.taken + self.queue.len() as u64
    }

    #[inline]
    pub fn push(&mut self, source: S, node: usize) {
        self.queue.push_back(Outgoing { source, node, keys: None });
    }

    pub fn get(&mut self, sequence: u64) -> Option<&mut Outgoing<S>> {
        self.queue.get_mut(sequence.checked_sub(self.taken)?.try_into().ok()?)
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.fresh < self.posted() || !self.again.is_empty()
    }

    /// Whether a small message that is pushed now would be [next](Self::next).
    #[inline]
    pub fn is_clear(&self) -> bool {
        !self.has_unsent() && self.fresh < self.consumed + CREDITS
    }

    pub fn sources(&mut self) -> impl Iterator<Item = &mut S> {
        self.queue.iter_mut().map(|message| &mut message.source)
    }

    /// The next large message of those that fill the peer's window, and one more. Each is given once.
    pub fn look_ahead(&mut self, window: u64) -> Option<&mut S> {
        while self.ahead.1 <= window {
            let sequence = self.ahead.0.max(self.taken);
            let bytes = large_bytes(self.get(sequence)?);
            self.ahead = (sequence + 1, self.ahead.1 + bytes);
            if bytes > 0 {
                return self.get(sequence).map(|message| &mut message.source);
            }
        }
        None
    }

    /// The message to send now, given the peer's window for large ones.
    pub fn next(&self, window: u64) -> Option<u64> {
        self.again.first().copied().or_else(|| {
            let bytes = large_bytes(self.queue.get((self.fresh - self.taken) as usize)?);
            let fits = bytes == 0 || self.announced == 0 || self.announced + bytes <= window;
            (fits && self.fresh < self.consumed + CREDITS).then_some(self.fresh)
        })
    }

    pub fn mark_sent(&mut self, sequence: u64) {
        if sequence == self.fresh {
            self.announced += large_bytes(&self.queue[(sequence - self.taken) as usize]);
            self.fresh += 1;
        } else {
            self.again.remove(&sequence);
        }
    }

    /// Whether the message has to go again, now that its link is lost.
    pub fn resend(&mut self, sequence: u64) -> bool {
        sequence >= self.taken && self.again.insert(sequence)
    }

    pub fn settle(&mut self, receipt: Receipt) -> Result<(), Violation> {
        if receipt.taken > self.fresh || receipt.consumed > receipt.taken {
            return Err(Violation("it acknowledged a message that was never sent"));
        }
        self.consumed = self.consumed.max(receipt.consumed);
        while self.taken < receipt.taken {
            let bytes = self.queue.pop_front().as_ref().map_or(0, large_bytes);
            self.announced -= bytes;
            self.ahead.1 -= if self.taken < self.ahead.0 { bytes } else { 0 };
            self.again.remove(&self.taken);
            self.taken += 1;
        }
        Ok(())
    }
}
