//! Converts the device's timestamps to the host's ticks.

use std::time::Duration;

use crate::error::Result;
use crate::sys::clock::{Paired, pair};
use crate::verbs::Device;

const FIRST_BASELINE: Duration = Duration::from_millis(2);
/// The two clocks are compared again at least this often, since their crystals drift apart.
const LONGEST_UNCOMPARED_MS: u64 = 50;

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
