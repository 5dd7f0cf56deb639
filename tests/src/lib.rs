//! What the suites that cross crates share.

mod peer;

use std::time::{Duration, Instant};

pub use peer::Peer;

/// How long something that must happen may take.
pub const DEADLINE: Duration = Duration::from_secs(30);

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
