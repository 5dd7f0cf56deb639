//! A queue pair's two halves, each under a lock of its own, so that receives can be posted while a list is being built.

use std::cell::UnsafeCell;

use bareverbs::profile::Recorder;
use bareverbs::raw::{Mark, ReceiveQueue, SendQueue, Unrung};
use bareverbs::{Posted, QueuePair};

use crate::abi::*;
use crate::ffi::guard::{Errno, Result};
use crate::ffi::lock::{Guard, Lock};
use crate::ibverbs::function::Function;

/// The requests since `ibv_wr_start`.
#[derive(Default)]
pub struct List {
    /// The last, if it went the quick way.
    pub last: Option<Unrung>,
    /// The same, until it has its data.
    pub empty: Option<Unrung>,
    /// The first failure, which waits for `ibv_wr_complete`.
    pub failure: i32,
    pub start: Mark,
    pub lacks_address: bool,
    /// For the profiler, which hears only of lists that are posted.
    pub posted: Vec<Posted>,
}

/// The locks are taken in this order.
pub struct Queues {
    pair: UnsafeCell<QueuePair>,
    pub sends: Lock<List>,
    /// It also guards all that `ibv_modify_qp` has set since the last reset.
    pub receives: Lock<ibv_qp_attr>,
    pub probe: Option<Box<Lock<Recorder>>>,
}

/// Both halves.
pub struct Whole<'a> {
    pub attributes: Guard<'a, ibv_qp_attr>,
    pub sends: Guard<'a, List>,
    queues: &'a Queues,
}

impl Queues {
    pub fn new(pair: QueuePair, function: &Function) -> Self {
        let recorder = function.profile.as_ref().map(|it| it.recorder(&function.device, Some(pair.number())));
        Self {
            pair: UnsafeCell::new(pair),
            sends: Lock::new(List::default()),
            receives: Lock::new(ibv_qp_attr::default()),
            probe: recorder.map(|recorder| Box::new(Lock::new(recorder))),
        }
    }

    pub fn lock(&self) -> Result<Whole<'_>> {
        let sends = self.sends.lock()?;
        Ok(Whole { attributes: self.receives.lock()?, sends, queues: self })
    }

    /// # Safety
    ///
    /// The caller has the lock `sends`, and no other reference to the queue.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller holds the lock")]
    pub unsafe fn send_queue(&self) -> &mut SendQueue {
        // SAFETY: by the caller's promise.
        unsafe { &mut *QueuePair::halves(self.pair.get()).0 }
    }

    /// # Safety
    ///
    /// The caller has the lock `receives`, and no other reference to the queue.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller holds the lock")]
    pub unsafe fn receive_queue(&self) -> &mut ReceiveQueue {
        // SAFETY: by the caller's promise.
        unsafe { &mut *QueuePair::halves(self.pair.get()).1 }
    }
}

impl Whole<'_> {
    pub fn pair(&mut self) -> &mut QueuePair {
        // SAFETY: this has both locks.
        unsafe { &mut *self.queues.pair.get() }
    }
}

impl Guard<'_, List> {
    /// A list that is being built is in the ring already, so nothing else may ring or reset. libmlx5 would hang.
    pub fn refuse_if_building(&self) -> Result {
        Errno(libc::EDEADLK).unless(!self.is_nested())
    }
}

/// Evaluates `$body`, which gives a `Result`, with `$probe` as the profiler's or as none.
macro_rules! with_probe {
    ($queues:expr, |$probe:ident| $body:expr) => {
        match &$queues.probe {
            None => {
                let $probe = &mut bareverbs::NoProbe;
                $body
            }
            Some(recorder) => {
                std::hint::cold_path();
                let $probe = &mut *recorder.lock()?;
                $body
            }
        }
    };
}
pub(super) use with_probe;
