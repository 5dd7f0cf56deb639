//! One descriptor to sleep on for many: an epoll set, and perhaps a timer in it.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::timerfd::TimerFd;

use super::{CloseOnFork, milliseconds};

const EVENTS_AT_ONCE: usize = 64;

/// Readable when one of its sources is ready, or its timer has expired. In a forked child its calls fail.
pub struct Poller {
    epoll: CloseOnFork<Epoll>,
    timer: Option<CloseOnFork<TimerFd>>,
    /// When the timer expires, or expired.
    deadline: Option<Instant>,
}

impl Poller {
    /// The token of the timer, and of any source that the caller need not tell from others.
    pub const ANONYMOUS: u64 = 0;

    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { epoll: CloseOnFork::owning(Epoll::new)?, timer: None, deadline: None })
    }

    /// One that can also [wake at a deadline](Self::wake_by).
    pub fn with_timer() -> io::Result<Self> {
        let (poller, timer) = (Self::new()?, CloseOnFork::owning(TimerFd::new)?);
        poller.watch(&timer, Self::ANONYMOUS)?;
        Ok(Self { timer: Some(timer), ..poller })
    }

    fn epoll(&self) -> io::Result<&Epoll> {
        let inherited = "this handle belongs to the parent process; after fork, open a device of your own";
        if self.epoll.is_local() { Ok(&self.epoll) } else { Err(io::Error::other(inherited)) }
    }

    /// Gives `token` for as long as `source` is readable.
    pub fn watch(&self, source: &impl AsRawFd, token: u64) -> io::Result<()> {
        self.add(source, EventSet::IN, token)
    }

    /// Gives `token` once each time that `source` has new input.
    pub(crate) fn watch_input(&self, source: &impl AsRawFd, token: u64) -> io::Result<()> {
        self.add(source, EventSet::IN | EventSet::EDGE_TRIGGERED, token)
    }

    /// Gives `token` once each time that `source` becomes readable or writable.
    pub fn watch_changes(&self, source: &impl AsRawFd, token: u64) -> io::Result<()> {
        self.add(source, EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED, token)
    }

    fn add(&self, source: &impl AsRawFd, events: EventSet, token: u64) -> io::Result<()> {
        self.epoll()?.ctl(ControlOperation::Add, source.as_raw_fd(), EpollEvent::new(events, token))
    }

    /// Stops watching `source`. Closing it would not be enough while a child that is being started has a copy.
    pub fn forget(&self, source: &impl AsRawFd) {
        // It fails only if the source was not watched.
        _ = self
            .epoll()
            .map(|it| it.ctl(ControlOperation::Delete, source.as_raw_fd(), EpollEvent::default()));
    }

    /// Sleeps up to `timeout`, and gives the tokens of some sources that are ready.
    pub fn wait(&self, timeout: Duration) -> io::Result<impl Iterator<Item = u64> + use<>> {
        let mut events = [EpollEvent::default(); EVENTS_AT_ONCE];
        let count = match self.epoll()?.wait(milliseconds(timeout), &mut events) {
            Err(error) if error.kind() == ErrorKind::Interrupted => 0,
            result => result?,
        };
        Ok(events.into_iter().take(count).map(|event| event.data()))
    }

    /// Has the timer expire by `deadline`. An earlier deadline stays in force.
    pub fn wake_by(&mut self, deadline: Instant) {
        if self.deadline.is_none_or(|earlier| deadline < earlier) {
            // A time of zero would stop the timer.
            self.set_timer(deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1)));
            self.deadline = Some(deadline);
        }
    }

    /// Stops the timer if it has expired by `now`.
    pub fn clear_timer(&mut self, now: Instant) {
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.set_timer(Duration::ZERO);
        }
    }

    fn set_timer(&mut self, time: Duration) {
        if let Some(timer) = self.timer.as_mut().expect("it was made with a timer").get_mut() {
            timer.reset(time, None).expect("a timer takes any time that an Instant can hold");
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.borrow_fd()
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}
