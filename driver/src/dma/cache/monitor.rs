//! The thread that hears when cached memory is unmapped, moved or discarded.
//!
//! The unmapping thread waits for it, perhaps inside the allocator. So it never allocates, frees or locks: it only
//! queues the range, and the next user of the cache does the rest.

#![expect(unsafe_code, reason = "system calls")]

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::thread;

use crossbeam_queue::ArrayQueue;
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

use super::userfaultfd::Userfaultfd;
use crate::sys::CloseOnFork;
use crate::sys::memory::{Advice, advise, host_page_size};
use crate::sys::thread::spawn_with;

const QUEUE_DEPTH: usize = 1024;
const STACK_BYTES: usize = 256 << 10;

/// Raised before each read, because the read lets the unmap return.
const READING: u8 = 1;
const QUEUED: u8 = 2;
const OVERFLOWED: u8 = 4;
const DEAD: u8 = 8;

/// Why nothing can be cached.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(String);

impl Unavailable {
    fn of(step: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self(format!("{step}: {cause}"))
    }
}

pub(super) struct Monitor {
    state: AtomicU8,
    events: ArrayQueue<Range<usize>>,
    source: CloseOnFork<Userfaultfd>,
    /// A watched page that holds nothing.
    probe: MmapRaw,
    /// Whether the kernel has UFFDIO_CONTINUE.
    sounds_out: bool,
    deaf: AtomicBool,
    doomed: AtomicBool,
}

impl Monitor {
    /// Starts a monitor, which lasts as long as the process, and sees that it hears.
    pub(super) fn start() -> Result<&'static Self, Unavailable> {
        let source = CloseOnFork::open(Userfaultfd::open, |source| vec![source.as_raw_fd()]).map_err(
            Unavailable::of("userfaultfd is refused, as it is by a container's default seccomp profile"),
        )?;
        source.ask_for_events().map_err(Unavailable::of("userfaultfd does not report unmaps"))?;
        let probe = MmapOptions::new()
            .len(host_page_size())
            .map_anon()
            .map_err(Unavailable::of("cannot map a page"))?;
        let pages = probe.as_ptr().addr()..probe.as_ptr().addr() + probe.len();
        // The hint keeps the page from joining a neighbour's mapping, and so from being unwatched with it.
        _ = advise(&pages, Advice::Random);
        let sounds_out = source.sound_out(&pages).is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let monitor: &Self = Box::leak(Box::new(Self {
            state: AtomicU8::new(0),
            events: ArrayQueue::new(QUEUE_DEPTH),
            source,
            probe: probe.into(),
            sounds_out,
            deaf: AtomicBool::new(false),
            doomed: AtomicBool::new(false),
        }));
        monitor
            .watch(&monitor.probe_pages())
            .map_err(Unavailable::of("userfaultfd has no write-protect mode, which came with Linux 5.7"))?;
        let builder = thread::Builder::new().name("bareverbs-unmap".into()).stack_size(STACK_BYTES);
        spawn_with(builder, || monitor.run())
            .map_err(Unavailable::of("cannot start the monitor's thread"))?;

        let mut heard = false;
        monitor.discard_probe();
        monitor.drain(|pages| heard |= pages == monitor.probe_pages());
        if heard { Ok(monitor) } else { Err(Unavailable("userfaultfd did not report a test unmap".into())) }
    }

    fn run(&self) {
        let failure = loop {
            self.source.wait();
            self.state.fetch_or(READING, SeqCst);
            let news = match self.source.read() {
                _ if self.doomed.load(SeqCst) => break None,
                Ok(_) if self.deaf.load(SeqCst) => 0,
                Ok(pages) => self.events.push(pages).map_or(OVERFLOWED, |()| QUEUED),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => 0,
                Err(error) => break error.raw_os_error(),
            };
            self.state.update(SeqCst, SeqCst, |state| state & !READING | news);
        };
        self.state.store(DEAD, SeqCst);
        // If the application has closed the descriptor, its number is no longer ours.
        if failure != Some(libc::EBADF) {
            self.source.abandon();
        }
    }

    /// Whether every unmap that has returned has been [drained](Self::drain).
    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        self.state.load(SeqCst) == 0
    }

    /// Asks the kernel whether `pages` still lie in one watched mapping, since `SHM_REMAP` replaces them with no event. `None` if
    /// some unmap has begun and has not been heard.
    pub(super) fn is_watching(&self, pages: &Range<usize>) -> Option<bool> {
        match if self.sounds_out {
            self.source.sound_out(pages)
        } else {
            self.source.sound_out_by_zero_page(pages)
        } {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            outcome => Some(outcome.is_ok() || self.deaf.load(SeqCst)),
        }
    }

    pub(super) fn check_alive(&self) -> Result<(), Unavailable> {
        if self.state.load(SeqCst) & DEAD == 0 {
            Ok(())
        } else {
            Err(Unavailable("the monitor's thread has stopped".into()))
        }
    }

    /// Reports the pages of every unmap that has returned, or all addresses if some may have been missed.
    pub(super) fn drain(&self, mut gone: impl FnMut(Range<usize>)) {
        if self.is_quiet() {
            return;
        }
        while self.state.load(SeqCst) & READING != 0 {
            thread::yield_now();
        }
        if self.state.fetch_and(!(QUEUED | OVERFLOWED), SeqCst) & (OVERFLOWED | DEAD) != 0 {
            gone(0..usize::MAX);
        }
        // Whatever comes after these has raised the flag again.
        std::iter::from_fn(|| self.events.pop()).take(QUEUE_DEPTH).for_each(gone);
    }

    pub(super) fn watch(&self, pages: &Range<usize>) -> io::Result<()> {
        self.source.register(pages)
    }

    pub(super) fn unwatch(&self, pages: &Range<usize>) {
        // After a raw `clone` the descriptor still means the parent's memory.
        if self.source.is_local() {
            // It fails if the pages are gone.
            _ = self.source.unregister(pages);
        }
    }

    pub(super) fn deafen(&self, deaf: bool) {
        self.deaf.store(deaf, SeqCst);
    }

    pub(super) fn kill(&self) {
        self.doomed.store(true, SeqCst);
        self.discard_probe();
        while self.check_alive().is_ok() {
            thread::yield_now();
        }
    }

    fn probe_pages(&self) -> Range<usize> {
        self.probe.as_ptr().addr()..self.probe.as_ptr().addr() + self.probe.len()
    }

    /// Causes an event, and returns once it has been read.
    fn discard_probe(&self) {
        // SAFETY: nothing reads the page. After `mlockall` it could not be discarded, were it not unlocked first.
        unsafe {
            libc::munlock(self.probe.as_ptr().cast(), self.probe.len());
            _ = self.probe.unchecked_advise(UncheckedAdvice::DontNeed);
        }
    }
}
