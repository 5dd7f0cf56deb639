//! Runs this program under callgrind, and reads the profiles.

use std::error::Error;
use std::path::Path;
use std::process::Command;

/// The two calls that lend the caller's thread to the model.
pub const MODEL_CALLS: [&str; 2] =
    ["nicsim::runtime::threaded::Embedded::doorbell", "nicsim::runtime::threaded::Embedded::progress"];

/// A failure carries what the program printed.
pub fn run(
    options: impl IntoIterator<Item = String>,
    file: &Path,
    arguments: &[&str],
) -> Result<(), Box<dyn Error>> {
    let run = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            "--quiet",
            "--compress-strings=no",
            "--compress-pos=no",
            "--fair-sched=yes",
        ])
        .args(options)
        .arg(format!("--callgrind-out-file={}", file.display()))
        .arg(std::env::current_exe()?)
        .args(arguments)
        .output()
        .map_err(|error| format!("cannot run valgrind, which this benchmark needs: {error}"))?;
    let complaint = String::from_utf8_lossy(&run.stderr);
    if run.status.success() {
        Ok(())
    } else {
        Err(format!("the workload failed ({}):\n{complaint}", run.status).into())
    }
}

/// The instructions of all threads.
pub fn total(profile: &str) -> Option<u64> {
    profile.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok())
}

/// The instructions in `function` and in all that it calls.
pub fn inclusive(profile: &str, function: &str) -> Option<u64> {
    let body = profile.split("\nfn=").filter_map(|block| block.strip_prefix(function)?.strip_prefix('\n'));
    // A cost line is a line number and a count, whether of the function's own instructions or of a call.
    let cost = |line: &str| {
        let (position, count) = line.split_once(' ')?;
        position.parse::<u64>().and(count.parse::<u64>()).ok()
    };
    body.flat_map(str::lines).filter_map(cost).reduce(|total, count| total + count)
}
