//! The sending half of a queue pair: from WQEs to request packets.

use hwmodel::Layout;
use hwmodel::Psn;
use hwmodel::context::{QpState, Qpc, ServiceType};
use hwmodel::eqe::EventType;
use hwmodel::roce::{AtomicEth, IMMEDIATE_BYTES, Operation, Reth, XrcEth, ack_timeout};
use hwmodel::uar::RECORD_SEND;
use hwmodel::wqe::{CTRL_CQ_UPDATE, CTRL_FENCE, CTRL_KERNEL_FENCE, CTRL_SOLICITED, SendOpcode};

use super::egress::{Egress, Unsent};
use super::in_flight::InFlight;
use super::qp::{Context, QueuePair};
use super::send_queue::{Wqe, WqeBuffer, WqeError, blocks, fetches, is_local};
use crate::device::scheduler::{Scheduler, TxStatus};
use crate::device::timers::Timer;
use crate::device::{Diagnostic, DiagnosticKind, Nic, Rights};
use crate::port::Port;

/// Packets that may be unacknowledged. It bounds what one loss makes the requester send again.
const WINDOW: u32 = 1024;
/// An acknowledgement is asked for at least this often, in packets.
const ACK_INTERVAL: u32 = 128;
/// With a timeout shorter than this, in nanoseconds, a responder's unprompted acknowledgement may come too late.
const SHORT_TIMEOUT: u64 = 16_000_000;

/// A WQE that has its sequence numbers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub(super) first: Psn,
    pub(super) packets: u32,
    pub(super) len: u32,
    pub(super) index: u16,
    pub(super) opcode: SendOpcode,
    pub(super) signalled: bool,
}

impl Message {
    #[inline(always)]
    pub(super) fn end(&self) -> Psn {
        self.first.plus(self.packets)
    }
}

#[derive(Debug, Default)]
pub(super) struct Requester {
    /// The doorbell record when it was last read.
    pub(super) posted: u16,
    /// The index of the first WQE that is not yet a message.
    pub(super) next: u16,
    /// Messages that have not completed, oldest first.
    pub(super) in_flight: InFlight<Message>,
    /// How many of the newest messages still have packets to send.
    pub(super) unsent: usize,
    /// The next packet to send.
    pub(super) psn: Psn,
    /// The oldest packet that has not been acknowledged.
    pub(super) unacked: Psn,
    /// Reads and atomics in flight.
    pub(super) fetching: u32,
    since_ack_request: u32,
    /// What is wrong with the WQE at `next`. It is reported once those before it have completed.
    pub(super) broken: Option<WqeError>,
    /// The acknowledgement timeout, or during `rnr_wait` the RNR delay.
    pub(super) timer: Timer,
    /// What `timer` starts as.
    pub(super) timeout: Timer,
    pub(super) rnr_wait: bool,
    /// Packets wait for their turn at the port, so `timer` starts again when they go.
    pub(super) held_back: bool,
    /// When the peer was sent the first and the last of the probes that it has not yet answered.
    pub(super) asked_at: Option<(u64, u64)>,
    /// Packets are being sent again, and nothing has been acknowledged since.
    pub(super) retrying: bool,
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
    acks_every_message: bool,
}

impl Requester {
    pub(super) fn start(&mut self, context: &Qpc, reliable: bool) {
        (self.psn, self.unacked) = (context.next_send_psn(), context.next_send_psn());
        let timeout =
            ack_timeout(context.primary_address_path().ack_timeout()).map(|wait| wait.as_nanos() as u64);
        self.timeout = timeout.filter(|_| reliable).map_or(Timer::Off, Timer::Starting);
        self.acks_every_message = timeout.is_some_and(|nanos| nanos < SHORT_TIMEOUT);
    }

    /// The index of the oldest WQE that has not completed.
    #[inline(always)]
    pub(super) fn oldest(&self) -> u16 {
        self.in_flight.front().map_or(self.next, |message| message.index)
    }

    /// Whether the next packet should ask for an acknowledgement. `ends` is the message that it ends, if any.
    #[inline(always)]
    pub(super) fn wants_ack(&self, ends: Option<&Message>, port: &impl Port) -> bool {
        let awaited =
            ends.is_some_and(|message| message.signalled | self.acks_every_message | port.window().is_some());
        awaited
            | self.retrying
            | (self.since_ack_request >= port.window().map_or(ACK_INTERVAL, |window| window / 4))
    }

    #[inline(always)]
    pub(super) fn window_is_full(&self, port: &impl Port) -> bool {
        self.psn.since(self.unacked) >= port.window().unwrap_or(WINDOW)
    }

