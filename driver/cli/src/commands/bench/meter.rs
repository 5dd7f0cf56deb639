//! Times a run, in memory that does not grow with it, and says when it is over.

use std::ops::Range;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::plan::{Limit, Test};
use super::progress::Progress;
use crate::support::failure::{Failure, Outcome};

const LONGEST_SAMPLE_NS: u64 = 1000 * 1_000_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;
/// How often a sample also looks at the limit and the progress line.
const REVIEW_EVERY: Duration = Duration::from_millis(200);

pub struct Meter {
    started: Instant,
    limit: Limit,
    /// The number of messages at which to stop; zero once time is up.
    last_message: u64,
    next_review: Instant,
    samples: Histogram<u64>,
    progress: Option<Progress>,
}

pub struct Timing {
    pub iters: u64,
    pub span: Range<Instant>,
    /// In nanoseconds.
    pub samples: Histogram<u64>,
}

impl Timing {
    /// That of several threads together.
    pub fn merge(timings: Vec<Self>) -> Outcome<Self> {
        let mut timings = timings.into_iter();
        let mut all = timings.next().ok_or_else(|| Failure::new("no thread ran"))?;
        for Self { iters, span, samples } in timings {
            all.iters += iters;
            all.span = all.span.start.min(span.start)..all.span.end.max(span.end);
            all.samples.add(samples)?;
        }
        Ok(all)
    }
}

impl Meter {
    pub fn start(test: Test, limit: Limit, shows_progress: bool) -> Outcome<Self> {
        let samples = Histogram::new_with_max(LONGEST_SAMPLE_NS, SIGNIFICANT_DIGITS)?;
        let (progress, last_message) =
            (shows_progress.then(|| Progress::new(test, limit)), limit.iters.unwrap_or(u64::MAX));
        let started = Instant::now();
        Ok(Self { started, limit, last_message, next_review: started, samples, progress })
    }

    /// How many more messages may follow `count` of them.
    #[inline]
    pub fn left_after(&self, count: u64) -> u64 {
        self.last_message.saturating_sub(count)
    }

    /// Records the time from `began` until now, which it returns. `done` messages have completed so far.
    #[inline]
    pub fn sample(&mut self, began: Instant, done: u64) -> Instant {
        let now = Instant::now();
        self.samples.saturating_record((now - began).as_nanos() as u64);
        if now >= self.next_review {
            self.review(now, done);
        }
        now
    }

    #[cold]
    fn review(&mut self, now: Instant, done: u64) {
        let elapsed = now - self.started;
        let left = self.limit.duration.map_or(Duration::MAX, |duration| duration.saturating_sub(elapsed));
        if left.is_zero() {
            self.last_message = 0;
        }
        self.next_review = now + left.min(REVIEW_EVERY);
        if let Some(progress) = &mut self.progress {
            progress.show(elapsed, done);
        }
    }

    pub fn finish(self, iters: u64) -> Timing {
        Timing { iters, span: self.started..Instant::now(), samples: self.samples }
    }
}
