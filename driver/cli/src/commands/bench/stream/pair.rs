//! One queue pair of a test: its counts, its memory, and what it should have received.

use std::sync::atomic::Ordering;

use bareverbs::{Buffer, Completion, Export, Probe, QueuePair, Region, Remote};

use super::messages::{marker, slot};
use crate::commands::bench::pattern::Pattern;
use crate::commands::bench::plan::{Plan, Verb};
use crate::support::failure::Outcome;

pub struct Pair<P> {
    pub(super) queue_pair: QueuePair<P>,
    /// Its index on its thread, which its requests and receives carry as their id.
    pub(super) id: u64,
    pub posted: u64,
    /// How many of the latest requests no signalled one follows.
    pub(super) unsignalled: u64,
    pub completed: u64,
    pub(super) received: u64,
    /// The buffers that no request holds.
    pub(super) free: Vec<Buffer>,
    /// A receive to repost once the answer to it is on its way.
    pub(super) spent: Option<Buffer>,
    /// The peer's region.
    pub(super) remote: Remote,
    /// What the peer reads and writes, and its right to.
    pub(super) region: Region,
    pub(super) _export: Export,
}

impl<P: Probe> Pair<P> {
    #[inline(always)]
    pub(super) fn repost(&mut self, buffer: Buffer) -> Outcome {
        Ok(self.queue_pair.receive_with_id(buffer, self.id)?)
    }

    #[inline(always)]
    pub(super) fn repost_spent(&mut self) -> Outcome {
        if let Some(buffer) = self.spent.take() {
            self.repost(buffer)?;
        }
        Ok(())
    }

    /// Whether the last byte of the peer's write `number` has landed.
    #[inline(always)]
    pub(super) fn holds_write(&self, plan: &Plan, number: u64) -> bool {
        let last = plan.size - 1;
        self.region.words()[last / 8].load(Ordering::Acquire).to_ne_bytes()[last % 8] == marker(number)
    }

    /// Whether what `completion` brought is message `number`.
    pub(super) fn is_right(&self, plan: &Plan, completion: &Completion, number: u64) -> Outcome<bool> {
        let size = plan.size;
        let holds = |pattern: Pattern| completion.data().len() == size && pattern.matches(completion.data());
        Ok(match plan.test.verb() {
            Verb::Send => holds(Pattern::of_message(number)),
            Verb::Read => holds(Pattern::of_read(number).0),
            Verb::Atomic => completion.fetched() == Some(number),
            Verb::Write => {
                completion.immediate() == Some(number as u32)
                    && completion.byte_len() == size
                    && Pattern::of_message(number).matches_region(&self.region, slot(plan, number), size)?
            }
        })
    }
}
