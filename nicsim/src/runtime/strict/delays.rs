//! How long a strict function waits before each step.
//!
//! A delay gives a program time to touch what it should have left alone. In a long stream, delays would add up to
//! nearly all of its time, so there most of them may end once the program is seen to be only waiting.

use std::time::Duration;

/// Each of the waits that are this many times shorter than the longest is as likely as the next.
const DIVISORS: [u32; 8] = [1, 4, 16, 16, 32, 32, 32, 32];
/// Steps that move no more frames than this make no stream, however many they are.
const SMALL_STEP: usize = 8;
/// A stream begins once its steps have moved this many frames beyond that, and it remembers twice as many.
const STREAM_FRAMES: usize = 128;
/// It ends at a gap of this many of the longest delay. A round trip has three delays.
const STREAM_GAP: u32 = 4;
/// Of the steps of a stream, one in this many is followed by a full delay all the same.
const FULL_EVERY: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delay {
    Full(Duration),
    /// It may end as soon as the program does nothing but poll.
    UntilIdle(Duration),
}

/// A sequence of waits, mostly short, that follows from a seed.
pub(crate) struct Delays {
    random: fastrand::Rng,
    longest: Duration,
    always_full: bool,
    /// The frames that count towards a stream.
    frames: usize,
    steps: u32,
    full_is_due: bool,
}

impl Delays {
    pub(super) fn new(seed: u64, longest: Duration, always_full: bool) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { random, longest, always_full, frames: 0, steps: 0, full_is_due: false }
    }

    pub(crate) fn is_streaming(&self) -> bool {
        self.frames >= STREAM_FRAMES && !self.always_full
    }

    /// Notes a step that moved frames.
    pub(crate) fn count_step(&mut self, frames: usize) {
        self.frames = (self.frames + frames).saturating_sub(SMALL_STEP).min(2 * STREAM_FRAMES);
        self.steps = self.steps.wrapping_add(1);
        self.full_is_due = self.steps.is_multiple_of(FULL_EVERY);
    }

    /// The next wait, when the last frame moved a `gap` ago.
    pub(crate) fn draw(&mut self, gap: Duration) -> Delay {
        if gap > STREAM_GAP * self.longest {
            self.frames = 0;
        }
        let bound = self.longest / DIVISORS[self.random.usize(..DIVISORS.len())];
        let length = bound.mul_f64(0.5 + self.random.f64() / 2.0);
        let is_full = std::mem::take(&mut self.full_is_due) || !self.is_streaming();
        if is_full { Delay::Full(length) } else { Delay::UntilIdle(length) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    /// How many of the delays after the last half of 320 steps run in full.
    fn full_delays(options: &str, frames: usize, gap: Duration) -> usize {
        let mut delays = options.parse::<Config>().unwrap().strict.unwrap().delays();
        let step = |_| {
            delays.count_step(frames);
            delays.draw(gap)
        };
        Vec::from_iter((0..320).map(step))[160..]
            .iter()
            .filter(|delay| matches!(delay, Delay::Full(_)))
            .count()
    }

    #[test]
    fn only_an_unbroken_stream_under_the_default_delay_is_hurried() {
        assert_eq!(full_delays("strict", 32, Duration::ZERO), 10);
        assert_eq!(full_delays("strict", SMALL_STEP, Duration::ZERO), 160);
        assert_eq!(full_delays("strict", 1000, Duration::from_millis(3)), 160);
        assert_eq!(full_delays("delay=500us", 32, Duration::ZERO), 160);
    }
}
