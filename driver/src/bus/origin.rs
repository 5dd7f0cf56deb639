//! Tells the process that made a handle from a child that inherited it through fork.

#![expect(unsafe_code, reason = "system calls")]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// Grows in the child at each fork.
static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// A number that differs between a process and its forked children, once any [`Origin`] has been taken.
#[inline(always)]
pub(crate) fn fork_generation() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    forks: u32,
    pid: u32,
}

impl Origin {
    pub(crate) fn current() -> Self {
        // No `Once`: a child forked in the middle of one would wait for ever. A second handler does no harm.
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler touches only an atomic, so it is safe after fork.
            let status = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            WATCHING.store(status == 0, Ordering::Release);
        }
        Self { forks: fork_generation(), pid: std::process::id() }
    }

    /// Whether this process is a descendant of the origin, made by the C library's `fork`. One load.
    #[inline(always)]
    pub(crate) fn is_inherited(self) -> bool {
        self.forks != fork_generation()
    }

    /// Whether this is the very process. It costs a system call, and also sees through a raw `clone`.
    pub(crate) fn is_this_process(self) -> bool {
        !self.is_inherited() && self.pid == std::process::id()
    }
}

/// A value that is dropped only in the process that made it.
///
/// In a forked child the drop would command the parent's device, take a lock whose holder is gone, or unmap
/// whatever the child has since put where a `MADV_DONTFORK` mapping was.
pub(crate) struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> ProcessLocal<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), origin: Origin::current() }
    }

    /// Whether this is the process that made the value.
    pub(crate) fn is_local(&self) -> bool {
        self.origin.is_this_process()
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.is_local() {
            // SAFETY: this is the value's only drop, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
