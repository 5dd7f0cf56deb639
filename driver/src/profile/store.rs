//! Where recorders leave their counts and their samples, and how a request's times become stages.

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroU32;
use std::ops::Index;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use hdrhistogram::Histogram;

use super::lane::{CachePadded, Count, Lane, PollTimes, PostTimes};
use crate::error::Operation;
use crate::sys::lock;

/// Queue pairs are spread over this many locks, so that threads seldom meet.
const SHARDS: usize = 16;
const TRACED: usize = 4096;
const SIGNIFICANT_DIGITS: u8 = 2;

#[derive(Clone, Copy)]
pub(super) enum Counted {
    Requests,
    Bytes,
    Signalled,
    Inline,
    SmallNotInline,
    Doorbells,
    Receives,
    Received,
    Completions,
    Failures,
    EmptyPolls,
}

pub(super) type Totals = [u64; Counted::EmptyPolls as usize + 1];

/// One recorder's counts.
#[derive(Default)]
pub(super) struct Tally(CachePadded<[Count; Counted::EmptyPolls as usize + 1]>);

impl Index<Counted> for Tally {
    type Output = Count;

    #[inline(always)]
    fn index(&self, counted: Counted) -> &Count {
        &self.0.0[counted as usize]
    }
}

impl Tally {
    fn add_to(&self, totals: &mut Totals) {
        totals.iter_mut().zip(&self.0.0).for_each(|(total, count)| *total = total.wrapping_add(count.get()));
    }
}

/// What has a histogram. All but the first two are in ticks.
#[derive(Clone, Copy)]
pub(super) enum Series {
    Depth,
    BatchSize,
    Post,
    BatchWait,
    Flight,
    CqWait,
    Poll,
    Total,
    Doorbell,
    EmptyPoll,
    ReceivePost,
    ReceiveCqWait,
    ReceivePoll,
}

/// One timed request or receive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) queue_pair: u32,
    pub(super) operation: Operation,
    pub(super) id: u64,
    pub(super) len: Option<u64>,
    /// Posting, written, ringing, completed, polling and polled: the edges of the stages, in order.
    pub(super) edges: [u64; 6],
    /// Whether the device said when it completed.
    pub(super) stamped: bool,
}

#[derive(Default)]
struct Shard {
    histograms: [Option<Histogram<u64>>; Series::ReceivePoll as usize + 1],
    latest: VecDeque<Span>,
}

impl Shard {
    fn record(&mut self, series: Series, value: u64) {
        // A histogram that resizes itself refuses only values that take centuries.
        let _ = self.histograms[series as usize].get_or_insert_with(histogram).record(value);
    }

    fn keep(&mut self, span: Span) {
        if self.latest.len() == TRACED {
            self.latest.pop_front();
        }
        self.latest.push_back(span);
    }
}

fn histogram() -> Histogram<u64> {
    Histogram::new(SIGNIFICANT_DIGITS).expect("the precision is one that histograms have")
}

#[derive(Default)]
struct Members {
    tallies: Vec<Arc<Tally>>,
    /// The counts of recorders that are gone.
    retired: Totals,
    lanes: HashMap<u32, Weak<Lane>>,
}

pub(super) struct Store {
    pub(super) every: NonZeroU32,
    read_cost: u64,
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
    members: Mutex<Members>,
}

impl Store {
    pub(super) fn new(every: NonZeroU32, read_cost: u64) -> Self {
        Self { every, read_cost, shards: Default::default(), members: Mutex::default() }
    }

    pub(super) fn open_tally(&self) -> Arc<Tally> {
        let Members { tallies, retired, .. } = &mut *lock(&self.members);
        if tallies.len() == tallies.capacity() {
            let unused = tallies.extract_if(.., |tally| Arc::get_mut(tally).is_some());
            unused.for_each(|tally| tally.add_to(retired));
        }
        tallies.push_mut(Arc::default()).clone()
    }

    pub(super) fn lane(&self, queue_pair: u32) -> Arc<Lane> {
        let lanes = &mut lock(&self.members).lanes;
        if lanes.len() == lanes.capacity() {
            lanes.retain(|_, lane| lane.strong_count() > 0);
        }
        let known = lanes.entry(queue_pair).or_default();
        let lane = known.upgrade().unwrap_or_else(|| Arc::new(Lane::new(queue_pair)));
        *known = Arc::downgrade(&lane);
        lane
    }

