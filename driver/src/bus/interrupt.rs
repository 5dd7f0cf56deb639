//! One interrupt vector, as an eventfd.

#![expect(unsafe_code, reason = "system calls")]

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::sys::CloseOnFork;

/// Where a function's interrupt arrives.
pub(crate) struct Interrupt(pub(super) CloseOnFork<EventFd>);

impl Interrupt {
    pub(crate) fn new() -> io::Result<Self> {
        CloseOnFork::open(|| EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK), |line| vec![line.as_raw_fd()])
            .map(Self)
    }

    /// Wakes the waiter as the function would.
    pub(crate) fn raise(&self) {
        // Fails only when the count is full, and then the waiter wakes anyway.
        let _ = self.0.write(1);
    }

    /// Sleeps until an interrupt, a signal or the timeout, and clears the interrupt.
    pub(crate) fn wait(&self, timeout: Duration) {
        let mut descriptor = libc::pollfd { fd: self.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        let milliseconds = timeout.as_micros().div_ceil(1000).try_into().unwrap_or(libc::c_int::MAX);
        // SAFETY: the pointer is to one pollfd, which outlives the call.
        unsafe { libc::poll(&mut descriptor, 1, milliseconds) };
        // Fails only when there was no interrupt.
        let _ = self.0.read();
    }

    /// A second descriptor, for a function that keeps its own.
    #[cfg(feature = "sim")]
    pub(super) fn duplicate(&self) -> io::Result<std::os::fd::OwnedFd> {
        // SAFETY: `self` keeps the descriptor open for the length of the borrow.
        unsafe { std::os::fd::BorrowedFd::borrow_raw(self.0.as_raw_fd()) }.try_clone_to_owned()
    }
}
