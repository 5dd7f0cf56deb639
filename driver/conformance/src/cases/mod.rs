//! Cases from the field: what went wrong in other stacks with fork, pinning and registration caches.
//!
//! Each forks or changes something that is process-wide, so each runs in a process of its own.

mod cache;
mod fork;
mod kit;
mod launch;

use bareverbs::DeviceSpec;

pub use self::kit::allocator::WatchedAllocator;
use self::kit::scene::Scene;
pub use self::launch::run_case_if_asked;
use crate::verdict::Checked;
use crate::{Group, Verdict};

/// The groups of cases. A case opens the device itself, so the caller must not have it open.
pub const CASE_GROUPS: &[Group<Case>] =
    &[Group { name: "fork", checks: fork::CASES }, Group { name: "cache", checks: cache::CASES }];

/// One case, a variant of it, or a control that switches a protection off and must see the damage.
#[derive(Debug)]
pub struct Case(u8, &'static str, fn(&Scene) -> Checked);

impl Case {
    /// The number that it shares with its variants and controls.
    pub fn number(&self) -> u8 {
        self.0
    }

    /// Its number, and what is checked.
    pub fn name(&self) -> String {
        format!("{}. {}", self.0, self.1)
    }

    /// Runs the case in a new process of this program, which must begin with [`run_case_if_asked`]. Repeat counts
    /// are divided by `divisor`. A simulated device is made strict, since only that holds on to pages.
    pub fn run(&self, device: &DeviceSpec, divisor: u32) -> Verdict {
        launch::launch(self, device, divisor).unwrap_or_else(|stop| Err(stop).into())
    }
}
