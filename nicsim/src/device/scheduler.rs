//! Which queues need attention, so that idle ones cost nothing. It knows a queue only by its id.

use std::collections::VecDeque;

use hwmodel::Mac;

use super::fifo::Fifo;
use super::timers::Timers;
use crate::port::FrameQueue;

/// The number by which a doorbell names a send queue. Queue pairs and Ethernet send queues share one range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct QueueId(pub(super) u32);

/// How a queue's turn to send ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TxStatus {
    /// Nothing more can be sent until a doorbell, packet or timer says so.
    Done,
    /// There is more to send.
    Again,
}

/// What a queue has for its turn to send.
pub(super) struct Egress<'a, P> {
    pub(super) port: &'a mut P,
    pub(super) loopback: &'a mut FrameQueue,
    /// Packets that may still be sent in this turn.
    pub(super) budget: usize,
    /// The destination for which the port has had no room.
    pub(super) full: Option<Mac>,
}

impl<'a, P> Egress<'a, P> {
    #[inline(always)]
    pub(super) fn new(port: &'a mut P, loopback: &'a mut FrameQueue, budget: usize) -> Self {
        Self { port, loopback, budget, full: None }
    }
}

/// Which of the [`Scheduler`]'s lists a queue is on. The queue keeps it.
#[derive(Debug, Default)]
pub(super) struct Listed {
    /// Or blocked.
    pub(super) runnable: bool,
    pub(super) timed: bool,
    pub(super) failed: bool,
}

/// Queues that wait for room towards one destination. Only the first is tried again.
#[derive(Debug)]
pub(super) struct Blocked {
    pub(super) to: Mac,
    /// Unreliable ones have a list of their own, since they do not wait for a peer that is stopped.
    pub(super) reliable: bool,
    pub(super) waiting: VecDeque<QueueId>,
}

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    /// Queues that have something to send.
    pub(super) runnable: Fifo<QueueId>,
    pub(super) blocked: VecDeque<Blocked>,
    pub(super) timers: Timers,
}

impl Scheduler {
    /// Gives the queue a turn to send.
    #[inline(always)]
    pub(super) fn wake(&mut self, id: QueueId, listed: &mut Listed) {
        if !listed.runnable {
            listed.runnable = true;
            self.runnable.push_back(id);
        }
    }

    /// Gives the queue another turn: at once, or when the destination that was `full` has room.
    #[inline(never)]
    pub(super) fn requeue(&mut self, id: QueueId, listed: &mut Listed, full: Option<Mac>, reliable: bool) {
        let Some(to) = full else { return self.wake(id, listed) };
        if std::mem::replace(&mut listed.runnable, true) {
            return;
        }
        match self.blocked.iter_mut().find(|list| (list.to, list.reliable) == (to, reliable)) {
            Some(list) => list.waiting.push_back(id),
            None => self.blocked.push_back(Blocked { to, reliable, waiting: [id].into() }),
        }
    }

    /// Has the next tick look at the queue, one of whose timers has just been set starting.
    #[inline(always)]
    pub(super) fn start_timer(&mut self, id: QueueId, listed: &mut Listed) {
        self.timers.earliest = 0;
        if !listed.timed {
            listed.timed = true;
            self.timers.running.push(id);
        }
    }
}
