//! Who steps the model: the application's threads when they call, and a background thread when they do not.
//!
//! A doorbell or a poll never waits. Whatever it cannot do, or leaves unfinished, the background thread is sure to
//! find, because that thread parks only while it holds the model and after a last look. `tests/loom.rs` checks this.

#![allow(unsafe_code, reason = "a lock whose release is a plain store")]

use std::time::Duration;

use crossbeam_queue::ArrayQueue;

use crate::sys::parker::{Parker, SleepState};
use crate::sys::sync::{AtomicBool, AtomicU32, Ordering, SPINS, UnsafeCell, back_off};

/// Doorbells that can wait for a busy model. One more waits for the lock instead.
const DEFERRED_DOORBELLS: usize = 256;

pub(crate) trait Model {
    /// Takes a store to a doorbell page, and sends what it can.
    fn doorbell(&mut self, offset: u64, value: [u8; 8]);

    /// Takes a store that has had to wait for the model.
    fn deferred_doorbell(&mut self, offset: u64, value: [u8; 8]) {
        self.doorbell(offset, value);
    }

    /// Whether a frame is waiting.
    fn has_input(&self) -> bool;
}

pub(crate) struct Handoff<M> {
    locked: AtomicBool,
    /// Threads that are waiting for the lock. Doorbells and polls stand back for them.
    waiting: AtomicU32,
    has_deferred: AtomicBool,
    stopped: AtomicBool,
    model: UnsafeCell<M>,
    deferred: ArrayQueue<(u64, [u8; 8])>,
}

// SAFETY: the model is reached only under `locked`.
unsafe impl<M: Send> Sync for Handoff<M> {}

