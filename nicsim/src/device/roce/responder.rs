//! The receiving half of a connected queue pair: checking and carrying out requests.

use std::fmt;

use hwmodel::context::{QpState, ServiceType};
use hwmodel::cqe::{Cqe, CqeOpcode, Syndrome};
use hwmodel::eqe::EventType;
use hwmodel::roce::{AckKind, AtomicEth, NakCode, Operation, Reth};
use hwmodel::{Mkey, Psn};

use super::packet::{Packet, take, take_immediate};
use super::qp::{Context, QueuePair};
use super::replies::Replies;
use super::send_queue::LOG_MAX_MESSAGE;
use crate::device::{Access, AccessError, Diagnostic, DiagnosticKind, ListError, Nic, ReceiveError, Rights};

/// The message that is arriving.
#[derive(Clone, Copy, Debug, Default)]
enum Arriving {
    #[default]
    Nothing,
    Send,
    Write(Reth),
}

#[derive(Debug, Default)]
pub(super) struct Responder {
    pub(super) expected: Psn,
    /// Messages completed, which acknowledgements report.
    pub(super) messages: u32,
    arriving: Arriving,
    /// Bytes of the arriving message so far.
    received: u32,
    /// The counter of a receive WQE that has been taken and not completed. Its scatter list is in `list`.
    pub(super) held: Option<u16>,
    pub(super) list: Box<[u8]>,
    /// The protection domain of the keys in `list`.
    pub(super) list_pd: u32,
    /// A NAK has gone out for `expected`, and later packets are dropped in silence.
    nak_sent: bool,
    /// A request has arrived while the queue pair was only ready to receive.
    established: bool,
    pub(super) replies: Replies,
}

impl Responder {
    pub(super) fn new(list_bytes: usize, list_pd: u32) -> Self {
        Self { list: vec![0; list_bytes].into(), list_pd, ..Self::default() }
    }
}

/// Why a request was not carried out.
#[derive(Debug)]
pub(super) enum RequestError {
    Invalid(&'static str),
    Access(AccessError),
    Queue(ReceiveError),
    Buffer(ListError),
}

impl From<AccessError> for RequestError {
    fn from(error: AccessError) -> Self {
        Self::Access(error)
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(what) => f.write_str(what),
            Self::Access(error) => error.fmt(f),
            Self::Queue(error) => error.fmt(f),
            Self::Buffer(error) => error.fmt(f),
        }
    }
}

const TRUNCATED: RequestError = RequestError::Invalid("the packet is too short for its headers");

/// Where a packet of a send or a write stands in its message.
#[derive(Clone, Copy)]
struct Position {
    first: bool,
    last: bool,
    immediate: bool,
    /// What stands in the place of immediate data is a key to invalidate.
    invalidates: bool,
}

impl Position {
    /// From the distance between a packet's opcode and that of a first packet.
    #[inline(always)]
    fn new(distance: u8) -> Self {
        Self {
            first: matches!(distance, 0 | 4 | 5),
            last: distance >= 2,
            immediate: matches!(distance, 3 | 5),
            invalidates: false,
        }
    }
}

impl QueuePair {
    #[inline(always)]
    pub(super) fn take_request(&mut self, cx: &mut Context<'_>, packet: Packet<'_>) {
        if self.state == QpState::RTR && !std::mem::replace(&mut self.responder.established, true) {
            std::hint::cold_path();
            cx.nic.raise_for_queue(EventType::COMM_EST, self.qpn.0);
        }
        let psn = packet.bth().psn();
        if psn != self.responder.expected && !self.accept_out_of_order(cx, packet) {
            return;
        }
        match packet.bth().operation() {
            Operation::SEND_ONLY => self.take_lone_send(cx, packet),
            Operation::RDMA_WRITE_ONLY => self.take_lone_write(cx, packet),
            Operation(code) if code < Operation::RDMA_READ_REQUEST.0 => self.take_any_data(cx, packet),
            _ => self.take_rare_request(cx, packet),
        }
    }

    // Three copies of `take_data`, so that the commonest opcodes get code with nothing else in it.
    #[inline(never)]
    fn take_lone_send(&mut self, cx: &mut Context<'_>, packet: Packet<'_>) {
        self.take_data(cx, packet, Operation::SEND_ONLY);
    }

