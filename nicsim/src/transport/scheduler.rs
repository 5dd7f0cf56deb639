//! Turns on the wire. A queue pair that finds no room waits in line for that destination, where it costs nothing.

use hwmodel::Mac;

use super::Engine;
use super::agenda::{Agenda, Line};
use super::egress::Egress;
use super::qp::{QueuePair, Surroundings};
use super::requester::Turn;
use super::send_queue::WqeBuffer;
use crate::nic::Nic;
use crate::wire::{Presence, Wire};

/// Packets sent in one round, so that a long message does not keep its caller from receiving.
const BUDGET: usize = 64;

impl QueuePair {
    #[inline(always)]
    fn take_turn<W: Wire>(
        &mut self,
        around: &mut Surroundings<'_>,
        egress: &mut Egress<'_, W>,
        buffer: &mut WqeBuffer,
    ) -> Turn {
        around.nic.memory.iommu.serving = self.qpn;
        let replies =
            if self.responder.replies.is_empty() { Turn::Done } else { self.send_replies(around, egress) };
        let psn = self.requester.psn;
        let requests =
            if self.requester.has_work() { self.send_requests(around, egress, buffer) } else { Turn::Done };
        if std::mem::replace(&mut self.requester.held_back, requests == Turn::Again)
            && self.requester.psn != psn
        {
            self.note_late_turn(around, egress.wire);
        }
        if requests == Turn::Again { requests } else { replies }
    }

    /// Asks for another turn: at once, or when the destination that was `full` has room.
    #[inline(never)]
    fn wait_for_turn(&mut self, agenda: &mut Agenda, full: Option<Mac>) {
        let Some(to) = full else { return self.wake(agenda) };
        if std::mem::replace(&mut self.listed.runnable, true) {
            return;
        }
        let reliable = self.reliable;
        match agenda.blocked.iter_mut().find(|line| (line.to, line.reliable) == (to, reliable)) {
            Some(line) => line.waiting.push_back(self.qpn),
            None => agenda.blocked.push_back(Line { to, reliable, waiting: [self.qpn].into() }),
        }
    }

    /// Requests that were held back have gone. The timeout counts from now, unless nobody is there to answer them.
    #[cold]
    fn note_late_turn(&mut self, around: &mut Surroundings<'_>, wire: &mut impl Wire) {
        self.responder.replies.went_last = false;
        if self.reliable
            && !self.requester.in_flight.is_empty()
            && (self.route.looped
                || around.nic.port.is_up() && wire.presence(self.route.mac) != Presence::Gone)
        {
            self.restart_timeout(around.agenda);
        }
    }
}

impl Engine {
    /// Gives each runnable queue pair one turn, and returns the number of packets sent.
    #[inline(always)]
    pub(super) fn serve_runnable<W: Wire>(&mut self, nic: &mut Nic, wire: &mut W) -> usize {
        let mut budget = BUDGET;
        loop {
            let egress = &mut Egress::new(wire, &mut self.loopback, budget);
            let around = &mut Surroundings { nic, agenda: &mut self.agenda };
            for _ in 0..around.agenda.runnable.len() {
                let Some(qp) = around.agenda.runnable.pop_front().and_then(|qpn| self.qps.get_mut(qpn.0))
                else {
                    continue;
                };
                qp.listed.runnable = false;
                if qp.take_turn(around, egress, &mut self.wqe) == Turn::Again {
                    qp.wait_for_turn(around.agenda, egress.full.take());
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

    /// Lets each line move until its destination is full again, and returns the number of packets sent.
    #[inline(never)]
    pub(super) fn serve_blocked<W: Wire>(&mut self, nic: &mut Nic, wire: &mut W) -> usize {
        for _ in 0..self.agenda.blocked.len() {
            let Some(mut line) = self.agenda.blocked.pop_front() else { break };
            let sent = self.serve_line(nic, wire, &mut line);
            if !line.waiting.is_empty() {
                self.agenda.blocked.push_back(line);
            }
            // Lines take turns at being first, since a rate limit leaves no room for the second.
            if sent > 0 {
                return sent;
            }
        }
        0
    }

    fn serve_line<W: Wire>(&mut self, nic: &mut Nic, wire: &mut W, line: &mut Line) -> usize {
        let mut budget = BUDGET;
        while budget > 0
            && let Some(qpn) = line.waiting.pop_front()
        {
            let Some(qp) = self.qps.get_mut(qpn.0) else { continue };
            let around = &mut Surroundings { nic, agenda: &mut self.agenda };
            let egress = &mut Egress::new(wire, &mut self.loopback, budget);
            qp.listed.runnable = false;
            let turn = qp.take_turn(around, egress, &mut self.wqe);
            let (moved, full) = (std::mem::replace(&mut budget, egress.budget) != budget, egress.full);
            if turn == Turn::Done || qp.listed.runnable {
                continue;
            }
            if full.is_some_and(|full| full != line.to) {
                qp.wait_for_turn(around.agenda, full);
                continue;
            }
            qp.listed.runnable = true;
            if moved {
                line.waiting.push_back(qpn);
                continue;
            }
            line.waiting.push_front(qpn);
            if qp.reliable || wire.presence(line.to) != Presence::Stopped {
                break;
            }
            // An unreliable send completes whether or not its peer runs, so the link must keep the packet.
            qp.take_turn(around, &mut Egress::new(&mut self.urgent, &mut self.loopback, 1), &mut self.wqe);
            self.send_urgent(wire);
            budget -= 1;
        }
        BUDGET - budget
    }
}
