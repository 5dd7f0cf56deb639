//! Timers that start without a clock reading, and the queues that have one running.

use std::collections::VecDeque;

use hwmodel::Psn;

use super::scheduler::QueueId;

/// It takes its start from the next time that is handed in. Times are nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Timer {
    #[default]
    Off,
    Starting(u64),
    At(u64),
}

impl Timer {
    /// Says whether the timer has just run out, and otherwise brings `earliest` down to its deadline.
    pub(super) fn expires(&mut self, now: u64, earliest: &mut u64) -> bool {
        let deadline = match *self {
            Self::Off => return false,
            Self::Starting(nanos) => now.saturating_add(nanos),
            Self::At(deadline) => deadline,
        };
        if deadline <= now {
            *self = Self::Off;
            return true;
        }
        *self = Self::At(deadline);
        *earliest = deadline.min(*earliest);
        false
    }
}

#[derive(Debug, Default)]
pub(super) struct Timers {
    /// Queues with a timer running.
    pub(super) running: Vec<QueueId>,
    /// The earliest deadline among them, or zero if one of their timers is still starting.
    pub(super) earliest: u64,
    /// Queues whose acknowledgement timer has run out, each with the packet that it ran for.
    pub(super) overdue: VecDeque<(QueueId, Psn)>,
    /// Queues in the error state. Receives have no doorbell, so these are polled for new ones to flush.
    pub(super) failed: VecDeque<QueueId>,
}