    #[inline(never)]
    fn take_lone_write(&mut self, cx: &mut Context<'_>, packet: Packet<'_>) {
        self.take_data(cx, packet, Operation::RDMA_WRITE_ONLY);
    }

    #[inline(never)]
    fn take_any_data(&mut self, cx: &mut Context<'_>, packet: Packet<'_>) {
        self.take_data(cx, packet, packet.bth().operation());
    }

    #[inline(always)]
    fn take_data(&mut self, cx: &mut Context<'_>, packet: Packet<'_>, Operation(code): Operation) {
        let outcome = match code.checked_sub(Operation::RDMA_WRITE_FIRST.0) {
            None => self.take_send(cx.nic, packet, Position::new(code)),
            Some(distance) => self.take_write(cx.nic, packet, Position::new(distance)),
        };
        self.conclude_data(cx, packet, outcome);
    }

    #[inline(never)]
    fn take_rare_request(&mut self, cx: &mut Context<'_>, packet: Packet<'_>) {
        let first = match packet.bth().operation() {
            Operation::SEND_ONLY_WITH_INVALIDATE if self.reliable => true,
            Operation::SEND_LAST_WITH_INVALIDATE if self.reliable => false,
            _ => return self.take_fetch(cx, packet),
        };
        let position = Position { first, last: true, immediate: true, invalidates: true };
        let outcome = self.take_send(cx.nic, packet, position);
        self.conclude_data(cx, packet, outcome);
    }

    #[inline(always)]
    fn conclude_data(&mut self, cx: &mut Context<'_>, packet: Packet<'_>, outcome: Result<(), RequestError>) {
        match outcome {
            Ok(()) => {
                (self.responder.expected, self.responder.nak_sent) = (packet.bth().psn().plus(1), false);
                if self.reliable {
                    self.queue_ack(cx.scheduler, packet.bth().ack_request());
                }
            }
            Err(error) => self.refuse(cx, packet, error),
        }
    }

    /// Deals with a duplicate, or a packet after a gap, and says whether to carry it out all the same.
    #[cold]
    fn accept_out_of_order(&mut self, cx: &mut Context<'_>, packet: Packet<'_>) -> bool {
        let (psn, expected) = (packet.bth().psn(), self.responder.expected);
        if self.service == ServiceType::UC {
            // The message that was arriving is lost. Only a first packet will pass the checks now.
            self.counters(cx.nic).out_of_sequence += 1;
            self.responder.arriving = Arriving::Nothing;
            return true;
        }
        if psn.is_before(expected) {
            self.counters(cx.nic).duplicates += 1;
            self.answer_again(cx.scheduler, packet);
        } else if !std::mem::replace(&mut self.responder.nak_sent, true) {
            self.counters(cx.nic).out_of_sequence += 1;
            self.queue_nak(cx.scheduler, AckKind::NAK, NakCode::PSN_ERROR.0);
        }
        false
    }

