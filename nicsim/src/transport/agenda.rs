//! Which queue pairs need attention, so that idle ones cost nothing.

use std::collections::VecDeque;

use hwmodel::{Mac, Psn, Qpn};

/// A timer that can be started without reading a clock: it takes its start from the next time that is handed in.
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

/// Which of the [`Agenda`]'s lists a queue pair is on.
#[derive(Debug, Default)]
pub(super) struct Listed {
    /// Or in one of the blocked lines.
    pub(super) runnable: bool,
    pub(super) timed: bool,
    pub(super) failed: bool,
}

/// Queue pairs that wait for room towards one destination.
#[derive(Debug)]
pub(super) struct Line {
    pub(super) to: Mac,
    /// Unreliable ones have a line of their own, since they do not wait for a peer that is stopped.
    pub(super) reliable: bool,
    pub(super) waiting: VecDeque<Qpn>,
}

#[derive(Debug, Default)]
pub(crate) struct Agenda {
    /// Queue pairs that have something to send.
    pub(super) runnable: VecDeque<Qpn>,
    pub(super) blocked: VecDeque<Line>,
    /// Queue pairs whose acknowledgement timer has run out, each with the packet that it ran for.
    pub(super) overdue: VecDeque<(Qpn, Psn)>,
    /// Queue pairs with a timer running.
    pub(super) timed: Vec<Qpn>,
    /// The earliest deadline among them, or zero if one of their timers is still starting.
    pub(super) earliest: u64,
    /// Queue pairs in the error state. Receives have no doorbell, so these are watched for new ones to flush.
    pub(super) failed: VecDeque<Qpn>,
}
