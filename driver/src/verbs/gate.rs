//! One comparison that tells the fast path both that it may go on and that no fork has come between.
//!
//! A forked child has none of the driver's mappings, so every way to them passes such a comparison first.

use crate::sys::{ForkFlag, RAISED};

/// The process in which something was made.
///
/// It points to its flag. A global that other crates read would cost their loops a register for its address.
#[derive(Clone, Copy)]
pub(super) struct Generation(&'static ForkFlag);

impl Generation {
    /// Never current. Stands in a gate that is shut.
    pub(super) const NEVER: Self = Self(&RAISED);

    pub(super) fn current() -> Self {
        ForkFlag::current().map_or(Self::NEVER, Self)
    }

    pub(super) fn forks(self) -> u32 {
        self.0.generation()
    }

    /// Zero if it is current.
    #[inline(always)]
    pub(super) fn staleness(self) -> u32 {
        self.0.get()
    }

    #[inline(always)]
    pub(super) fn is_current(self) -> bool {
        self.staleness() == 0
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
