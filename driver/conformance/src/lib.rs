//! The checks that `bareverbs selftest` and `cargo test` share. They use only the public API, and expect what a
//! ConnectX does, so they run on any device.
//!
//! A [`Rig`] is the pair of ends that a [`Check`] runs between, and [`GROUPS`] holds every check. [`path`] tests
//! the way between two hosts instead.

#[macro_use]
mod verdict;
mod checks;
mod memory;
pub mod path;
mod rig;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use checks::GROUPS;
pub use rig::Rig;
use verdict::Checked;
pub use verdict::Verdict;

/// Checks of one subject.
#[derive(Debug)]
#[non_exhaustive]
pub struct Group {
    /// The name that selects the group.
    pub name: &'static str,
    /// Its checks, which are independent of each other.
    pub checks: &'static [Check],
}

/// One behaviour that a device must have.
#[derive(Debug)]
pub struct Check(&'static str, fn(&Rig) -> Checked);

impl Check {
    /// What is checked.
    pub fn name(&self) -> &'static str {
        self.0
    }

    /// Runs the check on queues and memory of its own. Every wait has a deadline.
    pub fn run(&self, rig: &Rig) -> Verdict {
        match catch_unwind(AssertUnwindSafe(|| self.1(rig))) {
            Ok(checked) => checked.into(),
            Err(_) => Verdict::Failed("panicked; the message is on stderr".into()),
        }
    }
}
