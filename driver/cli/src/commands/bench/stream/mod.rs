//! The queue pairs of one thread: posts their messages, and accounts for each completion.

mod messages;
mod pair;
mod setup;

use std::slice;

use bareverbs::{Completion, CompletionQueue, Device, Operation, Probe, Request};

use self::messages::Messages;
pub use self::pair::Pair;
use super::idle::Idle;
use super::plan::Plan;
use super::report::Tally;
use crate::support::failure::Outcome;

/// Owns one thread's queues.
pub struct Worker<P> {
    shared: Shared,
    pairs: Vec<Pair<P>>,
    /// One for each pair, or one for all.
    queues: Vec<CompletionQueue<P>>,
}

/// What a thread's queue pairs have in common.
struct Shared {
    messages: Messages,
    device: Device,
    /// How many requests one pair may have outstanding.
    window: u64,
    /// How many more all the pairs together may post.
    room: u64,
    /// Whether the peer's messages show only as a change in memory.
    watches_memory: bool,
    /// Whether a receive is reposted only once the answer to it is on its way.
    reposts_late: bool,
    stopped: usize,
    tally: Tally,
    idle: Idle,
}

/// A worker, borrowed for a loop. Its methods take the index of the queue pair whose `turn` it is.
pub struct Streams<'a, P> {
    shared: &'a mut Shared,
    pairs: &'a mut [Pair<P>],
    queues: &'a mut [CompletionQueue<P>],
}

impl<P: Probe> Worker<P> {
    /// An inlined `work` is compiled a second time for one queue pair, where all indexing folds away.
    #[inline(never)]
    pub fn with_streams<T>(&mut self, mut work: impl FnMut(Streams<'_, P>) -> T) -> T {
        let shared = &mut self.shared;
        match (&mut self.pairs[..], &mut self.queues[..]) {
            ([pair], [queue]) => {
                work(Streams { shared, pairs: slice::from_mut(pair), queues: slice::from_mut(queue) })
            }
            (pairs, queues) => work(Streams { shared, pairs, queues }),
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.shared.messages.plan
    }

    pub fn tally(&self) -> Tally {
        self.shared.tally
    }

    /// Sends on each queue pair the one message that ends a test: an empty send with an immediate.
    pub fn stop_server(&mut self) -> Outcome {
        let mut streams =
            Streams { shared: &mut self.shared, pairs: &mut self.pairs, queues: &mut self.queues };
        (0..streams.count()).try_for_each(|turn| {
            let pair = &mut streams.pairs[turn];
            pair.queue_pair.post(Request::send(&[]).immediate(0).id(pair.id))?;
            pair.posted += 1;
            streams.shared.room -= 1;
            streams.drain_one(turn)
        })
    }
}

impl<P: Probe> Streams<'_, P> {
    /// For calls that are not inlined, which would otherwise keep `self` in memory.
    #[inline(always)]
    fn reborrow(&mut self) -> Streams<'_, P> {
        Streams { shared: self.shared, pairs: self.pairs, queues: self.queues }
    }

    #[inline(always)]
    pub fn plan(&self) -> &Plan {
        &self.shared.messages.plan
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.pairs.len()
    }

    #[inline(always)]
    pub fn pair(&self, turn: usize) -> &Pair<P> {
        &self.pairs[turn]
    }

    /// The turn that follows.
    #[inline(always)]
    pub fn after(&self, turn: usize) -> usize {
        if turn + 1 < self.count() { turn + 1 } else { 0 }
    }

    /// Whether the polls of any one turn show every message of the peer's.
    #[inline(always)]
    pub fn polls_all_at_once(&self) -> bool {
        self.queues.len() == 1 && !self.shared.watches_memory
    }

    #[inline(always)]
    pub fn are_stopped(&self) -> bool {
        self.shared.stopped == self.count()
    }

    /// Whether the peer's message `number` of a ping-pong is here.
    #[inline(always)]
    pub fn has_arrived(&self, turn: usize, number: u64) -> bool {
        let pair = self.pair(turn);
        if self.shared.watches_memory {
            pair.holds_write(self.plan(), number)
        } else {
            pair.received > number
        }
    }

    /// Whether `count` messages may be posted now.
    #[inline(always)]
    pub fn has_room(&self, turn: usize, count: u64) -> bool {
        let pair = self.pair(turn);
        self.shared.room >= count
            && (self.count() == 1 || pair.posted - pair.completed + count <= self.shared.window)
    }

