//! The transport engine: it hands doorbells, packets, the wire and the time to the queue pairs that want them.

mod agenda;
mod completer;
mod datagram;
mod egress;
mod in_flight;
mod packet;
mod qp;
mod receives;
mod replies;
mod requester;
mod responder;
mod route;
mod send_queue;
mod short_message;
mod xrc;

use hwmodel::context::{QpState, ServiceType};
use hwmodel::eqe::EventType;
use hwmodel::roce::{Bth, EthernetHeader, GENERAL_SERVICES_QPN};
use hwmodel::{Layout, Qpn};

use self::agenda::{Agenda, Timer};
use self::egress::Egress;
use self::packet::Envelope;
use self::qp::Surroundings;
pub(crate) use self::qp::{QueuePair, Receives};
pub(crate) use self::replies::LOG_MAX_FETCHES;
use self::requester::Turn;
use self::route::PLAIN_HEADERS;
use self::send_queue::WqeBuffer;
pub(crate) use self::send_queue::{LOG_MAX_MESSAGE, SendRing};
use crate::nic::{Nic, Table, log_limit};
use crate::wire::{FrameQueue, Wire};

/// Packets sent in one call, so that a long message does not keep its caller from receiving.
const TRANSMIT_BUDGET: usize = 64;
/// Timers are looked at no more often than this, in nanoseconds, plus [`SCAN_COST`] for each one.
const SCAN_INTERVAL: u64 = 10_000;
const SCAN_COST: u64 = 200;
/// How often an otherwise idle function looks for receives posted to failed queue pairs, in nanoseconds.
const FLUSH_INTERVAL: u64 = 100_000_000;

pub(crate) struct Engine {
    pub(crate) qps: Table<QueuePair>,
    /// The queue pair that was last made to take the datagrams for number 1. It may be gone.
    pub(crate) general_services: Qpn,
    agenda: Agenda,
    loopback: FrameQueue,
    /// Last acknowledgements of queue pairs that have been stopped.
    farewells: FrameQueue,
    next_scan: u64,
    next_flush: u64,
    wqe: WqeBuffer,
}

