//! The checks that `bareverbs selftest` and `cargo test` share. They use only the public API, and expect what a
//! ConnectX does, so they run on any device.
//!
//! A [`Rig`] is the pair of ends that a [`Check`] runs between, and [`GROUPS`] holds every check. [`path`] tests
//! the way between two hosts instead. The cases of [`CASE_GROUPS`] test fork and the registration cache, each in a
//! process of its own.

#[macro_use]
mod verdict;
mod cases;
mod checks;
mod memory;
pub mod path;
mod rig;

pub use cases::{CASE_GROUPS, Case, WatchedAllocator, run_case_if_asked};
pub use checks::GROUPS;
pub use rig::{Rig, await_link};
use verdict::Checked;
pub use verdict::Verdict;

/// Checks of one subject.
#[derive(Debug)]
#[non_exhaustive]
pub struct Group<C: 'static = Check> {
    /// The name that selects the group.
    pub name: &'static str,
    /// Its checks, which are independent of each other.
    pub checks: &'static [C],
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
        verdict::guarded(|| self.1(rig))
    }
}
