//! Tells the process that made a handle from a child that inherited it through fork.

#![expect(unsafe_code, reason = "system calls, and a flag that only a new child writes")]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use memmap2::MmapMut;

/// A static that shares no page with the application's, which a child lacks if they are marked `MADV_DONTFORK`.
#[repr(align(4096))]
pub(crate) struct PageAligned<T>(pub(crate) T);

/// Grows in the child at each fork.
static FORKS: PageAligned<AtomicU32> = PageAligned(AtomicU32::new(0));

/// Zero in the process that it belongs to, and not in that process's forked children.
struct Flag(UnsafeCell<u32>);

// SAFETY: it is written only in a new child, which has one thread.
unsafe impl Sync for Flag {}

/// One for each [`fork_count`]. A child that is even deeper can use no queue.
static FLAGS: PageAligned<[Flag; 1 << 16]> = PageAligned([const { Flag(UnsafeCell::new(0)) }; _]);
/// That of no process.
static RAISED: Flag = Flag(UnsafeCell::new(1));

/// A [`ForkEpoch`] for the fast path. A forked child has none of the driver's mappings, so every way to them checks one.
///
/// It points to its flag. A global that other crates read would cost their loops a register for its address.
#[derive(Clone, Copy)]
pub(crate) struct ForkFlag(&'static Flag);

impl ForkFlag {
    /// Never current.
    pub(crate) const NEVER: Self = Self(&RAISED);

    pub(crate) fn current() -> Self {
        FLAGS.0.get(fork_count() as usize).map_or(Self::NEVER, Self)
    }

    /// The [`fork_count`] of its process.
    pub(crate) fn forks(self) -> u32 {
        FLAGS.0.element_offset(self.0).map_or(u32::MAX, |index| index as u32)
    }

    /// Zero if it is current. It is no atomic, since the compiler would not fold that load into the comparison.
    #[inline(always)]
    pub(crate) fn staleness(self) -> u32 {
        // SAFETY: as for `Sync`.
        unsafe { *self.0.0.get() }
    }

    #[inline(always)]
    pub(crate) fn is_current(self) -> bool {
        self.staleness() == 0
    }

    /// Itself or [`NEVER`](Self::NEVER), so that one comparison checks both `condition` and the process.
    pub(crate) fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::NEVER }
    }

    /// For calls that have no way to return an error.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn assert_current(self, what: &'static str) {
        if !self.is_current() {
            inherited(what);
        }
    }
}

#[cold]
#[track_caller]
fn inherited(what: &'static str) -> ! {
    panic!("this {what} belongs to the parent process; a forked child must open a device of its own")
}

/// The number of forks that lead to this process.
#[inline(always)]
pub fn fork_count() -> u32 {
    FORKS.0.load(Ordering::Relaxed)
}

/// The process id. It is remembered in a page that the kernel zeroes in any child, so it costs one system call.
fn process_id() -> u32 {
    static PAGE: PageAligned<AtomicPtr<AtomicU32>> = PageAligned(AtomicPtr::new(std::ptr::null_mut()));
    if PAGE.0.load(Ordering::Acquire).is_null()
        && let Ok(mut page) = MmapMut::map_anon(size_of::<u32>())
        // SAFETY: the page is new, and zero is a valid value for it.
        && unsafe { libc::madvise(page.as_mut_ptr().cast(), page.len(), libc::MADV_WIPEONFORK) } == 0
    {
        PAGE.0.store(ManuallyDrop::new(page).as_mut_ptr().cast(), Ordering::Release);
    }
    // SAFETY: the page is never unmapped.
    let Some(known) = (unsafe { PAGE.0.load(Ordering::Acquire).as_ref() }) else { return std::process::id() };
    if known.load(Ordering::Relaxed) == 0 {
        known.store(std::process::id(), Ordering::Relaxed);
    }
    known.load(Ordering::Relaxed)
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub struct ForkEpoch {
    forks: u32,
    pid: u32,
}

impl ForkEpoch {
    /// That of the calling process.
    pub fn current() -> Self {
        Self { forks: fork_count(), pid: process_id() }
    }

    /// Makes every earlier epoch another process's. For the child's fork handler.
    ///
    /// # Safety
    ///
    /// The process has one thread.
    pub(super) unsafe fn count_fork() {
        // SAFETY: no other thread reads the flag.
        FLAGS.0.get(fork_count() as usize).inspect(|flag| unsafe { *flag.0.get() = 1 });
        FORKS.0.fetch_add(1, Ordering::Relaxed);
        super::Attention::raise_all();
    }

    /// Whether this process is a descendant of that one, made by the C library's `fork`. One load.
    #[inline(always)]
    pub fn is_inherited(self) -> bool {
        self.forks != fork_count()
    }

    /// Whether this is the very process. It also sees through a raw `clone`.
    pub fn is_this_process(self) -> bool {
        !self.is_inherited() && self.pid == process_id()
    }
}

/// A value that is dropped only in the process that made it.
///
/// In a forked child the drop would command the parent's device, take a lock whose holder is gone, or unmap
/// whatever the child has since put where a `MADV_DONTFORK` mapping was.
pub(crate) struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    epoch: ForkEpoch,
}

impl<T> ProcessLocal<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), epoch: ForkEpoch::current() }
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.epoch.is_this_process() {
            // SAFETY: this is the value's only drop, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