    #[inline(always)]
    pub(super) fn count_packet(&mut self, ack_request: bool) {
        self.psn = self.psn.plus(1);
        self.since_ack_request = if ack_request { 0 } else { self.since_ack_request.wrapping_add(1) };
    }

    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.unsent > 0 || self.next != self.posted
    }
}

impl QueuePair {
    /// Reads the doorbell record.
    #[inline(always)]
    pub(super) fn ring(&mut self, cx: &mut Context<'_>, wqe: u16) {
        match self.state {
            QpState::RTS => {}
            QpState::ERR | QpState::SQER => return self.flush_sends(cx.nic),
            state => {
                return self.report(
                    cx.nic,
                    Diagnostic::new(
                        DiagnosticKind::IgnoredWrite,
                        format_args!("a doorbell in state {state} is ignored"),
                    ),
                );
            }
        }
        let catastrophe = EventType::WQ_CATAS_ERROR;
        match self.sends.dbrec.load_counter(&cx.nic.memory.iommu, RECORD_SEND) {
            Ok(posted) => {
                let (used, size) = ((posted as u16).wrapping_sub(self.requester.oldest()), self.sends.size);
                if u32::from(used) > size || used < self.requester.next.wrapping_sub(self.requester.oldest())
                {
                    let why = format_args!("the record counts {used} send blocks in a queue of {size}");
                    return self.fail_with_event(cx, catastrophe, why, None);
                }
                self.requester.posted =
                    self.sends.rung(&cx.nic.memory, wqe, self.requester.posted..posted as u16);
                self.wake(cx.scheduler);
            }
            Err(fault) => self.fail_with_event(cx, catastrophe, format_args!("{fault}"), None),
        }
    }

    #[inline(never)]
    pub(super) fn send_requests<P: Port>(
        &mut self,
        cx: &mut Context<'_>,
        egress: &mut Egress<'_, P>,
        buffer: &mut WqeBuffer,
    ) -> TxStatus {
        if self.state != QpState::RTS || self.requester.rnr_wait {
            return TxStatus::Done;
        }
        while self.requester.has_work() {
            if self.send_short_message(cx, egress) {
                continue;
            }
            match self.send_message(cx, egress, buffer) {
                Ok(true) => {}
                Ok(false) => break,
                Err(Unsent::Later) => return TxStatus::Again,
                Err(Unsent::Failed(error)) => {
                    self.break_at_unsent(cx, error);
                    break;
                }
            }
        }
        TxStatus::Done
    }

    /// Sends the rest of one message. `Ok(false)` means that it must wait for the peer.
    #[inline(never)]
    fn send_message<P: Port>(
        &mut self,
        cx: &mut Context<'_>,
        egress: &mut Egress<'_, P>,
        buffer: &mut WqeBuffer,
    ) -> Result<bool, Unsent<WqeError>> {
        let Requester { in_flight, unsent, next, broken, .. } = &self.requester;
        let resumed = in_flight.get(in_flight.len() - unsent).copied();
        if resumed.is_none() && broken.is_some() {
            return Ok(false);
        }
        let index = resumed.map_or(*next, |message| message.index);
        let iommu = &cx.nic.memory.iommu;
        let wqe = self.sends.fetch(iommu, (self.qpn, self.service), index, buffer).map_err(Unsent::Failed)?;
        let message = match resumed {
            Some(message) => message,
            None if self.must_wait(&wqe) || self.requester.window_is_full(egress.port) => return Ok(false),
            None => self.admit(cx, &wqe).map_err(Unsent::Failed)?,
        };
        if self.service == ServiceType::UD && message.packets > 0 {
            self.send_datagram(cx.nic, egress, &wqe)?;
        }
        while self.requester.psn != message.end() {
            if self.reliable && self.requester.window_is_full(egress.port) {
                return Ok(false);
            }
            if fetches(message.opcode) {
                // A read that goes in parts has one out at a time, since it counts as one against the peer's limit.
                if self.requester.psn != message.first && self.requester.psn != self.requester.unacked {
                    return Ok(false);
                }
                self.send_fetch(cx.nic, egress, &wqe, &message)?;
            } else {
                self.send_data(cx.nic, egress, &wqe, &message)?;
            }
        }
        self.requester.unsent -= 1;
        if !self.reliable || message.packets == 0 {
            self.acknowledge_before(cx, message.end());
        }
        Ok(true)
    }

