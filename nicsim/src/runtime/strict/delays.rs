//! How long a strict function waits before each step.

use std::time::Duration;

/// Each of the waits that are this many times shorter than the longest is as likely as the next.
const DIVISORS: [u32; 8] = [1, 4, 16, 16, 32, 32, 32, 32];

/// A sequence of waits, mostly short, that follows from a seed.
pub(crate) struct Delays {
    random: fastrand::Rng,
    longest: Duration,
}

impl Delays {
    pub(super) fn new(seed: u64, longest: Duration) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), longest }
    }

    pub(crate) fn draw(&mut self) -> Duration {
        let bound = self.longest / DIVISORS[self.random.usize(..DIVISORS.len())];
        bound.mul_f64(0.5 + self.random.f64() / 2.0)
    }
}
