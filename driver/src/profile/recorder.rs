//! The probe that records. It counts inline, and goes out of line only for what is timed.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::clock::DeviceClock;
use super::lane::{Lane, PollTimes, PostTimes, Sampler};
use super::store::{Counted, Series, Store, Tally};
use crate::error::Operation;
use crate::sys::clock::now;
use crate::verbs::{Completion, Posted, Probe};

/// A longer message is not worth copying into its request.
pub(super) const SMALL_BYTES: u64 = 64;
/// A completion queue with fewer lanes does not look for dead ones.
const FEW_LANES: usize = 64;

/// The [`Probe`] of a queue that a [`Profiler`](super::Profiler) watches.
pub struct Recorder {
    sampler: Sampler,
    tally: Arc<Tally>,
    /// When the call under way began, or 0 if it is not timed.
    began: u64,
    /// A queue pair's own lane, or that of a completion queue's last request.
    lane: Arc<Lane>,
    /// The requests since the last doorbell, whether the last of them lacks a signal, and those that are timed.
    batched: u64,
    wants_signal: bool,
    posts: Vec<PostTimes>,
    /// Whether the next completion may be one that is timed.
    expects_timed: bool,
    /// A completion queue's lanes, by queue pair number.
    lanes: Vec<Arc<Lane>>,
    owns_lane: bool,
    clock: Option<DeviceClock>,
    store: Arc<Store>,
}

/// What the recorder reads of a completion.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    pub(super) queue_pair: u32,
    pub(super) operation: Operation,
    pub(super) id: u64,
    pub(super) ok: bool,
    pub(super) stamp: Option<u64>,
}

impl Recorder {
    pub(super) fn new(store: &Arc<Store>, clock: Option<DeviceClock>, queue_pair: Option<u32>) -> Self {
        let lane = queue_pair.map_or_else(|| Arc::new(Lane::new(u32::MAX)), |number| store.lane(number));
        if queue_pair.is_some() {
            lane.watched.store(true, Relaxed);
            // Its completion queue may have counted requests from before it was watched.
            lane.posted.0.add(lane.completed.0.get().saturating_sub(lane.posted.0.get()));
        }
        let sampler = Sampler::new(store.every);
        Self {
            sampler,
            tally: store.open_tally(),
            began: 0,
            lane,
            batched: 0,
            wants_signal: false,
            posts: Vec::new(),
            expects_timed: sampler.picks(1),
            lanes: Vec::new(),
            owns_lane: queue_pair.is_some(),
            clock,
            store: store.clone(),
        }
    }

    #[inline(always)]
    fn picks_next(&self, counted: Counted) -> bool {
        self.sampler.picks(self.tally[counted].get() + 1)
    }

    #[inline(always)]
    fn begin(&mut self, timed: bool) {
        self.began = if timed { now() } else { 0 };
    }

    #[inline(never)]
    fn time_call(&self, series: Series, ended: u64) {
        self.store.call(self.lane.queue_pair, series, ended.saturating_sub(self.began));
    }

    #[inline(never)]
    fn time_request(&mut self, number: u64, request: Posted, written: u64) {
        let (depth, posting) = (number.saturating_sub(self.lane.completed.0.get()), self.began);
        self.posts.push(PostTimes { number, request, depth, posting, written, ringing: 0, rang: 0 });
    }

    #[inline(never)]
    fn time_doorbell(&mut self, number: u64, rang: u64) {
        let (lane, ringing) = (&self.lane, self.began);
        // One that is timed only for its requests' sake would favour long batches.
        if self.sampler.picks(number) {
            self.store.doorbell(lane.queue_pair, rang.saturating_sub(ringing), self.batched);
        }
        for post_times in self.posts.drain(..).map(|post_times| PostTimes { ringing, rang, ..post_times }) {
            if let Some(poll_times) = lane.add_post(post_times) {
                self.store.request(lane.queue_pair, &post_times, &poll_times);
            }
        }
    }

    #[inline(always)]
    pub(super) fn saw(&mut self, seen: Seen) {
        self.tally[Counted::Completions].add(1);
        if !seen.ok {
            self.tally[Counted::Failures].add(1);
        }
        let (number, is_request) = match seen.operation {
            Operation::Ping => return,
            Operation::Receive | Operation::ReceiveWrite => (self.tally[Counted::Received].add(1), false),
            _ => {
                if self.lane.queue_pair != seen.queue_pair {
                    self.switch_lane(seen.queue_pair);
                }
                (self.lane.completed.0.add(1), true)
            }
        };
        if self.sampler.picks(number) && seen.ok {
            self.time_completion(number, is_request, seen, now());
        }
        self.expects_timed = self.sampler.picks(self.lane.completed.0.get() + 1)
            || self.picks_next(Counted::Received)
            || self.lanes.len() > 1;
    }