    #[inline(always)]
    fn must_wait(&self, wqe: &Wqe<'_>) -> bool {
        let (opcode, Requester { fetching, in_flight, .. }) = (wqe.control.opcode(), &self.requester);
        (*fetching > 0 && wqe.control.fm_ce_se() & (CTRL_FENCE | CTRL_KERNEL_FENCE) != 0)
            || (fetches(opcode) && *fetching >= 1 << self.context.log_sra_max())
            || (is_local(opcode) && !in_flight.is_empty())
    }

    /// Gives the WQE at `next` its sequence numbers.
    #[inline(always)]
    fn admit(&mut self, cx: &mut Context<'_>, wqe: &Wqe<'_>) -> Result<Message, WqeError> {
        let (opcode, index) = (wqe.control.opcode(), self.requester.next);
        if blocks(wqe.control) > self.requester.posted.wrapping_sub(index) {
            return Err(WqeError::Malformed("it reaches past the doorbell record"));
        }
        let packets = if is_local(opcode) { 0 } else { self.packets(wqe.len) };
        if opcode == SendOpcode::UMR {
            wqe.change_key(&mut cx.nic.memory, &self.context)?;
        }
        if packets > 1 || fetches(opcode) {
            self.check_long_message(cx.nic, wqe)?;
        }
        let signalled = wqe.control.fm_ce_se() & CTRL_CQ_UPDATE != 0;
        let message = Message { first: self.requester.psn, packets, len: wqe.len, index, opcode, signalled };
        self.track(cx.scheduler, message, blocks(wqe.control));
        self.requester.unsent = 1;
        self.requester.fetching += u32::from(fetches(opcode));
        Ok(message)
    }

    /// Puts the WQE at `next` in flight.
    #[inline(always)]
    pub(super) fn track(&mut self, scheduler: &mut Scheduler, message: Message, blocks: u16) {
        if self.requester.in_flight.is_empty() {
            self.restart_timeout(scheduler);
        }
        self.requester.in_flight.push_back(message);
        self.requester.next = message.index.wrapping_add(blocks);
    }

    /// Checks what would otherwise go wrong only after the peer had acted on part of the message.
    #[inline(never)]
    fn check_long_message(&self, nic: &Nic, wqe: &Wqe<'_>) -> Result<(), WqeError> {
        let opcode = wqe.control.opcode();
        if self.service == ServiceType::UD {
            return Err(WqeError::TooLong { len: wqe.len.into(), limit: 1 << self.log_mtu });
        }
        if matches!(opcode, SendOpcode::ATOMIC_CS | SendOpcode::ATOMIC_FA) && wqe.len != 8 {
            return Err(WqeError::Malformed("an atomic's buffer must be 8 bytes long"));
        }
        let rights = if fetches(opcode) { Rights::LOCAL_WRITE } else { Rights::LOCAL_READ };
        Ok(nic.memory.check_list(self.pd, wqe.data, rights)?)
    }

    #[inline(always)]
    pub(super) fn restart_timeout(&mut self, scheduler: &mut Scheduler) {
        self.requester.timer = self.requester.timeout;
        if self.requester.timer != Timer::Off {
            self.start_timer(scheduler);
        }
    }

    /// Sends the next packet of a send or a write.
    #[inline(always)]
    fn send_data<P: Port>(
        &mut self,
        nic: &mut Nic,
        egress: &mut Egress<'_, P>,
        wqe: &Wqe<'_>,
        message: &Message,
    ) -> Result<(), Unsent<WqeError>> {
        let psn = self.requester.psn;
        let number = psn.since(message.first);
        let (first, last) = (number == 0, number + 1 == message.packets);
        let writes = matches!(message.opcode, SendOpcode::RDMA_WRITE | SendOpcode::RDMA_WRITE_IMM);
        // A key to invalidate travels as immediate data does.
        let immediate = last && !matches!(message.opcode, SendOpcode::SEND | SendOpcode::RDMA_WRITE);

        // Sends and writes both run first, middle, last, last with immediate, only, only with immediate.
        let position = if last { 2 + 2 * u8::from(first) + u8::from(immediate) } else { u8::from(!first) };
        let base = if writes { Operation::RDMA_WRITE_FIRST } else { Operation::SEND_FIRST };
        let operation = if last && message.opcode == SendOpcode::SEND_INVAL {
            Operation(Operation::SEND_LAST_WITH_INVALIDATE.0 + u8::from(first))
        } else {
            Operation(base.0 + position)
        };
        let ack_request = self.reliable && self.requester.wants_ack(last.then_some(message), egress.port);
        let mut bth = self.header(operation, psn);
        bth.1.set_ack_request(ack_request);
        bth.1.set_solicited(last && (immediate || !writes) && wqe.control.fm_ce_se() & CTRL_SOLICITED != 0);

        let skip = number << self.log_mtu;
        let payload_len = (message.len - skip).min(1 << self.log_mtu) as usize;
        let reth_len = if writes && first { Reth::SIZE } else { 0 };
        let headers_len = reth_len + if immediate { IMMEDIATE_BYTES } else { 0 };
        egress.emit(
            &mut nic.vport,
            &self.route,
            bth,
            xrc_len(wqe) + headers_len + payload_len,
            #[inline(always)]
            |body| {
                let body = after_xrc_header(wqe, body);
                wqe.payload(&nic.memory, self.pd, skip, &mut body[headers_len..])?;
                if reth_len != 0 {
                    body[..Reth::SIZE].copy_from_slice(&reth(wqe, message, 0).0);
                }
                if immediate {
                    body[reth_len..][..IMMEDIATE_BYTES].copy_from_slice(&wqe.control.imm().to_be_bytes());
                }
                Ok(())
            },
        )?;
        self.requester.count_packet(ack_request);
        Ok(())
    }

