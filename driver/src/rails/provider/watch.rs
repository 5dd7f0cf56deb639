//! One place to sleep until any rail has news, or another thread rings.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::sys::CloseOnFork;

/// A socket that wakes the [`Watch`], and that a forked child does not keep open.
pub type Watched<T> = CloseOnFork<T>;

pub struct Watch {
    epoll: CloseOnFork<Epoll>,
    bell: CloseOnFork<EventFd>,
    /// A worker has something to show.
    news: AtomicBool,
}

fn withhold<T: AsRawFd>(open: impl FnOnce() -> io::Result<T>) -> io::Result<CloseOnFork<T>> {
    CloseOnFork::open(open, |value| vec![value.as_raw_fd()])
}

impl Watch {
    pub fn new() -> io::Result<Self> {
        let (epoll, bell) = (withhold(Epoll::new)?, withhold(|| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC))?);
        let watch = Self { epoll, bell, news: false.into() };
        watch.add_for(&*watch.bell, EventSet::IN).map(|()| watch)
    }

    /// Only changes wake the sleeper, so it must leave nothing unread.
    fn add_for(&self, source: &impl AsRawFd, events: EventSet) -> io::Result<()> {
        let event = EpollEvent::new(events | EventSet::EDGE_TRIGGERED, 0);
        self.epoll.ctl(ControlOperation::Add, source.as_raw_fd(), event)
    }

    pub fn add(&self, source: &impl AsRawFd) -> io::Result<()> {
        self.add_for(source, EventSet::IN)
    }

    /// Opens a socket, and watches it for input and for room.
    pub fn socket<T: AsRawFd>(&self, open: impl FnOnce() -> io::Result<T>) -> io::Result<Watched<T>> {
        let socket = withhold(open)?;
        self.add_for(&*socket, EventSet::IN | EventSet::OUT).map(|()| socket)
    }

    pub fn ring(&self) {
        // It fails only after 2^64 rings.
        _ = self.bell.write(1);
    }

    pub fn tell(&self) {
        if !self.news.swap(true, SeqCst) {
            self.ring();
        }
    }

    /// Whether it has been [told](Self::tell) anything since the last call.
    #[inline(always)]
    pub fn take_news(&self) -> bool {
        self.news.load(Relaxed) && self.news.swap(false, SeqCst)
    }

    pub fn sleep(&self, longest: Duration) {
        let milliseconds = longest.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX);
        // After a signal, as after anything else, the caller looks at everything.
        _ = self.epoll.wait(milliseconds, &mut [EpollEvent::default(); 64]);
    }
}
