//! Sends the warnings of the driver and the explanations of nicsim to stderr.

use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, io};

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

const VARIABLE: &str = "BAREVERBS_LOG";
/// A program that ignores its errors could otherwise bury its own output.
const MOST_LINES_UNASKED: u32 = 100;

pub(super) fn start() {
    let asked = env::var(VARIABLE).ok().filter(|text| !text.is_empty()).and_then(|text| text.parse().ok());
    let limited = asked.is_none();
    let filter = asked.unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN));
    let lines = tracing_subscriber::fmt::layer().without_time().with_level(false).log_internal_errors(false);
    // This copy of `tracing` is the library's own, so the program cannot have set a subscriber for it.
    let _ = tracing_subscriber::registry()
        .with(lines.with_writer(move || Line { limited }))
        .with(filter)
        .try_init();
}

/// Writes past the lock of `std`'s stderr, which a forked child may have inherited from another thread.
struct Line {
    limited: bool,
}

impl io::Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        static WRITTEN: AtomicU32 = AtomicU32::new(0);
        let count = |written| (written <= MOST_LINES_UNASKED).then_some(written + 1);
        let text = match WRITTEN.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count) {
            _ if !self.limited => line,
            Ok(MOST_LINES_UNASKED) => b"bareverbs: for further warnings, set BAREVERBS_LOG=warn\n",
            Ok(_) => line,
            Err(_) => return Ok(line.len()),
        };
        let _ = rustix::io::write(io::stderr(), text);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
