//! What a profile found, as data. Its serialised form is the stored format, so keys are only ever added.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::store::{Counted, Series};
use super::{Finding, Profiler, Reading, findings, overhead};

const BUCKETS_PER_DOUBLING: f64 = 3.0;

/// The findings of a [`Profiler`]. It displays as a table, and serialises as version 1 of `bareverbs-profile`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    format: &'static str,
    version: u32,
    /// The device's string.
    pub device: String,
    /// How long the profile ran.
    pub seconds: f64,
    /// One request in this many was timed.
    pub every: u32,
    /// The nanoseconds of each stage. A stage with no sample is absent.
    pub stages: BTreeMap<Stage, Distribution>,
    /// Exact counts.
    pub counts: Counts,
    /// Requests to a doorbell.
    pub batch_size: Option<Distribution>,
    /// The requests that a queue pair had outstanding after a post.
    pub queue_depth: Option<Distribution>,
    /// The calling threads' time for each request, or for each receive if there were no requests.
    pub cpu: Option<CpuTime>,
    /// What profiling cost.
    pub overhead: Overhead,
    /// What could not be measured.
    pub unavailable: Vec<Unavailable>,
    /// What stands out, in plain words.
    pub findings: Vec<Finding>,
}

macro_rules! stages {
    ($($name:ident = $series:ident, $title:literal, $meaning:literal;)*) => {
        /// A part of the life of a request or a receive, or a call that serves many.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum Stage {
            $(#[doc = $meaning] $name,)*
        }

        impl Stage {
            const SERIES: &[(Self, Series)] = &[$((Self::$name, Series::$series),)*];

            /// Its name in tables.
            pub fn title(self) -> &'static str {
                match self { $(Self::$name => $title,)* }
            }

            pub(super) fn meaning(self) -> &'static str {
                match self { $(Self::$name => $meaning,)* }
            }
        }
    };
}

stages! {
    Post = Post, "post", "The driver checks the request and writes it to the queue.";
    BatchWait = BatchWait, "wait for doorbell", "The request waits for the rest of its batch.";
    DoorbellToCompletion = Flight, "doorbell to completion", "The device, the link and the peer do the work.";
    CqWait = CqWait, "wait in CQ", "The completion waits for the program to poll.";
    Poll = Poll, "poll", "The driver turns the device's entry into a completion.";
    Total = Total, "whole request", "From the start of the post to the end of the poll.";
    DoorbellCall = Doorbell, "doorbell call", "One doorbell: a store to a card, or a step of the model.";
    EmptyPoll = EmptyPoll, "empty poll", "A poll that finds nothing; on sim it steps the model.";
    ReceivePost = ReceivePost, "receive: post", "The driver writes a receive to its queue.";
    ReceiveCqWait = ReceiveCqWait, "receive: wait in CQ", "A message waits for the program to poll.";
    ReceivePoll = ReceivePoll, "receive: poll", "The driver turns a message's entry into a completion.";
}

impl Stage {
    /// The stages that a request passes through in turn, and that add up to [`Total`](Self::Total).
    pub const OF_REQUEST: [Self; 5] =
        [Self::Post, Self::BatchWait, Self::DoorbellToCompletion, Self::CqWait, Self::Poll];
}

/// The spread of some samples, to two significant digits.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Distribution {
    pub samples: u64,
    pub mean: f64,
    pub min: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
    /// The lower bound and the count of each bucket that has samples. Three buckets make a doubling, and the
    /// one that starts at 1 also holds what is less.
    pub buckets: Vec<(f64, u64)>,
}

