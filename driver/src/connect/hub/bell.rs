//! One descriptor that stands for all that a hub waits on: its sockets, its completion channel and its next deadline.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::timerfd::TimerFd;

use crate::sys::CloseOnFork;

/// The token of descriptors that are looked at whether or not they are ready.
pub const ANONYMOUS: u64 = 0;

const EVENTS_AT_ONCE: usize = 64;

/// Readable when one of its sources is ready, or its alarm has rung. A forked child has no part in it.
pub struct Bell {
    epoll: CloseOnFork<Epoll>,
    timer: CloseOnFork<TimerFd>,
    /// When the timer rings, or rang.
    alarm: Option<Instant>,
}

impl Bell {
    /// With no sources and no alarm.
    pub fn new() -> io::Result<Self> {
        let epoll = CloseOnFork::open(Epoll::new, |epoll| vec![epoll.as_raw_fd()])?;
        let timer = CloseOnFork::open(TimerFd::new, |timer| vec![timer.as_raw_fd()])?;
        let bell = Self { epoll, timer, alarm: None };
        bell.watch(&bell.timer, ANONYMOUS).map(|()| bell)
    }

    fn epoll(&self) -> io::Result<&Epoll> {
        if self.epoll.is_local() { Ok(&self.epoll) } else { Err(io::Error::other(crate::Error::Inherited)) }
    }

    /// Gives `token` for as long as `source` is readable.
    pub fn watch(&self, source: &impl AsRawFd, token: u64) -> io::Result<()> {
        self.add(source, EventSet::IN, token)
    }

    /// Gives `token` once each time that `source` becomes readable or writable.
    pub fn watch_changes(&self, source: &impl AsRawFd, token: u64) -> io::Result<()> {
        self.add(source, EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED, token)
    }

    fn add(&self, source: &impl AsRawFd, events: EventSet, token: u64) -> io::Result<()> {
        self.epoll()?.ctl(ControlOperation::Add, source.as_raw_fd(), EpollEvent::new(events, token))
    }

    /// Closing would not be enough: a child process that is being started holds a copy of every descriptor.
    pub fn forget(&self, source: &impl AsRawFd) {
        // It fails only if the source was not watched.
        _ = self
            .epoll()
            .map(|it| it.ctl(ControlOperation::Delete, source.as_raw_fd(), EpollEvent::default()));
    }

    /// Sleeps up to `timeout`, and gives the tokens of some sources that are readable.
    pub fn wait(&self, timeout: Duration) -> io::Result<impl Iterator<Item = u64> + use<>> {
        let mut events = [EpollEvent::default(); EVENTS_AT_ONCE];
        let milliseconds = timeout.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX);
        let count = match self.epoll()?.wait(milliseconds, &mut events) {
            Err(error) if error.kind() == ErrorKind::Interrupted => 0,
            result => result?,
        };
        Ok(events.into_iter().take(count).map(|event| event.data()))
    }

    /// Makes sure that the descriptor is readable by `deadline`. It may be readable sooner, once.
    pub fn ring_by(&mut self, deadline: Instant) {
        if self.alarm.is_none_or(|alarm| deadline < alarm) {
            // A time of zero would stop the timer.
            self.set(deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1)));
            self.alarm = Some(deadline);
        }
    }

    /// Silences a timer whose time has come.
    pub fn hush(&mut self, now: Instant) {
        if self.alarm.take_if(|alarm| *alarm <= now).is_some() {
            self.set(Duration::ZERO);
        }
    }

    fn set(&mut self, time: Duration) {
        if let Some(timer) = self.timer.get_mut() {
            timer.reset(time, None).expect("a timer takes any time that an Instant can hold");
        }
    }
}

impl AsFd for Bell {
    #[expect(unsafe_code, reason = "the epoll wrapper lends only a raw descriptor")]
    fn as_fd(&self) -> BorrowedFd<'_> {
        let epoll = self.epoll().expect("a forked child has closed a listener's descriptor");
        // SAFETY: `self` keeps the descriptor open for the length of the borrow.
        unsafe { BorrowedFd::borrow_raw(epoll.as_raw_fd()) }
    }
}

impl AsRawFd for Bell {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}