    /// Sends an atomic, or a request for what is still missing of a read, or for as much as the window holds.
    #[inline(never)]
    fn send_fetch<P: Port>(
        &mut self,
        nic: &mut Nic,
        egress: &mut Egress<'_, P>,
        wqe: &Wqe<'_>,
        message: &Message,
    ) -> Result<(), Unsent<WqeError>> {
        let psn = self.requester.psn;
        let done = psn.since(message.first);
        let mut read = reth(wqe, message, done << self.log_mtu);
        // Nothing else paces a read's data. Parts end at fixed places, so that a retry stays inside its original.
        let part = egress.port.window().map_or(u32::MAX, |window| window - done % window);
        let packets = part.min(message.packets - done);
        read.set_length(read.length().min(packets << self.log_mtu));
        let mut atomic = *AtomicEth::new().set_vaddr(read.vaddr()).set_rkey(read.rkey());
        atomic.set_swap_data(wqe.atomic().swap_add()).set_compare_data(wqe.atomic().compare());
        let (operation, header) = match message.opcode {
            SendOpcode::ATOMIC_CS => (Operation::COMPARE_SWAP, atomic.as_bytes()),
            SendOpcode::ATOMIC_FA => (Operation::FETCH_ADD, atomic.as_bytes()),
            _ => (Operation::RDMA_READ_REQUEST, read.as_bytes()),
        };
        let mut bth = self.header(operation, psn);
        bth.1.set_ack_request(true);
        egress.emit(&mut nic.vport, &self.route, bth, xrc_len(wqe) + header.len(), |body| {
            after_xrc_header(wqe, body).copy_from_slice(header);
            Ok(())
        })?;
        self.requester.psn = psn.plus(packets);
        Ok(())
    }

    /// Stops at the first WQE that has packets to send, because of `error`.
    #[cold]
    fn break_at_unsent(&mut self, cx: &mut Context<'_>, error: WqeError) {
        let requester = &mut self.requester;
        let sent = requester.in_flight.len() - std::mem::take(&mut requester.unsent);
        if let Some(message) = requester.in_flight.get(sent) {
            requester.next = message.index;
        }
        requester.in_flight.truncate(sent);
        requester.fetching =
            requester.in_flight.iter().filter(|message| fetches(message.opcode)).count() as u32;
        requester.broken = Some(error);
        self.report_broken_wqe(cx);
    }
}

#[inline(always)]
fn xrc_len(wqe: &Wqe<'_>) -> usize {
    wqe.xrc_header().map_or(0, |_| XrcEth::SIZE)
}

/// Writes the header that an XRC request starts with, and returns the rest of the packet.
#[inline(always)]
fn after_xrc_header<'a>(wqe: &Wqe<'_>, body: &'a mut [u8]) -> &'a mut [u8] {
    let Some(header) = wqe.xrc_header() else { return body };
    let (start, rest) = body.split_at_mut(XrcEth::SIZE);
    start.copy_from_slice(&header.0);
    rest
}

/// The RDMA header for what follows the first `skip` bytes of a message.
#[inline(always)]
fn reth(wqe: &Wqe<'_>, message: &Message, skip: u32) -> Reth {
    let remote = wqe.remote();
    *Reth::new()
        .set_vaddr(remote.raddr().wrapping_add(skip.into()))
        .set_rkey(remote.rkey())
        .set_length(message.len - skip)
}
