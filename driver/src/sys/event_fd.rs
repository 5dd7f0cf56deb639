//! A descriptor that one thread, or a device's interrupt, makes readable to wake another.

#![expect(unsafe_code, reason = "system calls")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use vmm_sys_util::eventfd::{self, EFD_CLOEXEC, EFD_NONBLOCK};

use super::{CloseOnFork, milliseconds};

/// An eventfd: readable from a [`signal`](Self::signal) until the next [`clear`](Self::clear). A forked child
/// closes it, and must not use it.
pub struct EventFd(CloseOnFork<eventfd::EventFd>);

impl EventFd {
    /// One that is not readable.
    pub fn new() -> io::Result<Self> {
        CloseOnFork::owning(|| eventfd::EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)).map(Self)
    }

    /// Makes it readable.
    pub fn signal(&self) {
        // It fails only when the count is full, and then it is readable already.
        _ = self.0.write(1);
    }

    /// Makes it unreadable.
    pub fn clear(&self) {
        // It fails only when there was nothing to clear.
        _ = self.0.read();
    }

    /// Sleeps until it is readable, a signal handler runs or `timeout` passes, and clears it.
    pub(crate) fn wait(&self, timeout: Duration) {
        let mut descriptor = libc::pollfd { fd: self.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one pollfd, which outlives the call.
        unsafe { libc::poll(&mut descriptor, 1, milliseconds(timeout)) };
        self.clear();
    }

    /// As vfio-ioctls takes it.
    pub(crate) fn inner(&self) -> &eventfd::EventFd {
        &self.0
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.borrow_fd()
    }
}

impl AsRawFd for EventFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
