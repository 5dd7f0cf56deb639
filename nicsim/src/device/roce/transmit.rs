//! Gives queue pairs and Ethernet send queues their turns to send.

use super::Engine;
use super::egress::Egress;
use super::qp::{Context, QueuePair};
use super::send_queue::WqeBuffer;
use crate::device::ethernet::Ethernet;
use crate::device::scheduler::{Blocked, Listed, QueueId, TxStatus};
use crate::device::{Nic, Table};
use crate::port::{Port, Presence};

/// Packets sent in one round, so that a long message does not keep its caller from receiving.
const BUDGET: usize = 64;

impl QueuePair {
    #[inline(always)]
    fn take_turn<P: Port>(
        &mut self,
        cx: &mut Context<'_>,
        egress: &mut Egress<'_, P>,
        buffer: &mut WqeBuffer,
    ) -> TxStatus {
        cx.nic.memory.iommu.serving = self.qpn;
        let replies =
            if self.responder.replies.is_empty() { TxStatus::Done } else { self.send_replies(cx, egress) };
        let psn = self.requester.psn;
        let requests =
            if self.requester.has_work() { self.send_requests(cx, egress, buffer) } else { TxStatus::Done };
        if std::mem::replace(&mut self.requester.held_back, requests == TxStatus::Again)
            && self.requester.psn != psn
        {
            self.note_late_turn(cx, egress.port);
        }
        if requests == TxStatus::Again { requests } else { replies }
    }

    /// Requests that were held back have gone. The timeout counts from now, unless nobody is there to answer them.
    #[cold]
    fn note_late_turn(&mut self, cx: &mut Context<'_>, port: &mut impl Port) {
        self.responder.replies.went_last = false;
        if self.reliable
            && !self.requester.in_flight.is_empty()
            && (self.route.looped || cx.nic.vport.is_up() && port.presence(self.route.mac) != Presence::Gone)
        {
            self.restart_timeout(cx.scheduler);
        }
    }
}

impl Engine {
    /// Gives each runnable queue pair one turn, and returns the number of packets sent.
    #[inline(always)]
    pub(super) fn serve_runnable<P: Port>(&mut self, nic: &mut Nic, port: &mut P) -> usize {
        let mut budget = BUDGET;
        loop {
            let egress = &mut Egress::new(port, &mut self.loopback, budget);
            let cx = &mut Context { nic, scheduler: &mut self.scheduler };
            for _ in 0..cx.scheduler.runnable.len() {
                let Some(id) = cx.scheduler.runnable.pop_front() else { break };
                let again = take_turn(&mut self.qps, &mut self.ethernet, cx, id, egress, &mut self.wqe);
                if let Some((listed, reliable)) = again {
                    cx.scheduler.requeue(id, listed, egress.full.take(), reliable);
                }
                if egress.budget == 0 {
                    break;
                }
            }
            budget = egress.budget;
            if self.loopback.is_empty() {
                return BUDGET - budget;
            }
            self.receive_loopback(nic);
        }
    }

    /// Lets each list move until its destination is full again, and returns the number of packets sent.
    #[inline(never)]
    pub(super) fn serve_blocked<P: Port>(&mut self, nic: &mut Nic, port: &mut P) -> usize {
        for _ in 0..self.scheduler.blocked.len() {
            let Some(mut list) = self.scheduler.blocked.pop_front() else { break };
            let sent = self.serve_list(nic, port, &mut list);
            if !list.waiting.is_empty() {
                self.scheduler.blocked.push_back(list);
            }
            // Lists take turns at being first, since a rate limit leaves no room for the second.
            if sent > 0 {
                return sent;
            }
        }
        0
    }

    fn serve_list<P: Port>(&mut self, nic: &mut Nic, port: &mut P, list: &mut Blocked) -> usize {
        let Self { qps, ethernet, scheduler, loopback, urgent, wqe, .. } = self;
        let (mut budget, cx) = (BUDGET, &mut Context { nic, scheduler });
        while budget > 0
            && let Some(id) = list.waiting.pop_front()
        {
            let egress = &mut Egress::new(port, loopback, budget);
            let again = take_turn(qps, ethernet, cx, id, egress, wqe);
            let (moved, full) = (std::mem::replace(&mut budget, egress.budget) != budget, egress.full);
            let Some((listed, reliable)) = again.filter(|(listed, _)| !listed.runnable) else { continue };
            if full.is_some_and(|full| full != list.to) {
                cx.scheduler.requeue(id, listed, full, reliable);
                continue;
            }
            listed.runnable = true;
            if moved {
                list.waiting.push_back(id);
                continue;
            }
            if reliable || port.presence(list.to) != Presence::Stopped {
                list.waiting.push_front(id);
                break;
            }
            // An unreliable send completes whether or not its peer runs, so the port must keep the packet.
            if let Some((listed, _)) =
                take_turn(qps, ethernet, cx, id, &mut Egress::new(urgent, loopback, 1), wqe)
                && !std::mem::replace(&mut listed.runnable, true)
            {
                list.waiting.push_front(id);
            }
            urgent.receive(usize::MAX, &mut |frame| port.enqueue(frame));
            budget -= 1;
        }
        BUDGET - budget
    }
}

/// A turn for a queue of either kind. If it has more to send, returns its lists and whether it is reliable.
#[inline(always)]
fn take_turn<'a, P: Port>(
    qps: &'a mut Table<QueuePair>,
    ethernet: &'a mut Ethernet,
    cx: &mut Context<'_>,
    id: QueueId,
    egress: &mut Egress<'_, P>,
    buffer: &mut WqeBuffer,
) -> Option<(&'a mut Listed, bool)> {
    let Some(qp) = qps.get_mut(id.0) else {
        return Some((ethernet.take_turn(cx.nic, cx.scheduler, id, egress)?, false));
    };
    qp.listed.runnable = false;
    (qp.take_turn(cx, egress, buffer) == TxStatus::Again).then_some((&mut qp.listed, qp.reliable))
}