    /// Takes the immediate data off a packet, and checks the length of the payload that remains.
    #[inline(always)]
    fn split_payload<'a>(
        &self,
        mut body: &'a [u8],
        position: Position,
    ) -> Result<(u32, &'a [u8]), RequestError> {
        let immediate = if position.immediate { take_immediate(&mut body).ok_or(TRUNCATED)? } else { 0 };
        let mtu = 1 << self.log_mtu;
        if body.len() > mtu || (!position.last && body.len() != mtu) {
            return Err(RequestError::Invalid(
                "its payload does not suit the path MTU; both sides must set the same",
            ));
        }
        Ok((immediate, body))
    }

    #[inline(always)]
    fn take_send(
        &mut self,
        nic: &mut Nic,
        packet: Packet<'_>,
        position: Position,
    ) -> Result<(), RequestError> {
        let (immediate, payload) = self.split_payload(packet.body, position)?;
        let skip = match (position.first, self.responder.arriving) {
            (true, Arriving::Nothing) => 0,
            (false, Arriving::Send) if self.responder.received < 1 << LOG_MAX_MESSAGE => {
                self.responder.received
            }
            _ => return Err(RequestError::Invalid("it does not continue the message before it")),
        };
        self.hold_receive(nic)?;
        self.fill_receive(nic, skip, payload)?;
        let received = skip + payload.len() as u32;
        if position.last {
            let opcode = if position.invalidates {
                nic.memory.invalidate(self.pd, Mkey(immediate))?;
                CqeOpcode::RESP_SEND_INV
            } else if position.immediate {
                CqeOpcode::RESP_SEND_IMM
            } else {
                CqeOpcode::RESP_SEND
            };
            self.complete_receive(
                nic,
                packet,
                *Cqe::new().set_opcode(opcode).set_byte_cnt(received).set_immediate(immediate),
            );
            self.finish_message();
        } else {
            (self.responder.arriving, self.responder.received) = (Arriving::Send, received);
        }
        Ok(())
    }

    #[inline(always)]
    fn take_write(
        &mut self,
        nic: &mut Nic,
        packet: Packet<'_>,
        position: Position,
    ) -> Result<(), RequestError> {
        let mut body = packet.body;
        let (target, skip) = match (position.first, self.responder.arriving) {
            (true, Arriving::Nothing) => (take::<Reth>(&mut body).ok_or(TRUNCATED)?, 0),
            (false, Arriving::Write(target)) => (target, self.responder.received),
            _ => return Err(RequestError::Invalid("it does not continue the message before it")),
        };
        if !self.context.rwe() {
            return Err(RequestError::Invalid("the queue pair does not allow remote writes"));
        }
        let (immediate, payload) = self.split_payload(body, position)?;
        let (remaining, len) = (target.length() - skip, payload.len() as u32);
        if len > remaining || position.last != (len == remaining) {
            return Err(RequestError::Invalid("its payload disagrees with the length in the RDMA header"));
        }
        if position.immediate {
            self.hold_receive(nic)?;
        }
        // The key is checked for all that remains, so a write that would overrun changes nothing. An empty write
        // needs no key.
        if remaining > 0 {
            let (address, len) = (target.vaddr().wrapping_add(skip.into()), remaining.into());
            let access =
                Access { pd: self.pd, key: target.rkey(), address, len, rights: Rights::REMOTE_WRITE };
            nic.memory.write(access, payload, position.last)?;
        }
        if position.last {
            if position.immediate {
                let mut cqe = *Cqe::new().set_opcode(CqeOpcode::RESP_WR_IMM).set_byte_cnt(target.length());
                self.complete_receive(nic, packet, *cqe.set_immediate(immediate));
            }
            self.counters(nic).writes += 1;
            self.finish_message();
        } else {
            (self.responder.arriving, self.responder.received) = (Arriving::Write(target), skip + len);
        }
        Ok(())
    }

    /// Takes a read or an atomic.
    #[inline(always)]
    fn take_fetch(&mut self, cx: &mut Context<'_>, packet: Packet<'_>) {
        let outcome = match packet.bth().operation() {
            _ if !self.reliable => Err(RequestError::Invalid("this transport has no such opcode")),
            _ if !matches!(self.responder.arriving, Arriving::Nothing) => {
                Err(RequestError::Invalid("it interrupts the message before it"))
            }
            _ if self.responder.replies.fetches_pending() >= 1 << self.context.log_rra_max() => {
                Err(RequestError::Invalid(
                    "the peer has more reads and atomics in flight than log_rra_max allows",
                ))
            }
            Operation::RDMA_READ_REQUEST => self.take_read(cx.nic, packet),
            Operation::COMPARE_SWAP | Operation::FETCH_ADD => self.take_atomic(cx.nic, packet),
            _ => Err(RequestError::Invalid("this transport has no such opcode")),
        };
        match outcome {
            Ok(packets) => {
                (self.responder.expected, self.responder.nak_sent) =
                    (packet.bth().psn().plus(packets), false);
                self.finish_message();
                self.wake(cx.scheduler);
            }
            Err(error) => self.refuse(cx, packet, error),
        }
    }

    fn take_read(&mut self, nic: &mut Nic, packet: Packet<'_>) -> Result<u32, RequestError> {
        let source: Reth = take(&mut &*packet.body).ok_or(TRUNCATED)?;
        if !self.context.rre() {
            return Err(RequestError::Invalid("the queue pair does not allow remote reads"));
        }
        if source.length() > 1 << LOG_MAX_MESSAGE {
            return Err(RequestError::Invalid("it is longer than the longest message"));
        }
        if source.length() > 0 {
            let (key, address, len) = (source.rkey(), source.vaddr(), source.length().into());
            nic.memory.check(Access { pd: self.pd, key, address, len, rights: Rights::REMOTE_READ })?;
        }
        self.counters(nic).reads += 1;
        self.responder.replies.queue_read(packet.bth().psn(), source, self.pd);
        Ok(self.packets(source.length()))
    }

    fn take_atomic(&mut self, nic: &mut Nic, packet: Packet<'_>) -> Result<u32, RequestError> {
        let request: AtomicEth = take(&mut &*packet.body).ok_or(TRUNCATED)?;
        if !self.context.rae() {
            return Err(RequestError::Invalid("the queue pair does not allow atomics"));
        }
        if !request.vaddr().is_multiple_of(8) {
            return Err(RequestError::Invalid("an atomic's address must be a multiple of 8"));
        }
        let (key, address) = (request.rkey(), request.vaddr());
        let access = Access { pd: self.pd, key, address, len: 8, rights: Rights::ATOMIC };
        let change = |old: u64| match packet.bth().operation() {
            Operation::FETCH_ADD => old.wrapping_add(request.swap_data()),
            _ if old == request.compare_data() => request.swap_data(),
            _ => old,
        };
        let old = nic.memory.update(access, change)?;
        self.counters(nic).atomics += 1;
        self.responder.replies.queue_atomic(packet.bth().psn(), old);
        Ok(1)
    }

    #[inline(always)]
    fn finish_message(&mut self) {
        self.responder.arriving = Arriving::Nothing;
        self.responder.messages = self.responder.messages.wrapping_add(1);
    }

    /// Tells whom the transport's rules say must be told.
    #[cold]
    pub(super) fn refuse(&mut self, cx: &mut Context<'_>, packet: Packet<'_>, error: RequestError) {
        let reliable = self.reliable;
        let (operation, psn) = (packet.bth().operation(), packet.bth().psn());
        let why = format_args!("refused {operation} with PSN {psn}: {error}");
        let key = match &error {
            RequestError::Access(error) | RequestError::Buffer(ListError::Access(error)) => error.key(),
            _ => None,
        };
        let (code, outcome) = match error {
            RequestError::Queue(ReceiveError::Empty) => {
                self.counters(cx.nic).out_of_buffer += 1;
                if reliable {
                    self.responder.nak_sent = true;
                    self.queue_nak(cx.scheduler, AckKind::RNR_NAK, self.context.min_rnr_nak());
                } else {
                    self.responder.arriving = Arriving::Nothing;
                }
                return;
            }
            RequestError::Invalid(_) | RequestError::Access(_) if !reliable => {
                // The rest of a message that lost a packet is expected, and needs no explaining.
                if matches!(error, RequestError::Access(_)) {
                    self.report(cx.nic, Diagnostic::new(DiagnosticKind::RequestRefused, why).with_key(key));
                }
                self.responder.arriving = Arriving::Nothing;
                return;
            }
            RequestError::Invalid(_) => (NakCode::INVALID_REQUEST, Err(EventType::WQ_INVAL_REQ_ERROR)),
            RequestError::Access(_) => (NakCode::REMOTE_ACCESS_ERROR, Err(EventType::WQ_ACCESS_ERROR)),
            RequestError::Queue(_) => (NakCode::REMOTE_OPERATIONAL_ERROR, Err(EventType::WQ_CATAS_ERROR)),
            RequestError::Buffer(ListError::TooShort(_)) => {
                (NakCode::INVALID_REQUEST, Ok(Syndrome::LOCAL_LENGTH_ERR))
            }
            RequestError::Buffer(ListError::Access(_)) => {
                (NakCode::REMOTE_OPERATIONAL_ERROR, Ok(Syndrome::LOCAL_PROT_ERR))
            }
        };
        if reliable {
            self.queue_nak(cx.scheduler, AckKind::NAK, code.0);
        }
        match outcome {
            Ok(syndrome) => {
                self.report(cx.nic, Diagnostic::new(DiagnosticKind::RequestRefused, why).with_key(key));
                self.counters(cx.nic).failed_receives += 1;
                self.fail_held_receive(cx.nic, syndrome);
                self.fail(cx);
            }
            Err(event) => self.fail_with_event(cx, event, why, key),
        }
    }
}
