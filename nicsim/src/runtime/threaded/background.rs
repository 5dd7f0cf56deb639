//! The thread that steps the model when the application does not, and otherwise keeps out of its way.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Shared;
use crate::sys::parker::SleepState;

/// The application counts as stepping the model if it has rung a doorbell, polled or moved frames this often since the last look.
const ACTIVE: u32 = 8;
/// Naps grow from the first length to the second, which bounds how long an abandoned timer or doorbell waits.
const SHORTEST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// After a kick the thread lets frames wake it some more times, even if the application polls now and then. Their number
/// doubles up to this while kicks keep coming, as they do when the application waits on memory.
const MAX_WAKES_AFTER_KICK: u32 = 64;
/// How long after its last work the thread waits for a frame, before it parks.
const ON_CALL: Duration = Duration::from_millis(1);
/// How long the thread spins for more work, which saves a wake if the core has nothing else to do.
const LINGER: Duration = Duration::from_micros(30);
/// The most times in a row that lingering is skipped because it has not paid.
const MAX_LINGER_PAUSE: u32 = 128;
/// How soon a full link is tried again. The wait doubles up to [`LONGEST_NAP`] while nothing moves.
const BACKLOG_RETRY: Duration = Duration::from_micros(50);

/// The wait before a full link is tried again.
pub(super) struct Retry(Duration);

impl Retry {
    pub(super) fn new() -> Self {
        Self(BACKLOG_RETRY)
    }

    pub(super) fn next(&mut self) -> Duration {
        let wait = self.0;
        self.0 = (wait * 2).min(LONGEST_NAP);
        wait
    }
}

pub(super) struct Background<'a> {
    shared: &'a Shared,
    activity: u32,
    nap: Duration,
    retry: Retry,
    wakes_on_call: u32,
    wakes_after_kick: u32,
    /// Lingering is skipped this many more times, and twice `linger_pause` times if it then fails again.
    linger_skips: u32,
    linger_pause: u32,
}

impl<'a> Background<'a> {
    pub(super) fn run(shared: &'a Shared) {
        let mut thread = Self {
            shared,
            activity: 0,
            nap: SHORTEST_NAP,
            retry: Retry::new(),
            wakes_on_call: 0,
            wakes_after_kick: 1,
            linger_skips: 0,
            linger_pause: 0,
        };
        while !shared.handoff.is_stopped() {
            let kicked = if thread.application_is_active() && thread.wakes_on_call == 0 {
                thread.stand_by()
            } else {
                thread.serve().unwrap_or_else(|| thread.stand_by())
            };
            if kicked {
                thread.wakes_on_call = thread.wakes_after_kick;
                thread.wakes_after_kick = (thread.wakes_after_kick * 2).min(MAX_WAKES_AFTER_KICK);
            } else {
                thread.wakes_on_call = thread.wakes_on_call.saturating_sub(1);
            }
        }
    }

    fn application_is_active(&mut self) -> bool {
        let activity = self.shared.activity.load(Ordering::Relaxed);
        activity.wrapping_sub(std::mem::replace(&mut self.activity, activity)) >= ACTIVE
    }

    fn stand_by(&mut self) -> bool {
        let length = self.nap;
        self.nap = (length * 2).min(LONGEST_NAP);
        let kicked = self.shared.handoff.nap(self.shared.parker(), length);
        if !kicked {
            self.wakes_after_kick = 1;
        }
        kicked
    }

    /// Steps the model until it runs out of work, and then sleeps. `None` if a caller turns out to have it.
    fn serve(&mut self) -> Option<bool> {
        let Shared { handoff, activity, .. } = self.shared;
        self.nap = SHORTEST_NAP;
        let mut worked = false;
        loop {
            let moved = handoff.try_with(|stepper| {
                stepper.tick();
                stepper.exchange()
            })?;
            worked |= moved > 0;
            if handoff.is_stopped()
                || activity.load(Ordering::Relaxed).wrapping_sub(self.activity) >= ACTIVE * 8
            {
                // The application is back, and the two should not fight over the model.
                self.wakes_on_call = 0;
                return Some(false);
            }
            if moved == 0 && !(worked && self.linger()) {
                break;
            }
        }
        if worked {
            self.retry = Retry::new();
        }
        handoff.park(self.shared.parker(), |stepper| {
            let deadline = stepper.time_to_deadline();
            let soon = |limit: Duration| Some(deadline.map_or(limit, |wait| wait.min(limit)));
            match () {
                () if stepper.node.function.has_output() => (SleepState::OnCall, soon(self.retry.next())),
                () if worked || self.activity != activity.load(Ordering::Relaxed) => {
                    (SleepState::OnCall, soon(ON_CALL))
                }
                () => (SleepState::Parked, deadline),
            }
        })
    }

    /// Spins for a moment, unless that has not paid lately, and says whether more work came.
    fn linger(&mut self) -> bool {
        if let Some(skips) = self.linger_skips.checked_sub(1) {
            self.linger_skips = skips;
            return false;
        }
        let start = Instant::now();
        while start.elapsed() < LINGER {
            if self.shared.handoff.try_with(|stepper| stepper.exchange()) != Some(0) {
                self.linger_pause = 0;
                return true;
            }
            std::hint::spin_loop();
        }
        self.linger_pause = (self.linger_pause * 2 + 1).min(MAX_LINGER_PAUSE);
        self.linger_skips = self.linger_pause;
        false
    }
}