impl Engine {
    pub(crate) fn new(salt: u32) -> Self {
        Self {
            qps: Table::new(24, log_limit::QPS, salt),
            general_services: Qpn::default(),
            agenda: Agenda::default(),
            loopback: FrameQueue::default(),
            farewells: FrameQueue::default(),
            next_scan: 0,
            next_flush: 0,
            wqe: WqeBuffer::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn ring(&mut self, nic: &mut Nic, uar: u32, qpn: Qpn) {
        match self.qps.get_mut(qpn.0).filter(|qp| qp.uar == uar) {
            Some(qp) => qp.ring(&mut Surroundings { nic, agenda: &mut self.agenda }),
            None => nic.signals.explain(format_args!("UAR {uar:#x} has no QP {qpn} to ring")),
        }
    }

    /// Whether [`transmit`](Self::transmit) has anything to do.
    #[inline(always)]
    pub(crate) fn has_output(&self, nic: &Nic) -> bool {
        !self.agenda.runnable.is_empty() || !self.farewells.is_empty() || !nic.failed_cqs.is_empty()
    }

    /// Gives each waiting queue pair one turn on the wire, and returns the number of packets sent.
    #[inline]
    pub(crate) fn transmit<W: Wire>(&mut self, nic: &mut Nic, wire: &mut W) -> usize {
        if !self.farewells.is_empty() || !nic.failed_cqs.is_empty() {
            self.tidy_up(nic, wire);
        }
        let mut budget = TRANSMIT_BUDGET;
        loop {
            let egress = &mut Egress { wire, loopback: &mut self.loopback, budget };
            let around = &mut Surroundings { nic, agenda: &mut self.agenda };
            for _ in 0..around.agenda.runnable.len() {
                let Some(qp) = around.agenda.runnable.pop_front().and_then(|qpn| self.qps.get_mut(qpn.0))
                else {
                    continue;
                };
                qp.listed.runnable = false;
                around.nic.memory.iommu.serving = qp.qpn;
                let replies = if qp.responder.replies.is_empty() {
                    Turn::Done
                } else {
                    qp.send_replies(around, egress)
                };
                let requests = if qp.requester.has_work() {
                    qp.send_requests(around, egress, &mut self.wqe)
                } else {
                    Turn::Done
                };
                if requests == Turn::Again || replies == Turn::Again {
                    qp.wake(around.agenda);
                }
                if egress.budget == 0 {
                    break;
                }
            }
            budget = egress.budget;
            if self.loopback.is_empty() {
                return TRANSMIT_BUDGET - budget;
            }
            self.receive_loopback(nic);
        }
    }

    #[inline(never)]
    fn receive_loopback(&mut self, nic: &mut Nic) {
        while let Some(frame) = self.loopback.pop() {
            self.deliver(nic, &frame, true);
            self.loopback.recycle(frame);
        }
    }

    #[cold]
    fn tidy_up(&mut self, nic: &mut Nic, wire: &mut impl Wire) {
        while let Some(frame) = self.farewells.pop() {
            if let Some(room) = wire.reserve(EthernetHeader::from_prefix(&frame).destination(), frame.len()) {
                room.copy_from_slice(&frame);
                wire.send();
            }
        }
        while let Some(cqn) = nic.failed_cqs.pop() {
            for qp in self.qps.values_mut().filter(|qp| qp.state != QpState::RST) {
                if [qp.context.cqn_snd(), qp.context.cqn_rcv()].contains(&cqn) {
                    let around = &mut Surroundings { nic, agenda: &mut self.agenda };
                    qp.fail_with_event(
                        around,
                        EventType::WQ_CATAS_ERROR,
                        format_args!("its CQ {cqn:#x} has failed"),
                    );
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn receive(&mut self, nic: &mut Nic, frame: &[u8]) {
        self.deliver(nic, frame, false);
    }

    #[inline(never)]
    fn deliver(&mut self, nic: &mut Nic, frame: &[u8], looped: bool) {
        match self.dispatch(nic, frame, looped) {
            Some(()) => nic.port.counters.received.count(frame.len()),
            None => nic.port.counters.dropped.count(frame.len()),
        }
    }

    #[inline(always)]
    fn dispatch(&mut self, nic: &mut Nic, frame: &[u8], looped: bool) -> Option<()> {
        if let Some(bth) = frame.get(PLAIN_HEADERS..).and_then(<[u8]>::first_chunk)
            && let Some(qp) = self.qps.get_mut(Bth(*bth).dest_qpn().0)
            && let Some(packet) = qp.route.recognise(frame)
            && qp.hears(packet) & nic.port.is_up()
        {
            qp.take_packet(&mut Surroundings { nic, agenda: &mut self.agenda }, packet, &mut self.wqe);
            return Some(());
        }
        self.dispatch_any(nic, frame, looped)
    }

    #[inline(never)]
    fn dispatch_any(&mut self, nic: &mut Nic, frame: &[u8], looped: bool) -> Option<()> {
        if crate::frame::has_wrong_icrc(frame) {
            nic.port.counters.bad_icrc += 1;
            return None;
        }
        let (envelope, packet) = Envelope::open(frame)?;
        if !looped && (!nic.port.is_up() || envelope.ethernet.destination() != nic.port.mac) {
            return None;
        }
        let number = packet.bth().dest_qpn();
        let qpn = if number == GENERAL_SERVICES_QPN { self.general_services } else { number };
        let qp = self.qps.get_mut(qpn.0).filter(|qp| qp.number_on_wire() == number && qp.hears(packet))?;
        let around = &mut Surroundings { nic, agenda: &mut self.agenda };
        if qp.service == ServiceType::UD {
            around.nic.memory.iommu.serving = qp.qpn;
            return qp.take_datagram(around, &envelope, packet).then_some(());
        }
        let from_peer =
            if looped { qp.route.looped } else { qp.route.is_source_of(&envelope, &around.nic.port) };
        (from_peer && qp.is_connected()).then(|| match qp.service {
            ServiceType::XRC if !packet.is_response() => qp.take_xrc_request(around, packet),
            _ => qp.take_packet(around, packet, &mut self.wqe),
        })
    }

    /// Moves a queue pair to the error or reset state. What it has received is acknowledged first.
    pub(crate) fn stop(&mut self, nic: &mut Nic, qpn: Qpn, state: QpState) {
        let Some(qp) = self.qps.get_mut(qpn.0) else { return };
        let around = &mut Surroundings { nic, agenda: &mut self.agenda };
        qp.settle_replies(around.agenda);
        qp.send_replies(
            around,
            &mut Egress { wire: &mut self.farewells, loopback: &mut self.loopback, budget: 1 },
        );
        if state == QpState::ERR {
            qp.fail(around)
        } else {
            qp.reset()
        }
        self.receive_loopback(nic);
    }

    /// Runs the timers against `nic.now`.
    pub(crate) fn tick(&mut self, nic: &mut Nic) {
        let now = nic.now;
        if now < self.next_scan {
            return;
        }
        if now >= self.agenda.earliest {
            self.scan_timers(nic);
        }
        self.next_flush = now + FLUSH_INTERVAL;
        for _ in 0..self.agenda.failed.len() {
            let Some(qp) = self.agenda.failed.pop_front().and_then(|qpn| self.qps.get_mut(qpn.0)) else {
                continue;
            };
            qp.listed.failed = qp.state == QpState::ERR;
            if qp.listed.failed {
                qp.flush_receives(nic);
                self.agenda.failed.push_back(qp.qpn);
            }
        }
        self.next_scan =
            now + SCAN_INTERVAL + SCAN_COST * (self.agenda.timed.len() + self.agenda.failed.len()) as u64;
    }

    fn scan_timers(&mut self, nic: &mut Nic) {
        let (now, mut earliest) = (nic.now, u64::MAX);
        let mut timed = std::mem::take(&mut self.agenda.timed);
        let around = &mut Surroundings { nic, agenda: &mut self.agenda };
        timed.retain(|qpn| {
            let Some(qp) = self.qps.get_mut(qpn.0) else { return false };
            if qp.responder.replies.timer.expires(now, &mut earliest) {
                qp.hasten_ack(around.agenda);
            }
            while qp.requester.timer.expires(now, &mut earliest) {
                qp.requester_timer_expired(around);
            }
            qp.listed.timed = qp.requester.timer != Timer::Off || qp.responder.replies.timer != Timer::Off;
            qp.listed.timed
        });
        self.agenda.timed = timed;
        self.agenda.earliest = earliest;
    }

    /// When [`tick`](Self::tick) next has something to do.
    pub(crate) fn next_deadline(&self) -> Option<u64> {
        let timers = (!self.agenda.timed.is_empty()).then_some(self.agenda.earliest);
        let flush = (!self.agenda.failed.is_empty()).then_some(self.next_flush);
        timers.into_iter().chain(flush).min().map(|deadline| deadline.max(self.next_scan))
    }
}
