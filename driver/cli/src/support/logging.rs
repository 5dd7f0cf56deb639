//! Sends the `tracing` events of the driver and of nicsim to stderr.

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::support::failure::{Failure, Outcome};

pub const VARIABLE: &str = "BAREVERBS_LOG";

/// Warnings, and one level more for each `-v`.
pub fn level(verbosity: u8) -> LevelFilter {
    let levels = [LevelFilter::WARN, LevelFilter::INFO, LevelFilter::DEBUG, LevelFilter::TRACE];
    levels[usize::from(verbosity).min(levels.len() - 1)]
}

/// Starts logging: at the [`level`], or as the environment asks.
///
/// A command that `provokes_errors` keeps the model's explanations of them out of the default.
pub fn start(verbosity: u8, provokes_errors: bool) -> Outcome {
    let filter = match std::env::var(VARIABLE) {
        Ok(text) if verbosity == 0 && !text.is_empty() => text.parse().map_err(|error| {
            Failure::usage(format!("{VARIABLE}={text:?}: {error}; try `debug` or `warn,nicsim=trace`"))
        })?,
        _ if provokes_errors && verbosity == 0 => {
            Targets::new().with_default(LevelFilter::WARN).with_target("nicsim", LevelFilter::ERROR)
        }
        _ => Targets::new().with_default(level(verbosity)),
    };
    let lines = tracing_subscriber::fmt::layer().without_time().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(filter).init();
    Ok(())
}
