//! The messages that a requester has begun and not completed.
//!
//! Most are unsignalled, one block and one packet, and those get no record: a run of them is the gap before the next
//! record, in which sequence numbers and WQE indices rise together.

use hwmodel::Psn;
use hwmodel::wqe::SendOpcode;

use crate::device::fifo::Fifo;

/// A WQE that has its sequence numbers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Message {
    pub(super) first: Psn,
    pub(super) packets: u32,
    pub(super) len: u32,
    pub(super) index: u16,
    pub(super) opcode: SendOpcode,
    pub(super) signalled: bool,
}

impl Message {
    #[inline(always)]
    pub(super) fn end(&self) -> Psn {
        self.first.plus(self.packets)
    }

    /// Whether the peer answers it with data.
    #[inline(always)]
    pub(super) fn fetches(&self) -> bool {
        matches!(self.opcode, SendOpcode::RDMA_READ | SendOpcode::ATOMIC_CS | SendOpcode::ATOMIC_FA)
    }

    /// Packets from `psn`, which is not past it, to its first.
    #[inline(always)]
    fn distance(&self, psn: Psn) -> u32 {
        self.end().since(psn).saturating_sub(self.packets)
    }
}

#[derive(Debug, Default)]
pub(super) struct Outstanding {
    /// The oldest packet that has not been acknowledged, and the index of its WQE.
    unacked: Psn,
    oldest: u16,
    /// The same for the first WQE that is not yet a message.
    end: Psn,
    next: u16,
    /// Reads and atomics among them.
    fetching: u32,
    records: Fifo<Message>,
}

impl Outstanding {
    #[inline(always)]
    pub(super) fn unacked(&self) -> Psn {
        self.unacked
    }

    #[inline(always)]
    pub(super) fn oldest(&self) -> u16 {
        self.oldest
    }

    #[inline(always)]
    pub(super) fn end(&self) -> Psn {
        self.end
    }

    #[inline(always)]
    pub(super) fn next(&self) -> u16 {
        self.next
    }

    #[inline(always)]
    pub(super) fn fetching(&self) -> u32 {
        self.fetching
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.oldest == self.next
    }

    /// Forgets every message, and goes on from this packet and this WQE.
    pub(super) fn restart(&mut self, psn: Psn, index: u16) {
        (self.unacked, self.end, self.oldest, self.next, self.fetching) = (psn, psn, index, index, 0);
        self.records.truncate(0);
    }

    /// Adds the WQE at `next`.
    #[inline(always)]
    pub(super) fn push(&mut self, message: Message, blocks: u16, fetches: bool) {
        if message.signalled || blocks != 1 || message.packets != 1 || fetches {
            std::hint::cold_path();
            self.records.push_back(message);
            self.fetching += u32::from(fetches);
        }
        (self.end, self.next) = (message.end(), message.index.wrapping_add(blocks));
    }

    /// How many records end at or before `psn`.
    fn records_before(&self, psn: Psn) -> usize {
        self.records.partition_point(|record| record.end().since(self.unacked) <= psn.since(self.unacked))
    }

    /// The index of the WQE that has the packet `psn`, and its record if it has one. `following` is the first record
    /// that ends after `psn`.
    #[inline(always)]
    fn find_before(&self, following: Option<&Message>, psn: Psn) -> (u16, Option<Message>) {
        match following.map(|record| (record, record.distance(psn))) {
            Some((record, 0)) => (record.index, Some(*record)),
            Some((record, distance)) => (record.index.wrapping_sub(distance as u16), None),
            None => (self.next.wrapping_sub(self.end.since(psn) as u16), None),
        }
    }

    /// The index of the WQE that has the packet `psn`, and its record if it has one.
    #[inline(never)]
    pub(super) fn find(&self, psn: Psn) -> (u16, Option<Message>) {
        self.find_before(self.records.get(self.records_before(psn)), psn)
    }

    /// The oldest message, if it has a record.
    #[inline(always)]
    pub(super) fn front(&self) -> Option<Message> {
        self.find_before(self.records.front(), self.unacked).1
    }