    fn shard(&self, queue_pair: u32) -> MutexGuard<'_, Shard> {
        lock(&self.shards[queue_pair as usize % SHARDS].0)
    }

    fn shards(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.shards.iter().map(|shard| lock(&shard.0))
    }

    /// The time between two readings of the clock, less that of the reading.
    fn net(&self, ticks: u64) -> u64 {
        ticks.saturating_sub(self.read_cost)
    }

    pub(super) fn call(&self, queue_pair: u32, series: Series, ticks: u64) {
        self.shard(queue_pair).record(series, self.net(ticks));
    }

    pub(super) fn doorbell(&self, queue_pair: u32, ticks: u64, requests: u64) {
        let mut shard = self.shard(queue_pair);
        shard.record(Series::Doorbell, self.net(ticks));
        shard.record(Series::BatchSize, requests);
    }

    pub(super) fn request(&self, queue_pair: u32, post_times: &PostTimes, poll_times: &PollTimes) {
        let &PostTimes { request, posting, written, ringing, rang, .. } = post_times;
        if request.id != poll_times.id || poll_times.polled < ringing {
            return;
        }
        let stamped = poll_times.stamped.filter(|stamped| stamped + poll_times.slack >= ringing);
        // nicsim stamps a completion as the step that makes it begins, and a doorbell is one such step.
        let polling = poll_times.polling.max(ringing);
        let completed = stamped.unwrap_or(polling).max(rang).min(polling).max(ringing);
        let edges = [posting, written, ringing, completed, polling, poll_times.polled];
        let [post, batch_wait, flight, cq_wait, poll] =
            std::array::from_fn(|stage| edges[stage + 1].saturating_sub(edges[stage]));
        let [post, batch_wait, poll] = [post, batch_wait, poll].map(|ticks| self.net(ticks));

        let mut shard = self.shard(queue_pair);
        shard.record(Series::Depth, post_times.depth);
        shard.record(Series::Post, post);
        shard.record(Series::BatchWait, batch_wait);
        if stamped.is_some() {
            shard.record(Series::Flight, flight);
            shard.record(Series::CqWait, cq_wait);
        }
        shard.record(Series::Poll, poll);
        shard.record(Series::Total, post + batch_wait + flight + cq_wait + poll);
        let (operation, id, len) = (request.operation, request.id, Some(request.len));
        shard.keep(Span { queue_pair, operation, id, len, edges, stamped: stamped.is_some() });
    }

    pub(super) fn receive(&self, queue_pair: u32, operation: Operation, poll_times: &PollTimes) {
        let &PollTimes { id, stamped, polling, polled, .. } = poll_times;
        let completed = stamped.unwrap_or(polling).min(polling);
        let mut shard = self.shard(queue_pair);
        if stamped.is_some() {
            shard.record(Series::ReceiveCqWait, polling - completed);
        }
        shard.record(Series::ReceivePoll, self.net(polled.saturating_sub(polling)));
        let edges = [completed, completed, completed, completed, polling, polled];
        shard.keep(Span { queue_pair, operation, id, len: None, edges, stamped: stamped.is_some() });
    }

    pub(super) fn totals(&self) -> Totals {
        let members = lock(&self.members);
        let mut totals = members.retired;
        members.tallies.iter().for_each(|tally| tally.add_to(&mut totals));
        totals
    }

    pub(super) fn histogram(&self, series: Series) -> Histogram<u64> {
        self.shards().fold(histogram(), |mut sum, shard| {
            // As for `record`.
            let _ = shard.histograms[series as usize].as_ref().map(|part| sum.add(part));
            sum
        })
    }

    /// In the order in which they began.
    pub(super) fn latest(&self) -> Vec<Span> {
        let mut spans = Vec::new();
        self.shards().for_each(|shard| spans.extend(&shard.latest));
        spans.sort_by_key(|span: &Span| span.edges[0]);
        spans.split_off(spans.len().saturating_sub(TRACED))
    }

    pub(super) fn clear_samples(&self) {
        self.shards().for_each(|mut shard| *shard = Shard::default());
    }
}
