//! Where a bond's thread sleeps until a rail has input, or another thread wakes it.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::sys::{CloseOnFork, EventFd, Poller};

/// Its sources are edge-triggered, so the sleeper must leave nothing unread.
pub struct Reactor {
    poller: Poller,
    waker: EventFd,
    /// A worker has a result.
    notified: AtomicBool,
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let reactor = Self { poller: Poller::new()?, waker: EventFd::new()?, notified: false.into() };
        reactor.add(&reactor.waker).map(|()| reactor)
    }

    pub fn add(&self, source: &impl AsRawFd) -> io::Result<()> {
        self.poller.watch_input(source, Poller::ANONYMOUS)
    }

    /// Opens a socket, and watches it for input and for room.
    pub fn socket<T: AsRawFd>(&self, open: impl FnOnce() -> io::Result<T>) -> io::Result<CloseOnFork<T>> {
        let socket = CloseOnFork::owning(open)?;
        self.poller.watch_changes(&socket, Poller::ANONYMOUS).map(|()| socket)
    }

    pub fn wake(&self) {
        self.waker.signal();
    }

    /// Says that a worker has a result.
    pub fn notify(&self) {
        if !self.notified.swap(true, SeqCst) {
            self.wake();
        }
    }

    /// Whether it has been [notified](Self::notify) since the last call.
    #[inline(always)]
    pub fn take_notified(&self) -> bool {
        self.notified.load(Relaxed) && self.notified.swap(false, SeqCst)
    }

    pub fn sleep(&self, longest: Duration) {
        // Whatever ends the sleep, the caller polls every rail.
        _ = self.poller.wait(longest);
    }
}
