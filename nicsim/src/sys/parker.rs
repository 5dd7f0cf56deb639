//! How a function's background thread sleeps, and how callers and other processes wake it.

use std::time::Duration;

use crate::sys::sync::{Futex, Ordering, fence};

/// Not asleep, or about to be up.
const AWAKE: u32 = 0;
/// Woken by someone whose frames the application has left waiting.
const KICKED: u32 = 1;

/// How deeply the thread sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum SleepState {
    /// The application is stepping the model, so frames do not wake the thread. It looks again soon.
    Nap = 2,
    /// A frame wakes the thread. It also looks again soon, so callers need not wake it.
    OnCall = 3,
    /// The thread may sleep for ever, so callers wake it too when they leave work behind.
    Parked = 4,
}

/// Lives in memory that every peer maps. Any value is valid.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Parker(Futex);

impl Parker {
    /// Wakes the thread if it sleeps at least as deeply as `depth`, for work that was published before this call.
    #[inline(always)]
    pub(crate) fn unpark(&self, depth: SleepState) {
        // Pairs with the fence in `prepare_sleep`: either the sleeper sees the work, or this sees the sleeper.
        fence(Ordering::SeqCst);
        self.unpark_in_order(depth);
    }

    /// Like [`unpark`](Self::unpark), when a lock or an earlier fence already orders this against `prepare_sleep`.
    #[inline(always)]
    pub(crate) fn unpark_in_order(&self, depth: SleepState) {
        if self.0.word.load(Ordering::Relaxed) >= depth as u32 {
            self.wake(AWAKE);
        }
    }

    /// Tells a napping thread that the application is not stepping the model after all.
    pub(crate) fn kick(&self) {
        if self.0.word.load(Ordering::Relaxed) == SleepState::Nap as u32 {
            self.wake(KICKED);
        }
    }

    #[cold]
    fn wake(&self, state: u32) {
        if self.0.word.swap(state, Ordering::SeqCst) >= SleepState::Nap as u32 {
            self.0.wake();
        }
    }

    /// Says that the thread is going to sleep. It must look for work once more before it does.
    pub(crate) fn prepare_sleep(&self, state: SleepState) {
        self.0.word.swap(state as u32, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// Sleeps unless it has been unparked since `prepare_sleep`.
    pub(crate) fn sleep(&self, state: SleepState, timeout: Option<Duration>) {
        self.0.wait(state as u32, timeout);
    }

    /// Says that the thread is up, and returns whether it was kicked.
    pub(crate) fn finish_sleep(&self) -> bool {
        self.0.word.swap(AWAKE, Ordering::SeqCst) == KICKED
    }
}
