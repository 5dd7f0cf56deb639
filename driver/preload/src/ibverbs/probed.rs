//! A queue of the driver's, with the profiler's probe or without. One that is not watched pays a single branch.

use bareverbs::profile::Watch;

use super::function::Function;

/// Its tag is a byte of its own, which takes one instruction to test.
#[repr(u8)]
pub enum Probed<Q: Watch> {
    Plain(Q),
    Watched(Box<Q::Watched>),
}

impl<Q: Watch> Probed<Q> {
    pub fn new(queue: Q, function: &Function) -> Self {
        match &function.profile {
            None => Self::Plain(queue),
            Some(profile) => Self::Watched(Box::new(profile.watch(queue))),
        }
    }
}

/// Evaluates `$body` with `$queue` as whichever kind `$probed` holds.
macro_rules! with_queue {
    ($probed:expr, |$queue:ident| $body:expr) => {
        match $probed {
            $crate::ibverbs::probed::Probed::Plain($queue) => $body,
            $crate::ibverbs::probed::Probed::Watched($queue) => {
                std::hint::cold_path();
                $body
            }
        }
    };
}
pub(super) use with_queue;
