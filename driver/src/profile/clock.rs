//! The host's cheapest clock, and the device's timestamps in its terms.

use std::time::{Duration, Instant};

use crate::{Device, Result};

const FIRST_BASELINE: Duration = Duration::from_millis(2);
/// The two clocks are compared again at least this often, since their crystals drift apart.
const LONGEST_UNCOMPARED_MS: u64 = 50;

/// The time, in ticks that all CPUs share.
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "reads the time-stamp counter")]
#[inline(always)]
pub(super) fn now() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// The time, in ticks that all CPUs share.
#[cfg(not(target_arch = "x86_64"))]
#[inline]
pub(super) fn now() -> u64 {
    static EPOCH: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    EPOCH.elapsed().as_nanos() as u64 + 1
}

/// A reading of another clock, and when it was made.
#[derive(Clone, Copy)]
struct Paired<T> {
    ticks: u64,
    /// The reading was made at most this far from `ticks`.
    error: u64,
    other: T,
}

/// The quickest of a few readings, since an interrupt spoils any one.
fn pair<T>(read: impl Fn() -> T) -> Paired<T> {
    let once = || {
        let (before, other, after) = (now(), read(), now());
        Paired { ticks: before.midpoint(after), error: after.abs_diff(before) / 2, other }
    };
    (0..3).map(|_| once()).fold(once(), |best, next| if next.error < best.error { next } else { best })
}

pub(super) struct HostClock {
    origin: Paired<Instant>,
    /// The ticks that reading the clock adds to an interval.
    pub(super) read_cost: u64,
}

impl HostClock {
    pub(super) fn start() -> Self {
        const READS: u64 = 64;
        let burst = |_| {
            let first = now();
            (0..READS).fold(first, |_, _| std::hint::black_box(now())).saturating_sub(first) / READS
        };
        Self { read_cost: (0..16).map(burst).min().unwrap_or(0), origin: pair(Instant::now) }
    }

    pub(super) fn ns_per_tick(&self) -> f64 {
        let latest = pair(Instant::now);
        (latest.other - self.origin.other).as_nanos() as f64
            / latest.ticks.abs_diff(self.origin.ticks).max(1) as f64
    }
}

#[derive(Clone)]
pub(super) struct DeviceClock {
    device: Device,
    origin: Paired<u64>,
    anchor: Paired<u64>,
    /// Host ticks in one of the device's.
    rate: f64,
    /// When the anchor is too old to trust.
    expiry: u64,
}

impl DeviceClock {
    /// `None` if the device has no clock that runs.
    pub(super) fn start(device: &Device) -> Result<Option<Self>> {
        let origin = read(device)?;
        std::thread::sleep(FIRST_BASELINE);
        let mut clock = Self { device: device.clone(), origin, anchor: origin, rate: 0.0, expiry: 0 };
        clock.compare()?;
        Ok((clock.anchor.other > origin.other && device.info().clock_khz > 0).then_some(clock))
    }

    /// An anchor serves no longer than the baseline that gave the rate, so the rate's error stays that of a reading.
    #[cold]
    fn compare(&mut self) -> Result<()> {
        self.anchor = read(&self.device)?;
        let baseline = self.anchor.ticks.saturating_sub(self.origin.ticks);
        self.rate = baseline as f64 / self.anchor.other.wrapping_sub(self.origin.other).max(1) as f64;
        let longest = (u64::from(self.device.info().clock_khz) * LONGEST_UNCOMPARED_MS) as f64 * self.rate;
        self.expiry = self.anchor.ticks + baseline.min(longest as u64);
        Ok(())
    }

    /// The host's time at the device's `stamp`, unless that is in the future and so by some other clock.
    pub(super) fn host_time(&mut self, stamp: u64, now: u64) -> Option<u64> {
        if now > self.expiry {
            self.compare().ok()?;
        }
        let ahead = stamp.wrapping_sub(self.anchor.other).cast_signed() as f64 * self.rate;
        self.anchor.ticks.checked_add_signed(ahead as i64).filter(|&time| time <= now + self.slack())
    }

    /// Far more ticks than [`host_time`](Self::host_time) is ever out by: a millisecond.
    pub(super) fn slack(&self) -> u64 {
        (f64::from(self.device.info().clock_khz) * self.rate) as u64
    }

    /// How far one comparison of the clocks may be out, in ticks.
    pub(super) fn error(&self) -> u64 {
        self.anchor.error
    }
}

fn read(device: &Device) -> Result<Paired<u64>> {
    let Paired { ticks, error, other } = pair(|| device.clock());
    Ok(Paired { ticks, error, other: other? })
}
