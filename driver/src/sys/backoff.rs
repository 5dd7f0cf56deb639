//! How a thread waits for something that it must poll: it spins, then yields, then sleeps.

use std::time::Duration;

/// The times at which a wait goes from one phase to the next.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    yield_after: Duration,
    sleep_after: Duration,
}

impl Backoff {
    /// For a peer or another thread. The spin covers a round trip to one that is running. Yielding lets one that
    /// shares this core run, and costs less than an interrupt while it keeps up.
    pub const PEER: Self = Self::after_micros(20, 500);
    /// For firmware, which finishes most commands within the spin.
    pub(crate) const FIRMWARE: Self = Self::after_micros(200, 200);
    /// The longest that [`pause`](Self::pause) sleeps.
    pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(5);

    const fn after_micros(yield_after: u64, sleep_after: u64) -> Self {
        Self {
            yield_after: Duration::from_micros(yield_after),
            sleep_after: Duration::from_micros(sleep_after),
        }
    }

    /// Whether a wait that has lasted so long is still spinning.
    #[inline(always)]
    pub fn spins(self, waited: Duration) -> bool {
        waited < self.yield_after
    }

    /// Whether a wait that has lasted so long should sleep.
    #[inline(always)]
    pub fn sleeps(self, waited: Duration) -> bool {
        waited >= self.sleep_after
    }

    /// Pauses between two polls, in a wait that nothing will wake. Sleeps grow with the time already waited.
    pub fn pause(self, waited: Duration) {
        if self.spins(waited) {
            std::hint::spin_loop();
        } else if self.sleeps(waited) {
            std::thread::sleep((waited / 8).min(Self::LONGEST_SLEEP));
        } else {
            std::thread::yield_now();
        }
    }
}
