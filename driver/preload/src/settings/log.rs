//! Sends the warnings of the driver and the explanations of nicsim to stderr.

use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, io};

use tracing::{Event, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

const VARIABLE: &str = "BAREVERBS_LOG";
/// A program that ignores its errors could otherwise bury its own output.
const MOST_LINES_UNASKED: u32 = 100;

pub(super) fn start() {
    let asked = env::var(VARIABLE).ok().filter(|text| !text.is_empty()).and_then(|text| text.parse().ok());
    let limited = asked.is_none();
    let filter = asked.unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN));
    // This copy of `tracing` is the library's own, so the program cannot have set a subscriber for it.
    let _ = tracing_subscriber::registry().with(Lines { limited }).with(filter).try_init();
}

/// Stands in for the usual layer, whose thread-local buffer is gone by the time that `exit` closes the devices.
struct Lines {
    limited: bool,
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        static WRITTEN: AtomicU32 = AtomicU32::new(0);
        let count = |written| (written <= MOST_LINES_UNASKED).then_some(written + 1);
        let line = match WRITTEN.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count) {
            _ if !self.limited => describe(event),
            Ok(MOST_LINES_UNASKED) => "bareverbs: for further warnings, set BAREVERBS_LOG=warn\n".to_owned(),
            Ok(_) => describe(event),
            Err(_) => return,
        };
        // Past the lock of `std`'s stderr, which a forked child may have inherited from another thread.
        let _ = rustix::io::write(io::stderr(), line.as_bytes());
    }
}

fn describe(event: &Event<'_>) -> String {
    let mut line = format!("{}: ", event.metadata().target());
    let _ = DefaultFields::new().format_fields(Writer::new(&mut line), event);
    line + "\n"
}
