//! Descriptors that a forked child closes. One that never execs would otherwise keep the device and its pins alive.

#![expect(unsafe_code, reason = "closes descriptors, and replaces a lock, in a forked child")]

use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::net::{TcpListener, TcpStream};
use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use super::fork_epoch::{ForkEpoch, PageAligned};

/// Enough for the kernel's default ceiling on descriptors.
const WORDS: usize = (1 << 20) / 64;

/// It is not on the heap, of which a child may lack parts.
struct Table {
    /// Shared while descriptors are opened or closed, and exclusive across a fork.
    lock: UnsafeCell<RwLock<()>>,
    words_used: AtomicUsize,
    listed: [AtomicU64; WORDS],
}

// SAFETY: the cell is written only in a new child, which has one thread.
unsafe impl Sync for Table {}

static TABLE: PageAligned<Table> = PageAligned(Table {
    lock: UnsafeCell::new(RwLock::new(())),
    words_used: AtomicUsize::new(0),
    listed: [const { AtomicU64::new(0) }; _],
});

fn lock() -> &'static RwLock<()> {
    // SAFETY: as for `Sync`.
    unsafe { &*TABLE.0.lock.get() }
}

fn set_listed(descriptors: Vec<RawFd>, listed: bool) {
    for descriptor in descriptors {
        let (index, bit) = (descriptor as usize / 64, 1 << (descriptor % 64));
        if let Some(word) = TABLE.0.listed.get(index) {
            TABLE.0.words_used.fetch_max(index + 1, Relaxed);
            word.update(Relaxed, Relaxed, |word| if listed { word | bit } else { word & !bit });
        }
    }
}

/// Runs `work` while no thread forks.
pub(crate) fn without_fork<R>(work: impl FnOnce() -> R) -> R {
    thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });
    struct Leaving;
    impl Drop for Leaving {
        fn drop(&mut self) {
            INSIDE.set(false);
        }
    }
    // A second read lock would wait behind a fork that waits for the first.
    if INSIDE.replace(true) {
        return work();
    }
    let _held = (Leaving, lock().read().unwrap_or_else(PoisonError::into_inner));
    work()
}

/// Keeps descriptors from being opened or closed during a fork.
pub(crate) struct ForkGuard {
    exclusive: RwLockWriteGuard<'static, ()>,
}

impl ForkGuard {
    pub(crate) fn new() -> Self {
        Self { exclusive: lock().write().unwrap_or_else(PoisonError::into_inner) }
    }

    /// Disowns every handle that the parent made, and closes their descriptors.
    ///
    /// # Safety
    ///
    /// The caller is the only thread of a child that has just been forked.
    pub(crate) unsafe fn disown(self) {
        // SAFETY: by the caller's promise.
        unsafe { ForkEpoch::count_fork() };
        super::thread::forget_all();
        std::mem::forget(self.exclusive);
        // SAFETY: whoever else referred to the lock stayed in the parent.
        unsafe { TABLE.0.lock.get().write(RwLock::new(())) };
        for (index, word) in TABLE.0.listed.iter().enumerate().take(TABLE.0.words_used.swap(0, Relaxed)) {
            let word = word.swap(0, Relaxed);
            for bit in (0..64).filter(|bit| word >> bit & 1 != 0) {
                // SAFETY: its owner is a `CloseOnFork`, which is not dropped or used outside its own process.
                unsafe { libc::close((index * 64 + bit) as RawFd) };
            }
        }
    }
}

/// A value whose descriptors a forked child closes. The child does not drop it, and must not use it.
///
/// Other crates cannot have it close a descriptor that it does not own:
///
/// ```compile_fail,E0277
/// bareverbs::sys::CloseOnFork::descriptor(|| Ok::<_, ()>(1));
/// ```
///
/// ```compile_fail,E0624
/// bareverbs::sys::CloseOnFork::open(|| Ok::<_, ()>(()), |()| vec![1]);
/// ```
pub struct CloseOnFork<T> {
    value: ManuallyDrop<T>,
    descriptors: fn(&T) -> Vec<RawFd>,
    epoch: ForkEpoch,
}

impl<T> CloseOnFork<T> {
    /// Makes the value while no thread forks. It must own the `descriptors` that it names, so this is not public.
    pub(crate) fn open<E>(
        open: impl FnOnce() -> Result<T, E>,
        descriptors: fn(&T) -> Vec<RawFd>,
    ) -> Result<Self, E> {
        without_fork(|| {
            let value = ManuallyDrop::new(open()?);
            set_listed(descriptors(&value), true);
            Ok(Self { value, descriptors, epoch: ForkEpoch::current() })
        })
    }

    /// Runs something that changes which descriptors the value has.
    #[cfg(feature = "sim")]
    pub(crate) fn change<R>(&self, change: impl FnOnce(&T) -> R) -> R {
        without_fork(|| {
            set_listed((self.descriptors)(self), false);
            let result = change(self);
            set_listed((self.descriptors)(self), true);
            result
        })
    }

    /// The value, for a change that keeps its descriptors. A forked child gets none.
    pub(crate) fn get_mut(&mut self) -> Option<&mut T> {
        self.is_local().then_some(&mut *self.value)
    }

    /// Whether this is the process that made the value.
    pub fn is_local(&self) -> bool {
        self.epoch.is_this_process()
    }
}

/// Cannot be named outside the crate, since `AsRawFd` alone lets a type name any descriptor.
pub trait OwnsDescriptor: AsRawFd {}

impl OwnsDescriptor for OwnedFd {}
impl OwnsDescriptor for TcpListener {}
impl OwnsDescriptor for TcpStream {}

impl<T: OwnsDescriptor> CloseOnFork<T> {
    /// Opens a TCP socket or an `OwnedFd` while no thread forks.
    pub fn descriptor<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        Self::owning(open)
    }
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// As [`open`](Self::open), for a value that owns its one descriptor.
    pub(crate) fn owning<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        Self::open(open, |value| vec![value.as_raw_fd()])
    }

    /// It panics in a forked child.
    pub(super) fn borrow_fd(&self) -> BorrowedFd<'_> {
        assert!(self.is_local(), "a forked child has closed its parent's descriptor");
        // SAFETY: in its own process, the value keeps the descriptor open for the length of the borrow.
        unsafe { BorrowedFd::borrow_raw(self.value.as_raw_fd()) }
    }
}

impl<T: AsRawFd> AsRawFd for CloseOnFork<T> {
    /// It is -1 in a forked child, where the number may have come to mean something else.
    fn as_raw_fd(&self) -> RawFd {
        if self.is_local() { self.value.as_raw_fd() } else { -1 }
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if self.is_local() {
            without_fork(|| {
                set_listed((self.descriptors)(self), false);
                // SAFETY: this is the value's only drop, and nothing uses it afterwards.
                unsafe { ManuallyDrop::drop(&mut self.value) };
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forks_are_still_held_off_after_a_panic() {
        std::panic::catch_unwind(|| without_fork(|| panic!("the work fails"))).unwrap_err();
        assert!(without_fork(|| lock().try_write().is_err()));
    }
}
