//! The Ethernet engine: send and receive queues of whole frames, and the tables that steer frames to them.

mod headers;
mod offload;
mod receive_queue;
mod rss;
mod send_queue;
mod steering;

use std::borrow::Cow;
use std::fmt;

use hwmodel::cmd::{Dispatch, SELF_LOOPBACK_MULTICAST, SELF_LOOPBACK_UNICAST, Tirc, Tisc};
use hwmodel::cqe::{Cqe, FrameCqe};
use hwmodel::eqe::{Eqe, EventType, QueueType};
use hwmodel::neighbour::is_discovery;

use self::headers::{Headers, destination};
pub(super) use self::receive_queue::ReceiveQueue;
pub(super) use self::send_queue::{LOG_MAX_LSO, SendQueue};
pub(super) use self::steering::{Entry, FlowTable, Group, Key, Steering};
use super::scheduler::{Egress, Listed, QueueId};
use super::{Diagnostic, DiagnosticKind, Nic, Queue, Table, log_limit};
use crate::port::frame::{RoceFrame, is_group, seal};
use crate::port::{Port, proxy};

/// A table of receive queues, among which a hash chooses.
pub(super) struct QueueTable {
    pub(super) rqns: Vec<u32>,
    pub(super) max_size: u16,
}

pub(crate) struct Ethernet {
    pub(super) domains: Table<()>,
    pub(super) tises: Table<Tisc>,
    pub(super) sqs: Table<SendQueue>,
    pub(super) rqs: Table<ReceiveQueue>,
    pub(super) rqts: Table<QueueTable>,
    pub(super) tirs: Table<Tirc>,
    pub(super) steering: Steering,
}

impl Ethernet {
    /// `salt` is that of the queue pairs, whose numbers the queues must not have: a doorbell carries only a number.
    pub(super) fn new(salt: u32) -> Self {
        fn table<T>(salt: u32) -> Table<T> {
            Table::new(24, log_limit::WQS, salt)
        }
        Self {
            domains: Table::new(24, log_limit::TRANSPORT_DOMAINS, salt ^ 0x2c_91d5),
            tises: table(salt ^ 0x71_e30b),
            sqs: table(salt).after(2 << log_limit::QPS),
            rqs: table(salt).after(3 << log_limit::QPS),
            rqts: table(salt ^ 0x9d_4a62),
            tirs: table(salt ^ 0xe6_58bf),
            steering: Steering::new(salt ^ 0x38_c714),
        }
    }

    pub(super) fn objects(&self) -> usize {
        let queues = self.sqs.len() + self.rqs.len() + self.rqts.len();
        queues + self.domains.len() + self.tises.len() + self.tirs.len() + self.steering.objects()
    }

    pub(super) fn clear(&mut self) {
        self.domains.clear();
        self.tises.clear();
        self.sqs.clear();
        self.rqs.clear();
        self.rqts.clear();
        self.tirs.clear();
        self.steering.clear();
    }

    /// Takes a send doorbell that is for no queue pair.
    #[cold]
    pub(super) fn ring(&mut self, nic: &mut Nic, uar: u32, number: u32, wqe: u16) {
        match self.sqs.get_mut(number).filter(|sq| sq.context.wq().uar_page() == uar) {
            Some(sq) => sq.ring(nic, wqe),
            None => nic.signals.explain(
                DiagnosticKind::IgnoredWrite,
                format_args!("UAR {uar:#x} has no QP {number:#x} to ring, nor such an SQ"),
            ),
        }
    }

    /// Lets a send queue send. If it has more, returns its lists.
    #[inline(never)]
    pub(super) fn take_turn<P: Port>(
        &mut self,
        nic: &mut Nic,
        QueueId(sqn): QueueId,
        egress: &mut Egress<'_, P>,
    ) -> Option<&mut Listed> {
        self.sqs.get_mut(sqn)?.listed.runnable = false;
        while egress.budget > 0 {
            let sq = self.sqs.get_mut(sqn).filter(|sq| sq.has_work())?;
            let Some(frame) = sq.next_frame(nic) else {
                // It counts, or rings full of NOPs would make one call as long as the driver likes.
                egress.budget -= 1;
                continue;
            };
            let (to, vport) = (destination(frame), &mut nic.vport);
            let (looped, longest) = (vport.owns(to), vport.longest_frame());
            let passes = frame.len() <= longest && (looped || vport.is_up());
            let mut answer = None;
            if passes && !looped && vport.proxied && is_discovery(frame) {
                answer = proxy::send(egress.port, frame);
            } else if passes && !looped {
                let Some(room) = egress.port.reserve(to, frame.len()) else {
                    egress.full = Some(to);
                    break;
                };
                room.copy_from_slice(frame);
                egress.port.send();
            }
            egress.budget -= 1;
            if passes {
                vport.counters.ethernet_sent.count(to, frame.len());
            } else {
                vport.counters.unsent.count(frame.len());
            }
            if frame.len() > longest {
                let why = format_args!("dropped a frame of {} bytes; the MTU allows {longest}", frame.len());
                nic.signals.report(Diagnostic::new(DiagnosticKind::FrameDropped, why).on(Queue::Sq(sqn)));
            }
            let (frame, domain) = (sq.take_frame(nic), sq.domain);
            if passes && (looped || is_group(to)) {
                self.steer(nic, &frame, domain);
            }
            if let Some(answer) = answer.filter(|answer| nic.vport.takes_frames_for(destination(answer))) {
                self.receive(nic, &answer);
            }
        }
        Some(&mut self.sqs.get_mut(sqn)?.listed)
    }

