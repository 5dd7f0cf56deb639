//! The primitives under the hand-off. The loom test puts its own in their place.

#![allow(unsafe_code, reason = "futex system calls")]

use std::ptr;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
use std::time::Duration;

/// A word that threads of any process can sleep on.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Futex {
    pub(crate) word: AtomicU32,
}

impl Futex {
    /// Sleeps if the word is `expected`. It may return early.
    pub(crate) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        let timeout = timeout
            .map(|wait| libc::timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos().into() });
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: both pointers outlive the call.
        unsafe { libc::syscall(libc::SYS_futex, self.word.as_ptr(), libc::FUTEX_WAIT, expected, timeout) };
    }

    pub(crate) fn wake(&self) {
        // SAFETY: the word outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, self.word.as_ptr(), libc::FUTEX_WAKE, 1) };
    }
}

/// The standard cell, behind loom's interface.
#[derive(Debug)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, use_it: impl FnOnce(*mut T) -> R) -> R {
        use_it(self.0.get())
    }
}

/// Tries that outlast a short step by a thread that is running.
pub(crate) const SPINS: u32 = 200;

/// Waits a little for another thread, more patiently the more often it has been tried.
pub(crate) fn back_off(tries: u32) {
    match tries {
        ..SPINS => std::hint::spin_loop(),
        _ if tries < SPINS + 10 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_micros(50)),
    }
}
