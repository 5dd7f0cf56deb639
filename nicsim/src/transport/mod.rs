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
mod scheduler;
mod send_queue;
mod short_message;
mod timeout;
mod xrc;

use hwmodel::Qpn;
use hwmodel::context::{QpState, ServiceType};
use hwmodel::eqe::EventType;
use hwmodel::roce::{Bth, GENERAL_SERVICES_QPN};

use self::agenda::{Agenda, Timer};
use self::egress::Egress;
use self::packet::Envelope;
use self::qp::Surroundings;
pub(crate) use self::qp::{QueuePair, Receives};
pub(crate) use self::replies::LOG_MAX_FETCHES;
use self::route::PLAIN_HEADERS;
use self::send_queue::WqeBuffer;
pub(crate) use self::send_queue::{LOG_MAX_MESSAGE, SendRing};
use crate::nic::{Nic, Table, log_limit};
use crate::probe::Probe;
use crate::wire::{FrameQueue, Wire};

/// Timers are looked at no more often than this, in nanoseconds, plus [`SCAN_COST`] for each one.
const SCAN_INTERVAL: u64 = 10_000;
const SCAN_COST: u64 = 200;
/// How often an otherwise idle function looks for receives posted to failed queue pairs, in nanoseconds.
const FLUSH_INTERVAL: u64 = 100_000_000;
/// Failed queue pairs that one tick looks at. With more of them, the interval grows by [`SCAN_INTERVAL`] for each.
const FLUSH_BATCH: usize = 32;
/// Between batches. It leaves the model free for commands, which would otherwise each wait for a batch.
const FLUSH_PAUSE: u64 = 200_000;

pub(crate) struct Engine {
    pub(crate) qps: Table<QueuePair>,
    /// The queue pair that was last made to take the datagrams for number 1. It may be gone.
    pub(crate) general_services: Qpn,
    agenda: Agenda,
    loopback: FrameQueue,
    /// Frames that no queue pair waits to send: the last acknowledgement of one that was stopped, and answers to probes.
    urgent: FrameQueue,
    next_scan: u64,
    next_flush: u64,
    /// Failed queue pairs that are still to be looked at in this pass.
    unflushed: usize,
    wqe: WqeBuffer,
}

impl Engine {
    pub(crate) fn new(salt: u32) -> Self {
        Self {
            qps: Table::new(24, log_limit::QPS, salt),
            general_services: Qpn::default(),
            agenda: Agenda::default(),
            loopback: FrameQueue::default(),
            urgent: FrameQueue::default(),
            next_scan: 0,
            next_flush: 0,
            unflushed: 0,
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
        !self.agenda.runnable.is_empty() || !self.agenda.blocked.is_empty() || self.is_untidy(nic)
    }

    #[inline(always)]
    fn is_untidy(&self, nic: &Nic) -> bool {
        !self.urgent.is_empty() | !self.agenda.overdue.is_empty() | !nic.failed_cqs.is_empty()
    }

    /// Gives waiting queue pairs a turn on the wire, and returns the number of packets sent.
    #[inline]
    pub(crate) fn transmit<W: Wire>(&mut self, nic: &mut Nic, wire: &mut W) -> usize {
        if self.is_untidy(nic) {
            self.tidy_up(nic, wire);
        }
        let unblocked = if self.agenda.blocked.is_empty() { 0 } else { self.serve_blocked(nic, wire) };
        unblocked + self.serve_runnable(nic, wire)
    }

    #[inline(never)]
    fn receive_loopback(&mut self, nic: &mut Nic) {
        while let Some(frame) = self.loopback.pop() {
            self.deliver(nic, &frame, true);
            self.loopback.recycle(frame);
        }
    }

    fn send_urgent(&mut self, wire: &mut impl Wire) {
        while let Some(frame) = self.urgent.pop() {
            wire.enqueue(&frame);
        }
    }

    #[cold]
    fn tidy_up(&mut self, nic: &mut Nic, wire: &mut impl Wire) {
        self.send_urgent(wire);
        self.judge_overdue(nic, wire);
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
            None => self.take_other(nic, frame, looped),
        }
    }

    #[cold]
    fn take_other(&mut self, nic: &mut Nic, frame: &[u8], looped: bool) {
        match Probe::parse(frame) {
            Some(probe) => self.take_probe(nic, probe, frame, looped),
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
        qp.send_replies(around, &mut Egress::new(&mut self.urgent, &mut self.loopback, 1));
        // It may stand in line for a peer that it will no longer have.
        qp.listed.runnable = false;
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
        self.flush_failed(nic);
        self.next_scan = now + SCAN_INTERVAL + SCAN_COST * self.agenda.timed.len() as u64;
    }

    fn flush_failed(&mut self, nic: &mut Nic) {
        let count = self.agenda.failed.len();
        let left = if self.unflushed == 0 { count } else { self.unflushed };
        self.unflushed = left.saturating_sub(FLUSH_BATCH);
        let rest = FLUSH_INTERVAL + SCAN_INTERVAL * count as u64;
        self.next_flush = nic.now + if self.unflushed == 0 { rest } else { FLUSH_PAUSE };
        for _ in self.unflushed..left {
            let Some(qp) = self.agenda.failed.pop_front().and_then(|qpn| self.qps.get_mut(qpn.0)) else {
                continue;
            };
            qp.listed.failed = qp.state == QpState::ERR;
            if qp.listed.failed {
                qp.flush_receives(nic);
                self.agenda.failed.push_back(qp.qpn);
            }
        }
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