    #[inline(never)]
    fn switch_lane(&mut self, queue_pair: u32) {
        let find = |lanes: &[Arc<Lane>]| lanes.binary_search_by_key(&queue_pair, |lane| lane.queue_pair);
        if let Ok(index) = find(&self.lanes) {
            return self.lane = self.lanes[index].clone();
        }
        if self.lanes.len() >= FEW_LANES && self.lanes.len() == self.lanes.capacity() {
            self.lanes.retain(|lane| lane.is_live());
        }
        self.lane = self.store.lane(queue_pair);
        let (Ok(index) | Err(index)) = find(&self.lanes);
        self.lanes.insert(index, self.lane.clone());
    }

    #[inline(never)]
    fn time_completion(&mut self, number: u64, is_request: bool, seen: Seen, polled: u64) {
        // Nothing foretells the first completion of a queue pair, and one that nobody watches has no post times.
        if self.began == 0 || is_request && number > self.lane.posted.0.get() {
            return;
        }
        let stamped = self.clock.as_mut().zip(seen.stamp).and_then(|(clock, at)| clock.host_time(at, polled));
        let slack = self.clock.as_ref().map_or(0, DeviceClock::slack);
        let poll_times = PollTimes { number, id: seen.id, stamped, slack, polling: self.began, polled };
        if !is_request {
            self.store.receive(seen.queue_pair, seen.operation, &poll_times);
        } else if let Some(post_times) = self.lane.add_poll(poll_times) {
            self.store.request(seen.queue_pair, &post_times, &poll_times);
        }
    }
}

impl Probe for Recorder {
    #[inline(always)]
    fn posting(&mut self) {
        self.begin(self.sampler.picks(self.lane.posted.0.get() + 1));
    }

    #[inline(always)]
    fn offering(&mut self) {
        self.begin(self.picks_next(Counted::Receives));
    }

    #[inline(always)]
    fn posted(&mut self, posted: Posted) {
        let ended = if self.began == 0 { 0 } else { now() };
        if posted.operation == Operation::Receive {
            self.tally[Counted::Receives].add(1);
            if ended != 0 {
                self.time_call(Series::ReceivePost, ended);
            }
            return;
        }
        let could_be_inline = matches!(posted.operation, Operation::Send | Operation::Write)
            && (1..=SMALL_BYTES).contains(&posted.len);
        let tally = &*self.tally;
        tally[Counted::Requests].add(1);
        tally[Counted::Bytes].add(posted.len);
        tally[Counted::Signalled].add(posted.signalled.into());
        tally[Counted::Inline].add(posted.inline.into());
        tally[Counted::SmallNotInline].add((could_be_inline && !posted.inline).into());
        self.batched += 1;
        self.wants_signal = !posted.signalled && !posted.silent;
        if !posted.silent {
            let number = self.lane.posted.0.add(1);
            if ended != 0 {
                self.time_request(number, posted, ended);
            }
        }
    }

    #[inline(always)]
    fn ringing(&mut self, ends_batch: bool) {
        if ends_batch && self.wants_signal {
            self.tally[Counted::Signalled].add(1);
        }
        self.begin(!self.posts.is_empty() || self.picks_next(Counted::Doorbells));
    }

    #[inline(always)]
    fn rang(&mut self) {
        let number = self.tally[Counted::Doorbells].add(1);
        if self.began != 0 {
            self.time_doorbell(number, now());
        }
        self.batched = 0;
    }

    #[inline(always)]
    fn polling(&mut self) {
        self.begin(self.expects_timed || self.picks_next(Counted::EmptyPolls));
    }

    #[inline(always)]
    fn polled(&mut self, completion: Option<&Completion>) {
        match completion {
            Some(completion) => self.saw(Seen {
                queue_pair: completion.queue_pair(),
                operation: completion.operation(),
                id: completion.id(),
                ok: completion.is_ok(),
                stamp: completion.timestamp(),
            }),
            None if self.sampler.picks(self.tally[Counted::EmptyPolls].add(1)) => {
                self.time_call(Series::EmptyPoll, now());
            }
            None => {}
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if self.owns_lane {
            self.lane.watched.store(false, Relaxed);
        }
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Recorder")
    }
}
