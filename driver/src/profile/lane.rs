//! Joins what the poster of a request saw to what its poller saw, perhaps on another thread.
//!
//! Requests complete in order, so both number them alike, and both tell from the number whether one is timed.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::sys::lock;
use crate::verbs::Posted;

/// No send queue is deeper, so more can wait only if nobody watches the completion queue.
const MOST_WAITING: usize = 1 << 15;

/// Picks one number in `every`, at uneven gaps, so that no place in a batch is favoured.
#[derive(Clone, Copy)]
pub(super) struct Sampler(u64);

impl Sampler {
    pub(super) fn new(every: NonZeroU32) -> Self {
        Self(u64::MAX / u64::from(every.get()))
    }

    /// Numbers start at 1, which is picked only if all are.
    #[inline(always)]
    pub(super) fn picks(self, number: u64) -> bool {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        number.wrapping_mul(GOLDEN_RATIO) <= self.0
    }
}

/// A count that one thread at a time raises, and any may read.
#[derive(Default)]
pub(super) struct Count(AtomicU64);

impl Count {
    #[inline(always)]
    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Returns the new count.
    #[inline(always)]
    pub(super) fn add(&self, amount: u64) -> u64 {
        let count = self.get().wrapping_add(amount);
        self.0.store(count, Relaxed);
        count
    }
}

/// Keeps other threads' writes off a value's cache lines.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct CachePadded<T>(pub(super) T);

/// The poster's view of a timed request. Times are ticks.
#[derive(Clone, Copy)]
pub(super) struct PostTimes {
    pub(super) number: u64,
    pub(super) request: Posted,
    pub(super) depth: u64,
    pub(super) posting: u64,
    pub(super) written: u64,
    pub(super) ringing: u64,
    pub(super) rang: u64,
}

/// The poller's view of a timed request or receive.
#[derive(Clone, Copy)]
pub(super) struct PollTimes {
    pub(super) number: u64,
    pub(super) id: u64,
    /// When the device wrote the completion, if it said.
    pub(super) stamped: Option<u64>,
    /// How much too early `stamped` may be and still be believed.
    pub(super) slack: u64,
    pub(super) polling: u64,
    pub(super) polled: u64,
}

/// The requests of one queue pair number.
#[derive(Default)]
pub(super) struct Lane {
    pub(super) queue_pair: u32,
    /// Whether the queue pair has a recorder.
    pub(super) watched: AtomicBool,
    pub(super) posted: CachePadded<Count>,
    pub(super) completed: CachePadded<Count>,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    posts: VecDeque<PostTimes>,
    polls: VecDeque<PollTimes>,
}

impl Lane {
    pub(super) fn new(queue_pair: u32) -> Self {
        Self { queue_pair, ..Self::default() }
    }

    /// Whether any request is still to be joined, or may be.
    pub(super) fn is_live(&self) -> bool {
        self.watched.load(Relaxed) || self.completed.0.get() < self.posted.0.get()
    }

    /// Returns the request's poll times, if another thread has polled it already.
    pub(super) fn add_post(&self, post_times: PostTimes) -> Option<PollTimes> {
        let Waiting { posts, polls } = &mut *lock(&self.waiting);
        join(post_times, posts, polls, |poll_times| poll_times.number.cmp(&post_times.number))
    }

    /// Returns the request's post times, unless its poster is still ringing the doorbell.
    pub(super) fn add_poll(&self, poll_times: PollTimes) -> Option<PostTimes> {
        let Waiting { posts, polls } = &mut *lock(&self.waiting);
        join(poll_times, polls, posts, |post_times| post_times.number.cmp(&poll_times.number))
    }
}

/// Takes the other half of `half` from `others`, or else leaves `half` to wait. Earlier ones have lost theirs.
fn join<A, B>(
    half: A,
    own: &mut VecDeque<A>,
    others: &mut VecDeque<B>,
    order: impl Fn(&B) -> std::cmp::Ordering,
) -> Option<B> {
    while others.pop_front_if(|other| order(other).is_lt()).is_some() {}
    let other = others.pop_front_if(|other| order(other).is_eq());
    if other.is_none() {
        if own.len() == MOST_WAITING {
            own.pop_front();
        }
        own.push_back(half);
    }
    other
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_place_in_a_batch_is_picked_equally_often() {
        let sampler = Sampler::new(NonZeroU32::new(16).unwrap());
        for place in 1..=64 {
            let picked = (0..1600).filter(|batch| sampler.picks(64 * batch + place)).count();
            assert!((90..=110).contains(&picked), "place {place} was picked {picked} times");
        }
    }

    #[test]
    fn halves_that_nobody_meets_do_not_pile_up() {
        let (mut own, mut others) = (VecDeque::new(), VecDeque::<usize>::new());
        for number in 0..2 * MOST_WAITING {
            assert_eq!(join(number, &mut own, &mut others, |other| other.cmp(&number)), None);
        }
        assert_eq!(own.len(), MOST_WAITING);
    }
}
