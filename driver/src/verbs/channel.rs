//! A queue of notices with a descriptor that `poll`, `epoll` and async runtimes can wait on.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use super::gate::Generation;
use crate::sys::{CloseOnFork, after_locks, lock};
use crate::{Error, Result};

/// Notices that nobody takes must not use up memory. Beyond this many, the oldest is dropped.
const BACKLOG: usize = 1 << 20;

/// Notices from the device: the numbers of completion queues, or [events](super::Event).
///
/// Its descriptor is readable exactly while a notice waits. Take notices with the methods here, never by reading
/// the descriptor. Clones share one queue.
pub struct Channel<T>(Arc<Shared<T>>);

pub(super) struct Shared<T> {
    born: Generation,
    notices: Mutex<VecDeque<T>>,
    arrived: Condvar,
    /// The first holds one byte, written through the second, while `notices` is not empty.
    sockets: CloseOnFork<(UnixDatagram, UnixDatagram)>,
}

impl<T> Channel<T> {
    pub(super) fn new() -> Result<Self> {
        let pair = || UnixDatagram::pair().and_then(|pair| pair.0.set_nonblocking(true).map(|()| pair));
        let sockets = CloseOnFork::open(pair, |pair| vec![pair.0.as_raw_fd(), pair.1.as_raw_fd()])
            .map_err(Error::system("make a channel's descriptor"))?;
        let (notices, arrived) = (Mutex::new(VecDeque::new()), Condvar::new());
        Ok(Self(Arc::new(Shared { born: Generation::current(), notices, arrived, sockets })))
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.0.born.is_current() { Ok(()) } else { Err(Error::Inherited) }
    }

    pub(super) fn downgrade(&self) -> Weak<Shared<T>> {
        Arc::downgrade(&self.0)
    }

    pub(super) fn upgrade(weak: &Weak<Shared<T>>) -> Option<Self> {
        weak.upgrade().map(Self)
    }

    pub(super) fn send(&self, notice: T) {
        let mut notices = lock(&self.0.notices);
        let signalled = if notices.is_empty() { self.0.sockets.1.send(&[0]).map(drop) } else { Ok(()) };
        if notices.len() == BACKLOG {
            notices.pop_front();
        }
        notices.push_back(notice);
        self.0.arrived.notify_one();
        drop(notices);
        if let Err(error) = signalled {
            after_locks(move || tracing::warn!("cannot make a channel's descriptor readable: {error}"));
        }
    }

    /// Takes the oldest notice, if there is one.
    pub fn try_next(&self) -> Option<T> {
        self.wait(Duration::ZERO)
    }

    /// Takes the oldest notice, sleeping up to `timeout` for one.
    ///
    /// # Panics
    ///
    /// In a forked child, if the channel is the parent's.
    pub fn wait(&self, timeout: Duration) -> Option<T> {
        self.0.born.assert_here("channel");
        let waited =
            self.0.arrived.wait_timeout_while(lock(&self.0.notices), timeout, |notices| notices.is_empty());
        let mut notices = waited.unwrap_or_else(std::sync::PoisonError::into_inner).0;
        let notice = notices.pop_front()?;
        if notices.is_empty() {
            // It fails only if the byte is gone already.
            _ = self.0.sockets.0.recv(&mut [0]);
        }
        Some(notice)
    }
}

impl<T> Clone for Channel<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> AsFd for Channel<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.born.assert_here("channel");
        self.0.sockets.0.as_fd()
    }
}

impl<T> AsRawFd for Channel<T> {
    fn as_raw_fd(&self) -> RawFd {
        // A forked child has closed it.
        if self.0.born.is_current() { self.0.sockets.0.as_raw_fd() } else { -1 }
    }
}

impl<T> fmt::Debug for Channel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Channel(fd {})", self.as_raw_fd())
    }
}
