//! Shows on stderr how far a long run has come: one changing line on a terminal, a line now and then in a log.

use std::io::{IsTerminal, Write, stderr};
use std::time::Duration;

use super::plan::{Limit, Test};
use super::units;

/// Runs of the default length stay silent.
const QUIET_FOR: Duration = Duration::from_millis(1500);
const LOG_EVERY: Duration = Duration::from_secs(5);
const ERASE_LINE: &str = "\r\x1b[K";

pub struct Progress {
    test: Test,
    limit: Limit,
    due: Duration,
    on_screen: bool,
}

impl Progress {
    pub fn new(test: Test, limit: Limit) -> Self {
        Self { test, limit, due: QUIET_FOR, on_screen: false }
    }

    pub fn show(&mut self, elapsed: Duration, done: u64) {
        if elapsed < self.due {
            return;
        }
        let by_count = self.limit.iters.map_or(0.0, |iters| done as f64 / iters as f64);
        let by_time = self.limit.duration.map_or(0.0, |duration| elapsed.div_duration_f64(duration));
        let line = format!(
            "{}: {:.0}%, {done} messages in {:.0} s, {}",
            self.test,
            100.0 * by_count.max(by_time).min(1.0),
            elapsed.as_secs_f64(),
            units::message_rate(done as f64 / elapsed.as_secs_f64()),
        );
        self.on_screen = stderr().is_terminal();
        if self.on_screen {
            write(&format!("{ERASE_LINE}{line}"));
        } else {
            write(&format!("{line}\n"));
            self.due = elapsed + LOG_EVERY;
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.on_screen {
            write(ERASE_LINE);
        }
    }
}

/// A run is worth finishing even if nobody is watching it.
fn write(text: &str) {
    let _ = stderr().write_all(text.as_bytes());
}