/// Releases the lock, also if the model panics.
struct Held<'a>(&'a AtomicBool);

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl<M: Model> Handoff<M> {
    pub(crate) fn new(model: M) -> Self {
        Self {
            locked: AtomicBool::new(false),
            waiting: AtomicU32::new(0),
            has_deferred: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            model: UnsafeCell::new(model),
            deferred: ArrayQueue::new(DEFERRED_DOORBELLS),
        }
    }

    /// Makes doorbells and polls stand back for ever, which leaves their work to the background thread.
    pub(crate) fn keep_callers_out(&self) {
        self.waiting.fetch_add(1, Ordering::Relaxed);
    }

    /// How many doorbells are waiting for the model.
    pub(crate) fn deferred_doorbells(&self) -> usize {
        self.deferred.len()
    }

    #[inline(always)]
    fn acquire(&self) -> Option<Held<'_>> {
        self.locked
            .compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed)
            .ok()
            .map(|_| Held(&self.locked))
    }

    /// Runs `step` after any deferred doorbells. Also says whether there were some.
    #[inline(always)]
    fn run<R>(&self, _held: Held<'_>, step: impl FnOnce(&mut M) -> R) -> (R, bool) {
        self.model.with_mut(
            #[inline(always)]
            |model| {
                // SAFETY: the lock is held until this function returns.
                let model = unsafe { &mut *model };
                let deferred = self.has_deferred.load(Ordering::Relaxed);
                if deferred {
                    self.ring_deferred(model);
                }
                (step(model), deferred)
            },
        )
    }

    #[cold]
    fn ring_deferred(&self, model: &mut M) {
        self.has_deferred.swap(false, Ordering::AcqRel);
        while let Some((offset, value)) = self.deferred.pop() {
            model.deferred_doorbell(offset, value);
        }
    }

    /// Steps the model unless another thread has it, and says whether it did. `step` says whether it did any work.
    #[inline(always)]
    pub(crate) fn try_step(&self, parker: &Parker, step: impl FnOnce(&mut M) -> bool) -> bool {
        if self.waiting.load(Ordering::Relaxed) != 0 {
            return false;
        }
        let Some(held) = self.acquire() else { return false };
        if self.run(held, step) != (false, false) {
            // The work may have started a timer, or left frames to send.
            parker.unpark_in_order(SleepState::Parked);
        }
        true
    }

    /// Asks `is_idle`, which gives the model no work, unless another thread has the model or has left it a doorbell.
    #[inline(always)]
    pub(crate) fn is_idle(&self, is_idle: impl FnOnce(&mut M) -> bool) -> bool {
        if self.waiting.load(Ordering::Relaxed) != 0 {
            return false;
        }
        let Some(_held) = self.acquire() else { return false };
        // SAFETY: the lock is held.
        !self.has_deferred.load(Ordering::Relaxed)
            && self.model.with_mut(|model| is_idle(unsafe { &mut *model }))
    }

    #[inline(always)]
    pub(crate) fn doorbell(&self, parker: &Parker, offset: u64, value: [u8; 8]) {
        let stepped = self.try_step(
            parker,
            #[inline(always)]
            |model| {
                model.doorbell(offset, value);
                true
            },
        );
        if !stepped {
            self.defer(parker, offset, value);
        }
    }

    #[cold]
    fn defer(&self, parker: &Parker, offset: u64, value: [u8; 8]) {
        if self.deferred.push((offset, value)).is_err() {
            return self.step(parker, |model| model.deferred_doorbell(offset, value));
        }
        self.has_deferred.swap(true, Ordering::AcqRel);
        parker.unpark(SleepState::OnCall);
    }

    /// Waits for the model and steps it, on behalf of the application.
    pub(crate) fn step<R>(&self, parker: &Parker, step: impl FnOnce(&mut M) -> R) -> R {
        let result = self.with(step);
        parker.unpark_in_order(SleepState::Parked);
        result
    }

    /// Like [`step`](Self::step), for something that gives the model no work, and so need not wake anyone.
    pub(crate) fn look<R>(&self, parker: &Parker, look: impl FnOnce(&mut M) -> R) -> R {
        let (result, deferred) = self.run(self.wait_for_lock(), look);
        if deferred {
            parker.unpark_in_order(SleepState::Parked);
        }
        result
    }

    /// Steps the model on the background thread, unless a caller has it. Waiting instead would make callers stand
    /// back for a thread that may not get the processor for milliseconds.
    pub(crate) fn try_with<R>(&self, step: impl FnOnce(&mut M) -> R) -> Option<R> {
        let held = (0..SPINS).find_map(|_| {
            self.acquire().or_else(|| {
                std::hint::spin_loop();
                None
            })
        })?;
        Some(self.run(held, step).0)
    }

    /// Waits for the model and steps it, on a thread that no caller stands in for.
    pub(crate) fn with<R>(&self, step: impl FnOnce(&mut M) -> R) -> R {
        self.run(self.wait_for_lock(), step).0
    }

    fn wait_for_lock(&self) -> Held<'_> {
        self.acquire().unwrap_or_else(|| {
            self.waiting.fetch_add(1, Ordering::Relaxed);
            let mut tries = 0u32;
            loop {
                back_off(tries);
                tries = tries.saturating_add(1);
                if let Some(held) = self.acquire() {
                    self.waiting.fetch_sub(1, Ordering::Relaxed);
                    break held;
                }
            }
        })
    }

    /// Sleeps until there is something to do. `plan` chooses how deeply and for how long, with the model held so
    /// that no caller can add work unseen. Returns whether the thread was kicked, or `None` at once if a caller
    /// has the model.
    pub(crate) fn park(
        &self,
        parker: &Parker,
        plan: impl FnOnce(&mut M) -> (SleepState, Option<Duration>),
    ) -> Option<bool> {
        let (state, timeout, wanted) = self.try_with(|model| {
            let (state, timeout) = plan(model);
            parker.prepare_sleep(state);
            (state, timeout, model.has_input() || self.has_deferred.load(Ordering::Relaxed))
        })?;
        if !wanted && !self.is_stopped() {
            parker.sleep(state, timeout);
        }
        Some(parker.finish_sleep())
    }

    /// Sleeps for a short time while the application steps the model. Returns whether the thread was kicked.
    pub(crate) fn nap(&self, parker: &Parker, length: Duration) -> bool {
        parker.prepare_sleep(SleepState::Nap);
        if !self.is_stopped() {
            parker.sleep(SleepState::Nap, Some(length));
        }
        parker.finish_sleep()
    }

    pub(crate) fn stop(&self, parker: &Parker) {
        self.stopped.store(true, Ordering::Relaxed);
        parker.unpark(SleepState::Nap);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }
}