impl Distribution {
    fn new(histogram: &Histogram<u64>, scale: f64) -> Option<Self> {
        let mut buckets = BTreeMap::new();
        for step in histogram.iter_recorded() {
            let bucket = Self::bucket_of(step.value_iterated_to() as f64 * scale);
            *buckets.entry(bucket).or_default() += step.count_at_value();
        }
        let bound = |bucket: u32| (f64::from(bucket) / BUCKETS_PER_DOUBLING).exp2();
        // The low end of a step, so that a full queue is not shown deeper than it is.
        let at = |rank| tenths(histogram.lowest_equivalent(histogram.value_at_quantile(rank)) as f64 * scale);
        (!histogram.is_empty()).then(|| Self {
            samples: histogram.len(),
            mean: tenths(histogram.mean() * scale),
            min: at(0.0),
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            max: at(1.0),
            buckets: buckets.into_iter().map(|(bucket, count)| (tenths(bound(bucket)), count)).collect(),
        })
    }

    fn bucket_of(value: f64) -> u32 {
        (value.max(1.0).log2() * BUCKETS_PER_DOUBLING) as u32
    }

    /// Where the bucket that starts at `bound` ends.
    pub(super) fn bucket_end(bound: f64) -> f64 {
        bound * BUCKETS_PER_DOUBLING.recip().exp2()
    }
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

/// What happened during a profile.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Sends, writes, reads and atomics posted.
    pub requests: u64,
    /// The bytes that they move.
    pub bytes: u64,
    /// Requests that asked the device for a completion entry.
    pub signalled: u64,
    /// Requests that carried their data.
    pub inline: u64,
    /// Sends and writes of 1 to 64 bytes that did not.
    pub small_not_inline: u64,
    /// Doorbells rung for requests.
    pub doorbells: u64,
    /// Receives posted.
    pub receives: u64,
    /// Completions polled, of requests and of receives.
    pub completions: u64,
    /// Those that failed.
    pub failures: u64,
    /// Polls that found nothing.
    pub empty_polls: u64,
    /// Times that any queue pair of the device went back to send again, after a timeout or a gap.
    pub retransmissions: Option<u64>,
    /// Times that any of them waited because its peer had no receive.
    pub rnr_waits: Option<u64>,
    /// Memory keys made on the device.
    pub registrations: u64,
    /// The process's registration cache.
    pub cache: CacheCounts,
}

/// What the registration [cache](crate::cache) did during a profile.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are the cache's counters")]
pub struct CacheCounts {
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
}

/// Nanoseconds on the calling threads, estimated from the calls that were timed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CpuTime {
    /// In the driver's posts and successful polls, and on a card in its doorbells.
    pub driver_ns: f64,
    /// In nicsim, through doorbells. A card has none.
    pub model_ns: Option<f64>,
    /// In empty polls. On sim this is the model's too, at work or waiting for the peer.
    pub empty_polls_ns: f64,
}

/// What profiling costs, and how far its times can be trusted.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Overhead {
    /// What the recorder adds to a request with a doorbell of its own, on average.
    pub ns_per_request: f64,
    /// One reading of the host's clock. It has been taken off each call that was timed.
    pub clock_read_ns: f64,
    /// How far the device's clock may be out against the host's.
    pub clock_error_ns: Option<f64>,
}

/// Something that the device or the run gave no means to measure.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Unavailable {
    /// The figure.
    pub what: &'static str,
    /// The reason.
    pub why: &'static str,
}

impl Counts {
    fn between(start: &Reading, end: &Reading) -> Self {
        let count =
            |counted: Counted| end.totals[counted as usize].wrapping_sub(start.totals[counted as usize]);
        let device = end.device.zip(start.device).map(|(end, start)| end.since(&start));
        Self {
            requests: count(Counted::Requests),
            bytes: count(Counted::Bytes),
            signalled: count(Counted::Signalled),
            inline: count(Counted::Inline),
            small_not_inline: count(Counted::SmallNotInline),
            doorbells: count(Counted::Doorbells),
            receives: count(Counted::Receives),
            completions: count(Counted::Completions),
            failures: count(Counted::Failures),
            empty_polls: count(Counted::EmptyPolls),
            retransmissions: device
                .map(|it| [it.timeouts, it.sequence_naks, it.implied_naks].map(u64::from).iter().sum()),
            rnr_waits: device.map(|device| device.rnr_naks.into()),
            registrations: end.registrations - start.registrations,
            cache: CacheCounts {
                hits: end.cache.hits - start.cache.hits,
                misses: end.cache.misses - start.cache.misses,
                evictions: end.cache.evictions - start.cache.evictions,
            },
        }
    }
}

