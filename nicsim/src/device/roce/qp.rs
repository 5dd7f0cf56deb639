//! A queue pair: what its two halves share, and how it changes state.

use std::fmt;

use hwmodel::context::{QpState, Qpc, ServiceType};
use hwmodel::cqe::{Cqe, CqeOpcode, ErrorCqe, Syndrome};
use hwmodel::eqe::EventType;
use hwmodel::roce::{Bth, DEFAULT_PKEY, Operation, Transport, XRC_TRANSPORT};
use hwmodel::{Mkey, Psn, Qpn};

use super::packet::Packet;
use super::requester::Requester;
use super::responder::Responder;
use super::route::Route;
use super::send_queue::{SendRing, WqeBuffer};
use crate::device::scheduler::{Listed, QueueId, Scheduler};
use crate::device::{Diagnostic, DiagnosticKind, Nic, Queue, QueueCounters, ReceiveRing};

/// Where a queue pair's receives come from.
#[derive(Debug)]
pub(crate) enum Receives {
    Own(ReceiveRing),
    Shared(u32),
    None,
}

pub(crate) struct QueuePair {
    pub(super) qpn: Qpn,
    pub(super) state: QpState,
    pub(super) service: ServiceType,
    pub(super) reliable: bool,
    /// In an XRC target, this and the next two are those of the queue that the latest request named.
    pub(super) pd: u32,
    pub(super) receive_cq: u32,
    /// What completions carry in `srqn_uidx`.
    pub(super) cqe_tag: u32,
    pub(super) uar: u32,
    pub(super) log_mtu: u8,
    pub(super) listed: Listed,
    /// The base transport header, but for what changes from packet to packet.
    pub(super) bth: Bth,
    pub(super) route: Route,
    pub(super) sends: SendRing,
    pub(super) receives: Receives,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// The attributes that commands have set.
    pub(crate) context: Qpc,
}

/// The device outside a queue pair.
pub(super) struct Context<'a> {
    pub(super) nic: &'a mut Nic,
    pub(super) scheduler: &'a mut Scheduler,
}

impl QueuePair {
    pub(crate) fn new(
        nic: &Nic,
        qpn: Qpn,
        context: Qpc,
        cqe_tag: u32,
        sends: SendRing,
        receives: Receives,
    ) -> Self {
        let (list_bytes, list_pd) = match &receives {
            Receives::Own(ring) => Some((ring.stride(), context.pd())),
            Receives::Shared(srqn) => nic.srqs.get(*srqn).map(|srq| (srq.list_bytes(), srq.pd)),
            Receives::None => None,
        }
        .unwrap_or_default();
        let (service, transport) = match context.st() {
            ServiceType::RC => (ServiceType::RC, Transport::RC),
            ServiceType::UC => (ServiceType::UC, Transport::UC),
            ServiceType::XRC => (ServiceType::XRC, Transport(XRC_TRANSPORT)),
            ServiceType::UD | ServiceType::QP1 => (ServiceType::UD, Transport::UD),
            // No packet is for these.
            other => (other, Transport::UD),
        };
        Self {
            qpn,
            state: QpState::RST,
            service,
            reliable: matches!(service, ServiceType::RC | ServiceType::XRC),
            pd: context.pd(),
            receive_cq: context.cqn_rcv(),
            uar: context.uar_page(),
            cqe_tag,
            log_mtu: 12,
            listed: Listed::default(),
            bth: *Bth::new().set_transport(transport).set_migrated(true).set_pkey(DEFAULT_PKEY),
            route: Route::nowhere(&nic.vport),
            sends,
            receives,
            requester: Requester::default(),
            responder: Responder::new(list_bytes, list_pd),
            context,
        }
    }

    #[inline(always)]
    pub(super) fn id(&self) -> QueueId {
        QueueId(self.qpn.0)
    }

    pub(crate) fn state(&self) -> QpState {
        self.state
    }

    pub(super) fn is_connected(&self) -> bool {
        self.bth.transport() != Transport::UD
    }

    /// The context as QUERY_QP reports it.
    pub(crate) fn query(&self) -> Qpc {
        let mut context = self.context;
        context
            .set_state(self.state)
            .set_next_rcv_psn(self.responder.expected)
            .set_rmsn(self.responder.messages);
        context.set_next_send_psn(self.requester.psn).set_last_acked_psn(self.requester.unacked.previous());
        if let Receives::Own(ring) = &self.receives {
            context.set_hw_rq_counter(ring.taken().into());
        }
        *context.set_hw_sq_wqebb_counter(self.requester.next)
    }

