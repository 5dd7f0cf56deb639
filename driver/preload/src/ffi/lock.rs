//! The data path's lock, which in the same comparison keeps a forked child away from its parent's queues.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Instant;

use bareverbs::sys::{Backoff, fork_count};

use super::guard::{Errno, Result};

/// Added to a lock's word while it is free. Adding, where `|` would do, saves an instruction on x86.
const FREE: u32 = 1 << 30;

#[inline(always)]
fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// A spin lock that can also be held from one C call to another, as from `ibv_start_poll` to `ibv_end_poll`.
/// In between, the thread that holds it may make other calls on the same queue.
pub struct Lock<T> {
    /// The [`fork_count`] of the process that made it, plus [`FREE`] unless it is held.
    word: AtomicU32,
    /// The thread that holds it between calls, or 0.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// What the word is to be afterwards.
    word: u32,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self {
            word: AtomicU32::new(fork_count().wrapping_add(FREE)),
            holder: AtomicUsize::new(0),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Result<Guard<'_, T>> {
        let locked = fork_count();
        let free = locked.wrapping_add(FREE);
        let word = match self.word.compare_exchange(free, locked, Acquire, Relaxed) {
            Ok(_) => free,
            Err(_) => self.wait(free)?,
        };
        Ok(Guard { lock: self, word })
    }

    #[cold]
    fn wait(&self, free: u32) -> Result<u32> {
        let locked = free - FREE;
        Errno::INHERITED.unless(self.word.load(Relaxed) & !FREE == locked)?;
        if self.holder.load(Relaxed) == this_thread() {
            return Ok(locked);
        }
        let began = Instant::now();
        while self.word.load(Relaxed) != free
            || self.word.compare_exchange_weak(free, locked, Acquire, Relaxed).is_err()
        {
            // It never sleeps, since that is a cancellation point.
            if Backoff::PEER.spins(began.elapsed()) {
                std::hint::spin_loop()
            } else {
                std::thread::yield_now()
            }
        }
        Ok(free)
    }

    /// The value, unless this process inherited it.
    ///
    /// # Safety
    ///
    /// If it did not, the calling thread [holds](Guard::hold) the lock, and has no other reference to the value.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller holds the lock")]
    pub unsafe fn held(&self) -> Result<&mut T> {
        Errno::INHERITED.unless(self.word.load(Relaxed) == fork_count())?;
        // SAFETY: by the caller's promise.
        Ok(unsafe { &mut *self.value.get() })
    }

    /// The value, without the lock. Programs read a completion's fields after `ibv_end_poll`, which libmlx5 tolerates.
    ///
    /// # Safety
    ///
    /// No other thread is using the value.
    #[inline(always)]
    pub unsafe fn peek(&self) -> &T {
        // SAFETY: by the caller's promise.
        unsafe { &*self.value.get() }
    }

    /// Ends a [hold](Guard::hold). The lock is free once the guard is dropped.
    ///
    /// # Safety
    ///
    /// As for [`held`](Self::held).
    #[inline(always)]
    pub unsafe fn resume(&self) -> Result<Guard<'_, T>> {
        let locked = fork_count();
        Errno::INHERITED.unless(self.word.load(Relaxed) == locked)?;
        self.holder.store(0, Relaxed);
        Ok(Guard { lock: self, word: locked.wrapping_add(FREE) })
    }
}

impl<T> Guard<'_, T> {
    /// Keeps the lock after the call returns, until [`Lock::resume`].
    #[inline(always)]
    pub fn hold(self) {
        self.lock.holder.store(this_thread(), Relaxed);
        std::mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this thread has the lock, and no call takes it twice.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.word.store(self.word, Release);
    }
}