impl Report {
    pub(super) fn new(profiler: &Profiler, start: &Reading, end: &Reading) -> Self {
        let ns_per_tick = profiler.host_clock.ns_per_tick();
        let spread = |series, scale| Distribution::new(&profiler.store.histogram(series), scale);
        let stages =
            Stage::SERIES.iter().filter_map(|&(stage, series)| Some((stage, spread(series, ns_per_tick)?)));
        let in_ns = |ticks: f64| tenths(ticks * ns_per_tick);
        let mut report = Self {
            format: "bareverbs-profile",
            version: 1,
            device: profiler.device.spec().to_string(),
            seconds: end.time.saturating_duration_since(start.time).as_secs_f64(),
            every: profiler.store.every.get(),
            stages: stages.collect(),
            counts: Counts::between(start, end),
            batch_size: spread(Series::BatchSize, 1.0),
            queue_depth: spread(Series::Depth, 1.0),
            cpu: None,
            overhead: Overhead {
                ns_per_request: in_ns(overhead::ticks_per_request(profiler)),
                clock_read_ns: in_ns(profiler.host_clock.read_cost as f64),
                clock_error_ns: profiler.device_clock.as_ref().map(|clock| in_ns(clock.error() as f64)),
            },
            unavailable: Vec::new(),
            findings: Vec::new(),
        };
        let is_model = profiler.device.spec().pci_address().is_none();
        let received = end.totals[Counted::Received as usize] - start.totals[Counted::Received as usize];
        report.cpu = report.cpu_time(is_model, received);
        report.unavailable = report.gaps(is_model);
        report.findings = findings::of(&report);
        report
    }

    pub(super) fn mean(&self, stage: Stage) -> f64 {
        self.stages.get(&stage).map_or(0.0, |spread| spread.mean)
    }

    fn cpu_time(&self, is_model: bool, received: u64) -> Option<CpuTime> {
        let counts = &self.counts;
        let (units, needed) = if counts.requests > 0 {
            (counts.requests, Stage::Total)
        } else {
            (received, Stage::ReceivePoll)
        };
        let share = |stage, calls: u64| self.mean(stage) * calls as f64 / units as f64;
        let doorbells = share(Stage::DoorbellCall, counts.doorbells);
        let driver = share(Stage::Post, counts.requests)
            + share(Stage::Poll, counts.completions.saturating_sub(received))
            + share(Stage::ReceivePost, counts.receives)
            + share(Stage::ReceivePoll, received);
        (units > 0 && self.stages.contains_key(&needed)).then(|| CpuTime {
            driver_ns: tenths(if is_model { driver } else { driver + doorbells }),
            model_ns: is_model.then_some(tenths(doorbells)),
            empty_polls_ns: tenths(share(Stage::EmptyPoll, counts.empty_polls)),
        })
    }

    fn gaps(&self, is_model: bool) -> Vec<Unavailable> {
        let has = |stage| self.stages.contains_key(&stage);
        [
            (
                self.counts.requests > 0 && !has(Stage::Total),
                "the stages of a request",
                "none that was timed has completed on a watched queue; run longer, or time more of them",
            ),
            (
                has(Stage::Total) && !has(Stage::CqWait)
                    || has(Stage::ReceivePoll) && !has(Stage::ReceiveCqWait),
                "doorbell to completion, and wait in CQ",
                "the device does not stamp completions by a clock that the host can follow",
            ),
            (
                self.counts.retransmissions.is_none(),
                "retransmissions and RNR waits",
                "the device did not give its counters",
            ),
            (
                !is_model,
                "the model's time",
                "the function is a PCI device, whose work takes none of the caller's time",
            ),
        ]
        .into_iter()
        .filter_map(|(missing, what, why)| missing.then_some(Unavailable { what, why }))
        .collect()
    }
}