    /// Moves forward to `state` with new attributes, or changes nothing and says what is wrong with the path.
    pub(crate) fn advance(&mut self, nic: &Nic, state: QpState, context: Qpc) -> Result<(), &'static str> {
        match (self.state, state) {
            (QpState::INIT, QpState::RTR) => {
                let mtu = context.mtu().bytes().ok_or("the path MTU is not one of the five sizes")?;
                if self.is_connected() {
                    // XRC packets are never recognised early, as they have one more header to take off.
                    let route =
                        if self.service == ServiceType::XRC { Route::from_path } else { Route::to_peer };
                    self.route = route(&nic.vport, &context.primary_address_path())?;
                    self.bth.set_dest_qpn(context.remote_qpn());
                }
                self.log_mtu = mtu.ilog2() as u8;
                self.responder.expected = context.next_rcv_psn();
            }
            (QpState::RTR, QpState::RTS) => self.requester.start(&context, self.reliable),
            _ => {}
        }
        (self.state, self.context) = (state, context);
        Ok(())
    }

    /// Forgets all work, without completions.
    pub(super) fn reset(&mut self) {
        self.state = QpState::RST;
        self.requester = Requester::default();
        self.responder = Responder::new(self.responder.list.len(), self.responder.list_pd);
        if let Receives::Own(ring) = &mut self.receives {
            ring.reset();
        }
    }

    /// Moves to the error state, and flushes both queues.
    #[cold]
    pub(super) fn fail(&mut self, cx: &mut Context<'_>) {
        if std::mem::replace(&mut self.state, QpState::ERR) == QpState::ERR {
            return;
        }
        self.flush_sends(cx.nic);
        self.flush_receives(cx.nic);
        match self.receives {
            Receives::Shared(_) => cx.nic.raise_for_queue(EventType::SRQ_LAST_WQE, self.qpn.0),
            Receives::Own(_) if !self.listed.failed => {
                self.listed.failed = true;
                cx.scheduler.timers.failed.push_back(self.id());
            }
            _ => {}
        }
    }

    /// Fails for a reason that no completion can carry.
    #[cold]
    pub(super) fn fail_with_event(
        &mut self,
        cx: &mut Context<'_>,
        event: EventType,
        why: fmt::Arguments<'_>,
        key: Option<Mkey>,
    ) {
        if self.state != QpState::ERR {
            self.report(cx.nic, Diagnostic::new(DiagnosticKind::QueueFailed(event), why).with_key(key));
            cx.nic.raise_for_queue(event, self.qpn.0);
            self.fail(cx);
        }
    }

    #[cold]
    pub(super) fn report(&self, nic: &mut Nic, diagnostic: Diagnostic) {
        nic.signals.report(diagnostic.on(Queue::Qp(self.qpn)));
    }

    /// Whether the queue pair is in a state, of a transport and in a partition to take this packet.
    #[inline(always)]
    pub(super) fn accepts(&self, packet: Packet<'_>) -> bool {
        let bth = packet.bth();
        // A full member of the default partition accepts its limited members too.
        matches!(self.state, QpState::RTR | QpState::RTS | QpState::SQER)
            & (bth.transport() == self.bth.transport())
            & (bth.version() == 0)
            & (bth.pkey() | 0x8000 == DEFAULT_PKEY)
    }

    /// Takes a packet from a connected queue pair's peer.
    #[inline(always)]
    pub(super) fn take_packet(&mut self, cx: &mut Context<'_>, packet: Packet<'_>, buffer: &mut WqeBuffer) {
        cx.nic.memory.iommu.serving = self.qpn;
        if packet.is_response() && self.reliable {
            self.take_response(cx, packet, buffer);
        } else {
            self.take_request(cx, packet);
        }
    }

    /// Asks for a turn at the port.
    #[inline(always)]
    pub(super) fn wake(&mut self, scheduler: &mut Scheduler) {
        scheduler.wake(self.id(), &mut self.listed);
    }

    /// Asks for the time, after one of the timers has been set starting.
    #[inline(always)]
    pub(super) fn start_timer(&mut self, scheduler: &mut Scheduler) {
        scheduler.start_timer(self.id(), &mut self.listed);
    }

    #[inline(always)]
    pub(super) fn counters<'a>(&self, nic: &'a mut Nic) -> &'a mut QueueCounters {
        &mut nic.counters[usize::from(self.context.counter_set_id())]
    }

    /// A packet's base transport header, as its fixed and its varying fields.
    #[inline(always)]
    pub(super) fn header(&self, operation: Operation, psn: Psn) -> (&Bth, Bth) {
        (&self.bth, *Bth::new().set_operation(operation).set_psn(psn))
    }

    /// Packets in a message of `len` bytes.
    #[inline(always)]
    pub(super) fn packets(&self, len: u32) -> u32 {
        (len.saturating_sub(1) >> self.log_mtu) + 1
    }

    /// Adds to a completion what says whose it is, and when.
    #[inline(always)]
    pub(super) fn stamp(&self, nic: &Nic, mut cqe: Cqe, counter: u16) -> Cqe {
        cqe.set_srqn_uidx(self.cqe_tag).set_timestamp(nic.timestamp).set_qpn(self.qpn);
        *cqe.set_wqe_counter(counter)
    }

    pub(super) fn error_cqe(&self, nic: &Nic, opcode: CqeOpcode, counter: u16, syndrome: Syndrome) -> Cqe {
        let plain = *self.stamp(nic, *Cqe::new().set_opcode(opcode), counter).set_timestamp(0);
        // The vendor's codes are not documented. These two are the ones that cards' logs commonly show.
        let vendor = match syndrome {
            Syndrome::TRANSPORT_RETRY_EXC_ERR => 0x81,
            Syndrome::WR_FLUSH_ERR => 0xf9,
            _ => 0,
        };
        Cqe(ErrorCqe(plain.0).set_syndrome(syndrome).set_vendor_err_synd(vendor).0)
    }
}
