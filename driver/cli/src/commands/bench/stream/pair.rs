//! One queue pair of a test: its counts, its memory, its posts, and what it should have received.

use std::ops::Range;
use std::sync::atomic::Ordering;

use bareverbs::{Buffer, Completion, Export, Probe, QueuePair, Region, Remote, Request};

use super::messages::{Kind, Messages, marker, of_buffer, of_bytes, slot};
use crate::commands::bench::pattern::Pattern;
use crate::commands::bench::plan::{Plan, Verb};
use crate::support::failure::{Failure, Outcome};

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
    /// Posts the next `count` messages with one doorbell. Only the last may be signalled.
    #[inline(always)]
    pub(super) fn post(&mut self, messages: &mut Messages, count: u64) -> Outcome {
        let numbers = self.posted..self.posted + count;
        self.posted = numbers.end;
        if count > 1 {
            self.post_batch(messages, numbers)?;
            return Ok(());
        }
        // An acknowledgement for each quarter of the window keeps it moving.
        self.unsignalled += 1;
        let signal = 4 * self.unsignalled >= messages.share;
        if signal {
            self.unsignalled = 0;
        }
        if messages.kind == Kind::InlineSend {
            let request = Request::send(&messages.inline[..messages.plan.size]);
            self.queue_pair.post(request.id(self.id).signalled(signal))?;
        } else if messages.kind == Kind::BufferSend {
            let request = Request::send(take(&mut self.free)?);
            self.queue_pair.post(request.id(self.id).signalled(signal))?;
        } else {
            self.post_any(messages, numbers.start, signal)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn post_any(&mut self, messages: &mut Messages, number: u64, signal: bool) -> Outcome {
        let (Messages { plan, inline, .. }, Self { queue_pair, id, free, remote, .. }) = (messages, self);
        Ok(if plan.is_inline() {
            queue_pair.post(of_bytes(plan, number, inline, *remote)?.id(*id).signalled(signal))
        } else {
            queue_pair.post(of_buffer(plan, number, take(free)?, *remote)?.id(*id).signalled(signal))
        }?)
    }

    /// The driver signals the last request of every batch.
    #[inline(never)]
    fn post_batch(&mut self, messages: &mut Messages, numbers: Range<u64>) -> Outcome {
        self.unsignalled = 0;
        let Messages { plan, inline, kind, .. } = messages;
        let (id, remote, mut batch) = (self.id, self.remote, self.queue_pair.batch());
        match kind {
            Kind::InlineSend => {
                let payload = &inline[..plan.size];
                for _ in numbers {
                    batch.post(Request::send(payload).id(id))?;
                }
            }
            Kind::InlineWrite => {
                let payload = &inline[..plan.size];
                for _ in numbers {
                    batch.post(Request::write(payload, remote).id(id))?;
                }
            }
            Kind::Other if plan.is_inline() => {
                for number in numbers {
                    batch.post(of_bytes(plan, number, inline, remote)?.id(id))?;
                }
            }
            Kind::BufferSend | Kind::Other => {
                for number in numbers {
                    batch.post(of_buffer(plan, number, take(&mut self.free)?, remote)?.id(id))?;
                }
            }
        }
        Ok(())
    }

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

#[inline(always)]
fn take(free: &mut Vec<Buffer>) -> Outcome<Buffer> {
    free.pop().ok_or_else(|| Failure::new("a completion came without its buffer"))
}