    /// Takes a frame from the port.
    #[inline(never)]
    pub(super) fn receive(&mut self, nic: &mut Nic, frame: &[u8]) {
        let mut frame = Cow::from(frame);
        // A port leaves the invariant CRC off, and the host's IP stack would find the packet cut short.
        if RoceFrame::parse(&frame).is_some() {
            seal(frame.to_mut());
        }
        if frame.len() > nic.vport.longest_frame() {
            nic.vport.counters.too_long += 1;
        } else {
            nic.vport.counters.ethernet_received.count(destination(&frame), frame.len());
            self.steer(nic, &frame, None);
        }
    }

    /// `sender` is the transport domain of a frame that has looped back.
    fn steer(&mut self, nic: &mut Nic, frame: &[u8], sender: Option<u32>) {
        let headers = Headers::parse(frame);
        let own = if is_group(destination(frame)) { SELF_LOOPBACK_MULTICAST } else { SELF_LOOPBACK_UNICAST };
        for (tirn, flow_tag) in self.steering.tirs_for(&headers) {
            let Some(tir) = self.tirs.get(tirn) else { continue };
            if sender == Some(tir.transport_domain()) && tir.self_lb_block() & own == 0 {
                continue;
            }
            let mut cqe = *FrameCqe::new().set_flow_tag(flow_tag);
            let rqn = match self.rqts.get(tir.indirect_table()) {
                Some(table) if tir.disp_type() == Dispatch::INDIRECT => {
                    rss::hash(tir, &headers, &mut cqe);
                    table.rqns[cqe.rss_hash() as usize % table.rqns.len()]
                }
                _ => tir.inline_rqn(),
            };
            if let Some(rq) = self.rqs.get_mut(rqn) {
                rq.take_frame(nic, &headers, cqe);
            }
        }
    }

    /// Fails the queues that complete to a failed queue.
    pub(super) fn fail_with_cq(&mut self, nic: &mut Nic, cqn: u32) {
        for sq in self.sqs.values_mut().filter(|sq| sq.is_ready() && sq.context.cqn() == cqn) {
            sq.fail_with_event(nic, format_args!("its CQ {cqn:#x} has failed"));
        }
        for rq in self.rqs.values_mut().filter(|rq| rq.is_ready() && rq.context.cqn() == cqn) {
            rq.fail_with_event(nic, format_args!("its CQ {cqn:#x} has failed"));
        }
    }

    /// Flushes what has been posted to a receive queue since it failed.
    pub(super) fn flush_failed(&mut self, nic: &mut Nic, QueueId(rqn): QueueId) {
        if let Some(rq) = self.rqs.get_mut(rqn) {
            rq.listed.failed = false;
            rq.flush(nic);
        }
    }
}

fn complete(nic: &mut Nic, cqn: u32, cqe: Cqe, frame: &[u8]) {
    if is_discovery(frame) { nic.complete_uncounted(cqn, cqe) } else { nic.complete_with_checks(cqn, &cqe) }
}

/// Reports a queue's failure that no completion can carry.
fn raise_failure(nic: &mut Nic, queue_type: QueueType, number: u32, why: fmt::Arguments<'_>) {
    let kind = EventType::WQ_CATAS_ERROR;
    let queue = if queue_type == QueueType::SQ { Queue::Sq(number) } else { Queue::Rq(number) };
    nic.signals.report(Diagnostic::new(DiagnosticKind::QueueFailed(kind), why).on(queue));
    nic.raise(*Eqe::new().set_kind(kind).set_queue_type(queue_type.0).set_queue_number(number));
}
