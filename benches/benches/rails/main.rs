//! Measures a multi-rail bond between two processes, and holds each figure against its target.
//!
//!     cargo bench -p bareverbs-benches --bench rails [-- [SECONDS] [latency|bandwidth|pause]...]
//!
//! Each part takes about SECONDS, in short runs of its cases by turns. It fails if a target is missed.

mod bandwidth;
mod latency;
mod pause;

use std::env;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bareverbs_benches::command::{Bareverbs, Result, main_of};
use bareverbs_benches::statistics::quantile;

/// Prints its table, and says whether its targets were met.
type Part = fn(&Rig) -> Result<bool>;

const PARTS: [(&str, Part); 3] =
    [("latency", latency::measure), ("bandwidth", bandwidth::measure), ("pause", pause::measure)];
const DEFAULT_SECONDS: u64 = 40;

struct Rig {
    bareverbs: Bareverbs,
    time: Duration,
}

impl Rig {
    /// Runs the cases by turns until the time is up, and gives each one's results. No case always runs first.
    fn alternate<C, R>(&self, cases: &[C], mut run: impl FnMut(&C) -> Result<R>) -> Result<Vec<Vec<R>>> {
        let (started, mut results) = (Instant::now(), Vec::from_iter(cases.iter().map(|_| Vec::new())));
        for round in 0.. {
            for index in (0..cases.len()).map(|step| (round + step) % cases.len()) {
                results[index].push(run(&cases[index])?);
            }
            if started.elapsed() >= self.time {
                break;
            }
        }
        Ok(results)
    }
}

fn median(values: &[f64]) -> f64 {
    quantile(values.iter().copied(), 0.5)
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

/// A rule that limits one function's rate, or with `None` every function's.
fn rate_limit(function: Option<&str>, megabytes_per_s: u32) -> String {
    let function = function.map(|name| format!("function = '{name}'")).unwrap_or_default();
    format!("[[rule]]\naction = 'rate-limit'\nrate = '{megabytes_per_s}MB/s'\n{function}\n")
}

fn main() -> ExitCode {
    main_of(|| {
        let (mut seconds, mut parts) = (DEFAULT_SECONDS, Vec::new());
        for argument in env::args().skip(1).filter(|argument| argument != "--bench") {
            match PARTS.iter().find(|(name, _)| *name == argument) {
                Some(part) => parts.push(part),
                None => {
                    seconds = argument.parse().map_err(|_| "expected seconds, latency, bandwidth or pause")?
                }
            }
        }
        if parts.is_empty() {
            parts.extend(&PARTS);
        }
        let (rig, mut missed) =
            (Rig { bareverbs: Bareverbs::build()?, time: Duration::from_secs(seconds) }, Vec::new());
        for (name, measure) in parts {
            if !measure(&rig)? {
                missed.push(*name);
            }
            println!();
        }
        if missed.is_empty() {
            Ok(())
        } else {
            Err(format!("a target was missed in: {}", missed.join(", ")).into())
        }
    })
}