    /// Posts the next message, with a doorbell of its own, as soon as there is room.
    #[inline(always)]
    pub fn post_one(&mut self, turn: usize) -> Outcome {
        while !self.has_room(turn, 1) {
            self.reborrow().step_slowly(turn)?;
        }
        self.post(turn, 1)?;
        self.shared.idle.reset();
        self.pairs[turn].repost_spent()
    }

    /// Posts the next `count` messages, for which there must be room, with one doorbell.
    #[inline(always)]
    pub fn post(&mut self, turn: usize, count: u64) -> Outcome {
        self.shared.room -= count;
        self.pairs[turn].post(&mut self.shared.messages, count)
    }

    /// Polls the turn's completion queue once, and says which queue pair had a completion. On nicsim an empty poll
    /// also steps the device, so this is how to wait on memory too.
    #[inline(always)]
    pub fn step(&mut self, turn: usize) -> Outcome<Option<usize>> {
        if self.plan().verify {
            std::hint::cold_path();
            // Taken apart, or the other case would build its result in memory too.
            let index = self.reborrow().step_slowly(turn)?;
            return Ok(index);
        }
        self.poll(turn, false)
    }

    /// Apart from the timed path, in which the fields of a completion that only checks need are never read.
    #[inline(never)]
    fn step_slowly(mut self, turn: usize) -> Outcome<Option<usize>> {
        self.poll(turn, self.plan().verify)
    }

    #[inline(always)]
    fn poll(&mut self, turn: usize, verify: bool) -> Outcome<Option<usize>> {
        let queue = if self.queues.len() == 1 { 0 } else { turn };
        let Self { shared, pairs, queues } = self;
        let Some(completion) = queues[queue].poll() else {
            if shared.idle.tick() {
                shared.ping(&mut pairs[turn])?;
            }
            return Ok(None);
        };
        completion.check()?;
        let index = if pairs.len() == 1 { 0 } else { completion.id() as usize };
        shared.account(&mut pairs[index], completion, verify)?;
        Ok(Some(index))
    }

    /// Waits until every message has completed.
    #[inline(always)]
    pub fn drain(&mut self) -> Outcome {
        (0..self.count()).try_for_each(|turn| self.drain_one(turn))
    }

    /// A ping retires the messages that no signalled one follows.
    #[inline(always)]
    fn drain_one(&mut self, turn: usize) -> Outcome {
        let unsignalled = std::mem::take(&mut self.pairs[turn].unsignalled) > 0;
        while self.pair(turn).completed < self.pair(turn).posted {
            if unsignalled {
                self.pairs[turn].queue_pair.ping()?;
            }
            self.reborrow().step_slowly(turn)?;
        }
        Ok(())
    }
}

impl Shared {
    /// Makes a dead peer show as a retry-exceeded error.
    #[cold]
    fn ping(&self, pair: &mut Pair<impl Probe>) -> Outcome {
        self.device.check()?;
        Ok(pair.queue_pair.ping()?)
    }

    #[inline(always)]
    fn account(&mut self, pair: &mut Pair<impl Probe>, completion: Completion, verify: bool) -> Outcome {
        self.idle.reset();
        match completion.operation() {
            Operation::Receive if completion.immediate().is_some() => self.stopped += 1,
            Operation::Receive | Operation::ReceiveWrite => {
                if verify {
                    self.verify(pair, &completion, pair.received)?;
                }
                pair.received += 1;
                let buffer = completion.into_buffer();
                let due = if self.reposts_late { std::mem::replace(&mut pair.spent, buffer) } else { buffer };
                if let Some(buffer) = due {
                    pair.repost(buffer)?;
                }
            }
            operation => {
                if verify && matches!(operation, Operation::Read | Operation::FetchAdd) {
                    self.verify(pair, &completion, pair.completed)?;
                }
                pair.completed += 1;
                self.room += 1;
                if let Some(buffer) = completion.into_buffer() {
                    pair.free.push(buffer);
                }
            }
        }
        Ok(())
    }

    fn verify(&mut self, pair: &Pair<impl Probe>, completion: &Completion, number: u64) -> Outcome {
        let (right, test) =
            (pair.is_right(&self.messages.plan, completion, number)?, self.messages.plan.test);
        if !right && self.tally.wrong == 0 {
            tracing::warn!(target: "bareverbs::bench::stream", "{test}: message {number} is the first with wrong contents");
        }
        self.tally.checked += 1;
        self.tally.wrong += u64::from(!right);
        Ok(())
    }
}