    /// Turns the message that has the packet `psn`, and those after it, back into WQEs.
    pub(super) fn truncate(&mut self, psn: Psn) {
        let (index, record) = self.find(psn);
        self.records.truncate(self.records_before(psn));
        (self.end, self.next) = (record.map_or(psn, |record| record.first), index);
        self.fetching = self.records.iter().filter(|record| record.fetches()).count() as u32;
    }

    /// Takes the packets before `upto` as acknowledged, as far as the first that a read or an atomic still lacks.
    /// `retire` gets the records of the messages that this ends.
    #[inline(always)]
    pub(super) fn acknowledge(&mut self, upto: Psn, mut retire: impl FnMut(&Message)) {
        let mut count = upto.since(self.unacked);
        while let Some(record) = self.records.front() {
            if record.fetches() {
                count = count.min(record.distance(self.unacked));
            }
            if count < record.end().since(self.unacked) {
                break;
            }
            retire(record);
            self.records.pop_front();
        }
        self.pass(count);
    }

    /// Takes one packet of the answer to the oldest message, and says whether it was the last.
    #[inline(always)]
    pub(super) fn take_answer(&mut self) -> bool {
        let last = self.records.front().is_some_and(|record| record.end() == self.unacked.plus(1));
        if last {
            self.records.pop_front();
            self.fetching -= 1;
        }
        self.pass(1);
        last
    }

    #[inline(always)]
    fn pass(&mut self, packets: u32) {
        self.unacked = self.unacked.plus(packets);
        self.oldest = self.find_before(self.records.front(), self.unacked).0;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Against a list that has every message, across the wrap of both counters.
    #[test]
    fn messages_without_records_are_found_and_retired_like_the_others() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut ours, mut all) = (Outstanding::default(), VecDeque::<Message>::new());
        ours.restart(Psn::new(0xff_f000), 0xf800);
        for _ in 0..20_000 {
            let (waiting, unacked) = (ours.end().since(ours.unacked()), ours.unacked());
            let psn = unacked.plus(random.u32(..=waiting));
            let before = all.iter().take_while(|m| m.end().since(unacked) <= psn.since(unacked)).count();
            assert_eq!(ours.find(psn).0, all.get(before).map_or(ours.next(), |message| message.index));
            match random.u8(..20) {
                0 if before > 0 => {
                    ours.truncate(psn);
                    all.truncate(before);
                    assert_eq!(Some(ours.end()), all.back().map(Message::end));
                }
                1..4 => {
                    let done = all.iter().take(before).take_while(|message| !message.fetches()).count();
                    let signalled: Vec<_> =
                        all.drain(..done).filter(|m| m.signalled).map(|m| m.index).collect();
                    let mut retired = Vec::new();
                    ours.acknowledge(psn, |record| retired.extend(record.signalled.then_some(record.index)));
                    assert_eq!(retired, signalled);
                }
                4..8 if all.front().is_some_and(Message::fetches) => {
                    assert_eq!(ours.front().map(|record| record.index), Some(all[0].index));
                    assert_eq!(
                        ours.take_answer(),
                        all.pop_front_if(|m| m.end() == unacked.plus(1)).is_some()
                    );
                }
                4..8 => {}
                _ => {
                    let [packets, blocks, signalled, reads] = [(); 4].map(|()| random.u8(..12) == 0);
                    let opcode = if reads { SendOpcode::RDMA_READ } else { SendOpcode::SEND };
                    let (first, index, packets) = (ours.end(), ours.next(), if packets { 3 } else { 1 });
                    all.push_back(Message { first, packets, len: 0, index, opcode, signalled });
                    ours.push(all[all.len() - 1], if blocks { 2 } else { 1 }, reads);
                }
            }
            assert_eq!(ours.oldest(), all.front().map_or(ours.next(), |message| message.index));
            assert_eq!(ours.fetching() as usize, all.iter().filter(|message| message.fetches()).count());
        }
    }
}
