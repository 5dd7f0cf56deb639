//! What a stream does while its polls are empty: it spins, yields now and then, and pings the peer. It never sleeps,
//! since waking would be timed.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use bareverbs::sys::Backoff;

const PING_EVERY: Duration = Duration::from_millis(100);
const POLLS_PER_CLOCK_READ: u32 = 128;

/// Settled before any thread is pinned, since pinning changes the answer.
static HAS_ONE_CORE: LazyLock<bool> =
    LazyLock::new(|| thread::available_parallelism().is_ok_and(|n| n.get() == 1));

pub struct Idle {
    one_core: bool,
    polls_per_pause: u32,
    polls_left: u32,
    /// When this wait last yielded and last pinged, or else began.
    since: Option<(Instant, Instant)>,
}

impl Idle {
    pub fn new(one_core: bool) -> Self {
        let one_core = *HAS_ONE_CORE || one_core;
        let polls_per_pause = if one_core { 2 } else { POLLS_PER_CLOCK_READ };
        Self { one_core, polls_per_pause, polls_left: polls_per_pause, since: None }
    }

    /// Something has happened.
    #[inline]
    pub fn reset(&mut self) {
        self.polls_left = self.polls_per_pause;
        self.since = None;
    }

    /// Counts an empty poll, and tells whether it is time for a ping.
    #[inline]
    pub fn tick(&mut self) -> bool {
        self.polls_left -= 1;
        self.polls_left == 0 && self.pause()
    }

    #[cold]
    fn pause(&mut self) -> bool {
        self.polls_left = self.polls_per_pause;
        let now = Instant::now();
        let (yielded, pinged) = self.since.get_or_insert((now, now));
        if self.one_core || !Backoff::PEER.spins(now - *yielded) {
            *yielded = now;
            thread::yield_now();
        }
        let ping = now - *pinged >= PING_EVERY;
        if ping {
            *pinged = now;
        }
        ping
    }
}
