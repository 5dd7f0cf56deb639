//! The host's time, exactly, or cheaply from the processor's counter between exact readings.

use std::time::{Duration, Instant};

/// An estimate reaches this many counts past the last exact reading: about a third of a millisecond.
const REACH: u64 = 1 << 20;
/// The counter's rate is known well enough after this many counts.
const CALIBRATION: u64 = 16 * REACH;
const FRACTION_BITS: u32 = 32;

pub(crate) struct Clock {
    epoch: Instant,
    first_count: u64,
    /// The counter and the nanoseconds at the last exact reading.
    anchor: (u64, u64),
    /// In fixed point. Zero until it is known, and for ever where there is no counter.
    nanos_per_count: u64,
}

#[inline(always)]
#[allow(unsafe_code, reason = "reads the time-stamp counter")]
fn count() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { epoch: Instant::now(), first_count: count(), anchor: (0, 0), nanos_per_count: 0 }
    }

    pub(crate) fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// The time, for less than half the cost of [`now`](Self::now) when it is asked often.
    #[inline(always)]
    pub(crate) fn estimate(&mut self) -> Duration {
        let counted = count().wrapping_sub(self.anchor.0);
        if counted >= REACH || self.nanos_per_count == 0 {
            return self.calibrate();
        }
        Duration::from_nanos(self.anchor.1 + (counted.wrapping_mul(self.nanos_per_count) >> FRACTION_BITS))
    }

    /// The time is read first, so that a pause between the two readings makes estimates early and never late.
    #[cold]
    fn calibrate(&mut self) -> Duration {
        let (now, counter) = (self.now(), count());
        self.anchor = (counter, now.as_nanos() as u64);
        let counted = counter.wrapping_sub(self.first_count);
        if counted >= CALIBRATION {
            self.nanos_per_count = ((now.as_nanos() << FRACTION_BITS) / u128::from(counted)) as u64;
        }
        now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_keep_to_the_real_clock() {
        let mut clock = Clock::start();
        let slack = Duration::from_millis(1);
        while clock.now() < Duration::from_millis(30) {
            let (before, estimate, after) = (clock.now(), clock.estimate(), clock.now());
            assert!(
                before <= estimate + slack && estimate <= after + slack,
                "{before:?} {estimate:?} {after:?}"
            );
        }
    }
}
