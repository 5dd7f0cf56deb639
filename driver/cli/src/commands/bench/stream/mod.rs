//! One queue pair of a test: posts its messages, and accounts for each completion.

mod messages;
mod setup;

use std::sync::atomic::Ordering;

use bareverbs::{
    Buffer, Completion, CompletionQueue, Device, Export, Operation, Probe, QueuePair, Region, Request,
};

use self::messages::{Messages, marker, slot};
use super::idle::Idle;
use super::pattern::Pattern;
use super::plan::{Plan, Test, Verb};
use super::report::Tally;
use crate::support::failure::Outcome;

pub struct Stream<P> {
    plan: Plan,
    device: Device,
    queue_pair: QueuePair<P>,
    completions: CompletionQueue<P>,
    /// What the peer reads and writes, and its right to.
    region: Region,
    _export: Export,
    messages: Messages,
    /// A receive to repost once the answer to it is on its way.
    spent: Option<Buffer>,
    window: u64,
    /// Whether the peer's messages show only as a change in `region`.
    watches_memory: bool,
    posted: u64,
    /// How many of the latest requests no signalled one follows.
    unsignalled: u64,
    completed: u64,
    received: u64,
    stopped: bool,
    tally: Tally,
    idle: Idle,
}

impl<P: Probe> Stream<P> {
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn posted(&self) -> u64 {
        self.posted
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// How many messages may be posted now.
    pub fn room(&self) -> u64 {
        self.window - (self.posted - self.completed)
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// Whether the peer's message `number` of a ping-pong is here.
    #[inline]
    pub fn has_arrived(&self, number: u64) -> bool {
        if !self.watches_memory {
            return self.received > number;
        }
        let last = self.plan.size - 1;
        self.region.words()[last / 8].load(Ordering::Acquire).to_ne_bytes()[last % 8] == marker(number)
    }

    /// Posts the next message, with a doorbell of its own, as soon as there is room.
    #[inline]
    pub fn post_one(&mut self) -> Outcome {
        while self.room() == 0 {
            self.step()?;
        }
        self.post_batch(1)?;
        self.spent.take().map_or(Ok(()), |buffer| Ok(self.queue_pair.receive(buffer)?))
    }

    /// Posts the next `count` messages, for which there must be room, with one doorbell.
    #[inline]
    pub fn post_batch(&mut self, count: u64) -> Outcome {
        let numbers = self.posted..self.posted + count;
        self.posted = numbers.end;
        self.unsignalled += count;
        // An acknowledgement for each quarter of the window keeps it moving; so does one for a window too full
        // to take another batch.
        let signal = 4 * self.unsignalled >= self.window || self.unsignalled + count > self.window;
        if signal {
            self.unsignalled = 0;
        }
        self.idle.reset();

        if count == 1 && self.plan.is_inline() {
            self.messages.post_inline(&self.plan, &mut self.queue_pair, numbers.start, signal)
        } else {
            self.messages.post(&self.plan, self.queue_pair.batch(), numbers, signal)
        }
    }

    /// Polls once. On nicsim an empty poll also steps the device, so this is how to wait on memory too.
    #[inline(always)]
    pub fn step(&mut self) -> Outcome {
        if self.plan.verify { self.step_and_verify() } else { self.poll::<false>() }
    }

    /// Apart from the timed path, in which the fields of a completion that only checks need are never read.
    #[inline(never)]
    fn step_and_verify(&mut self) -> Outcome {
        self.poll::<true>()
    }

    #[inline(always)]
    fn poll<const VERIFY: bool>(&mut self) -> Outcome {
        match self.completions.poll() {
            Some(completion) => self.account::<VERIFY>(completion),
            None if self.idle.tick() => self.ping(),
            None => Ok(()),
        }
    }

    /// Waits until every message has completed. A ping retires those that no signalled one follows.
    pub fn drain(&mut self) -> Outcome {
        let unsignalled = std::mem::take(&mut self.unsignalled) > 0;
        while self.completed < self.posted {
            if unsignalled {
                self.queue_pair.ping()?;
            }
            self.step()?;
        }
        Ok(())
    }

    /// Sends the one message that ends a test: an empty send with an immediate.
    pub fn stop_server(&mut self) -> Outcome {
        self.queue_pair.post(Request::send(&[]).immediate(0))?;
        self.posted += 1;
        self.drain()
    }

    /// Makes a dead peer show as a retry-exceeded error.
    #[cold]
    fn ping(&mut self) -> Outcome {
        self.device.check()?;
        Ok(self.queue_pair.ping()?)
    }

    #[inline(always)]
    fn account<const VERIFY: bool>(&mut self, completion: Completion) -> Outcome {
        completion.check()?;
        self.idle.reset();
        match completion.operation() {
            Operation::Receive if completion.immediate().is_some() => self.stopped = true,
            Operation::Receive | Operation::ReceiveWrite => {
                if VERIFY {
                    self.verify(&completion, self.received)?;
                }
                self.received += 1;
                if let Some(buffer) = completion.into_buffer() {
                    self.repost(buffer)?;
                }
            }
            operation => {
                if VERIFY && matches!(operation, Operation::Read | Operation::FetchAdd) {
                    self.verify(&completion, self.completed)?;
                }
                self.completed += 1;
                if let Some(buffer) = completion.into_buffer() {
                    self.messages.free.push(buffer);
                }
            }
        }
        Ok(())
    }

    /// Small ping-pongs have receives to spare, so the repost can wait until the answer has left.
    #[inline]
    fn repost(&mut self, buffer: Buffer) -> Outcome {
        let due = if self.plan.test == Test::SendLat && self.plan.is_inline() {
            self.spent.replace(buffer)
        } else {
            Some(buffer)
        };
        due.map_or(Ok(()), |buffer| Ok(self.queue_pair.receive(buffer)?))
    }

    fn verify(&mut self, completion: &Completion, number: u64) -> Outcome {
        let Plan { size, test, .. } = self.plan;
        let holds = |pattern: Pattern| completion.data().len() == size && pattern.matches(completion.data());
        let right = match test.verb() {
            Verb::Send => holds(Pattern::of_message(number)),
            Verb::Read => holds(Pattern::of_read(number).0),
            Verb::Atomic => completion.fetched() == Some(number),
            Verb::Write => {
                completion.immediate() == Some(number as u32)
                    && completion.byte_len() == size
                    && Pattern::of_message(number).matches_region(
                        &self.region,
                        slot(&self.plan, number),
                        size,
                    )?
            }
        };
        if !right && self.tally.wrong == 0 {
            tracing::warn!(target: "bareverbs::bench::stream", "{test}: message {number} is the first with wrong contents");
        }
        self.tally.checked += 1;
        self.tally.wrong += u64::from(!right);
        Ok(())
    }
}
