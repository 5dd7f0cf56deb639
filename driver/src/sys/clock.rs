//! The host's cheapest clock, which on x86-64 is the time-stamp counter.

use std::time::Instant;

/// The time, in ticks that all CPUs share.
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "reads the time-stamp counter")]
#[inline(always)]
pub(crate) fn now() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// The time, in ticks that all CPUs share.
#[cfg(not(target_arch = "x86_64"))]
#[inline]
pub(crate) fn now() -> u64 {
    static EPOCH: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    EPOCH.elapsed().as_nanos() as u64 + 1
}

/// A reading of another clock, and when it was made.
#[derive(Clone, Copy)]
pub(crate) struct Paired<T> {
    pub(crate) ticks: u64,
    /// The reading was made at most this far from `ticks`.
    pub(crate) error: u64,
    pub(crate) other: T,
}

/// The quickest of a few readings, since an interrupt spoils any one.
pub(crate) fn pair<T>(read: impl Fn() -> T) -> Paired<T> {
    let once = || {
        let (before, other, after) = (now(), read(), now());
        Paired { ticks: before.midpoint(after), error: after.abs_diff(before) / 2, other }
    };
    (0..3).map(|_| once()).fold(once(), |best, next| if next.error < best.error { next } else { best })
}

pub(crate) struct HostClock {
    origin: Paired<Instant>,
    /// The ticks that reading the clock adds to an interval.
    pub(crate) read_cost: u64,
}

impl HostClock {
    pub(crate) fn start() -> Self {
        const READS: u64 = 64;
        let burst = |_| {
            let first = now();
            (0..READS).fold(first, |_, _| std::hint::black_box(now())).saturating_sub(first) / READS
        };
        Self { read_cost: (0..16).map(burst).min().unwrap_or(0), origin: pair(Instant::now) }
    }

    pub(crate) fn ns_per_tick(&self) -> f64 {
        let latest = pair(Instant::now);
        (latest.other - self.origin.other).as_nanos() as f64
            / latest.ticks.abs_diff(self.origin.ticks).max(1) as f64
    }
}
