//! One comparison that tells the fast path both that it may go on and that no fork has come between.
//!
//! A forked child has none of the driver's mappings, so every way to them passes such a comparison first.

use crate::bus::fork_generation;

/// The process in which something was made, counted in forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Generation(pub(super) u32);

impl Generation {
    /// Never current. Stands in a gate that is shut.
    pub(super) const NEVER: Self = Self(u32::MAX);

    #[inline(always)]
    pub(super) fn current() -> Self {
        Self(fork_generation())
    }

    #[inline(always)]
    pub(super) fn is_current(self) -> bool {
        self == Self::current()
    }

    /// A gate that lets this generation through, if `open`.
    pub(super) fn gate(self, open: bool) -> Self {
        if open { self } else { Self::NEVER }
    }

    /// For calls that have no way to return an error.
    #[inline(always)]
    #[track_caller]
    pub(super) fn assert_here(self, what: &'static str) {
        if !self.is_current() {
            inherited(what);
        }
    }
}

#[cold]
#[track_caller]
fn inherited(what: &'static str) -> ! {
    panic!("this {what} belongs to the parent process; a forked child must open a device of its own")
}
