//! The requester's side of what comes back: acknowledgements, read data, retries and send completions.

use std::fmt;

use hwmodel::context::{QpState, ServiceType};
use hwmodel::cqe::{Cqe, CqeOpcode, Syndrome};
use hwmodel::roce::{AckKind, Aeth, NakCode, Operation, rnr_delay};
use hwmodel::uar::RECORD_SEND;
use hwmodel::wqe::SendOpcode;
use hwmodel::{Mkey, Psn};

use super::packet::{Packet, take};
use super::qp::{Context, QueuePair};
use super::requester::Message;
use super::send_queue::{WqeBuffer, WqeError, blocks, fetches};
use crate::device::timers::Timer;
use crate::device::{Diagnostic, DiagnosticKind, Nic};

/// The RNR retry count that means for ever.
const RNR_RETRY_FOR_EVER: u8 = 7;

impl QueuePair {
    #[inline(never)]
    pub(super) fn take_response(&mut self, cx: &mut Context<'_>, packet: Packet<'_>, buffer: &mut WqeBuffer) {
        let (psn, operation, mut body) = (packet.bth().psn(), packet.bth().operation(), packet.body);
        let unacked = self.requester.unacked;
        if self.requester.in_flight.back().is_none_or(|last| psn.since(unacked) >= last.end().since(unacked))
        {
            return;
        }
        let aeth = if operation == Operation::RDMA_READ_RESPONSE_MIDDLE {
            Some(Aeth::new())
        } else {
            take(&mut body)
        };
        let Some(aeth) = aeth else { return };

        // Every response acknowledges what came before it, and an ACK also its own packet.
        let is_ack = operation == Operation::ACKNOWLEDGE && aeth.kind() == AckKind::ACK;
        let upto = if is_ack { psn.plus(1) } else { psn };
        self.acknowledge_before(cx, upto);
        if self.state != QpState::RTS {
            return;
        }
        if self.requester.unacked != upto {
            // A read or an atomic before it is still without its answer.
            self.counters(cx.nic).implied_naks += 1;
            self.retry_after_loss(cx);
        } else if operation != Operation::ACKNOWLEDGE {
            self.take_fetched(cx, operation, body, buffer);
        } else if !is_ack {
            self.take_nak(cx, aeth);
        }
    }

    /// Completes the messages that end at or before `upto`, stopping at any that still lacks its data.
    #[inline]
    pub(super) fn acknowledge_before(&mut self, cx: &mut Context<'_>, upto: Psn) {
        let mut unacked = self.requester.unacked;
        while let Some(&message) = self.requester.in_flight.front()
            && !fetches(message.opcode)
        {
            if upto.since(unacked) < message.end().since(unacked) {
                unacked = upto;
                break;
            }
            unacked = message.end();
            self.retire(cx.nic, &message);
        }
        if unacked != self.requester.unacked {
            self.advance_to(cx, unacked);
        }
    }

    #[inline(always)]
    fn retire(&mut self, nic: &mut Nic, message: &Message) {
        self.requester.in_flight.pop_front();
        if message.signalled {
            let mut cqe = self.stamp(nic, *Cqe::new().set_opcode(CqeOpcode::REQ), message.index);
            nic.complete(
                self.context.cqn_snd(),
                *cqe.set_send_opcode(message.opcode).set_byte_cnt(message.len),
            );
        }
    }

    /// Notes that the peer has everything before `unacked`.
    #[inline]
    fn advance_to(&mut self, cx: &mut Context<'_>, unacked: Psn) {
        let requester = &mut self.requester;
        requester.unacked = unacked;
        (requester.retrying, requester.rnr_wait, requester.retries, requester.rnr_retries) =
            (false, false, 0, 0);
        // A late answer can overtake a retry.
        if requester.psn.is_before(unacked) {
            requester.psn = unacked;
        }
        requester.unsent = requester.unsent.min(requester.in_flight.len());
        if requester.in_flight.is_empty() {
            requester.timer = Timer::Off;
        } else {
            self.restart_timeout(cx.scheduler);
        }
        if self.requester.has_work() {
            self.wake(cx.scheduler);
            if self.requester.broken.is_some() {
                self.report_broken_wqe(cx);
            }
        }
    }

    /// Takes the next packet of a read's data, or an atomic's result.
    fn take_fetched(
        &mut self,
        cx: &mut Context<'_>,
        operation: Operation,
        data: &[u8],
        buffer: &mut WqeBuffer,
    ) {
        let Some(&message) = self.requester.in_flight.front() else { return };
        let psn = self.requester.unacked;
        let skip = psn.since(message.first) << self.log_mtu;
        let is_read = message.opcode == SendOpcode::RDMA_READ;
        if !fetches(message.opcode)
            || is_read == (operation == Operation::ATOMIC_ACKNOWLEDGE)
            || data.len() != (message.len - skip).min(1 << self.log_mtu) as usize
        {
            let why = format_args!("the peer answered with {operation} and {} bytes", data.len());
            return self.fail_oldest(cx, Syndrome::BAD_RESP_ERR, why, None);
        }
        let old_value = data.first_chunk().map(|&word| u64::from_be_bytes(word).to_ne_bytes());
        let data = match &old_value {
            Some(word) if !is_read && cx.nic.host_endian_atomics => word,
            _ => data,
        };
        let memory = &cx.nic.memory;
        let stored = self
            .sends
            .fetch(&memory.iommu, (self.qpn, self.service), message.index, buffer)
            .and_then(|wqe| memory.scatter(self.pd, wqe.data, skip.into(), data).map_err(WqeError::from));
        if let Err(error) = stored {
            return self.fail_oldest(cx, error.syndrome(), format_args!("{error}"), error.key());
        }
        if psn.plus(1) == message.end() {
            self.requester.fetching -= 1;
            self.retire(cx.nic, &message);
        }
        self.advance_to(cx, psn.plus(1));
    }

    #[cold]
    fn take_nak(&mut self, cx: &mut Context<'_>, aeth: Aeth) {
        let syndrome = match (aeth.kind(), NakCode(aeth.code())) {
            (AckKind::RNR_NAK, _) => return self.wait_for_receiver(cx, aeth.code()),
            (AckKind::NAK, NakCode::PSN_ERROR) => {
                self.counters(cx.nic).sequence_naks += 1;
                return self.retry_after_loss(cx);
            }
            (AckKind::NAK, NakCode::INVALID_REQUEST) => Syndrome::REMOTE_INVAL_REQ_ERR,
            (AckKind::NAK, NakCode::REMOTE_ACCESS_ERROR) => Syndrome::REMOTE_ACCESS_ERR,
            (AckKind::NAK, NakCode::REMOTE_OPERATIONAL_ERROR) => Syndrome::REMOTE_OP_ERR,
            _ => Syndrome::BAD_RESP_ERR,
        };
        self.fail_oldest(cx, syndrome, format_args!("the peer refused it; its own log says why"), None);
    }

    fn wait_for_receiver(&mut self, cx: &mut Context<'_>, delay_code: u8) {
        if self.requester.rnr_wait {
            return;
        }
        self.counters(cx.nic).rnr_naks += 1;
        if self.context.rnr_retry() != RNR_RETRY_FOR_EVER {
            if self.requester.rnr_retries == self.context.rnr_retry() {
                let why =
                    format_args!("the peer had no receive posted in {} tries", self.context.rnr_retry() + 1);
                return self.fail_oldest(cx, Syndrome::RNR_RETRY_EXC_ERR, why, None);
            }
            self.requester.rnr_retries += 1;
        }
        self.rewind();
        (self.requester.rnr_wait, self.requester.retries) = (true, 0);
        self.requester.timer = Timer::Starting(rnr_delay(delay_code).as_nanos() as u64);
        self.start_timer(cx.scheduler);
    }

    /// Many responses can show the same loss, and only the first is acted on.
    fn retry_after_loss(&mut self, cx: &mut Context<'_>) {
        if !self.requester.retrying {
            self.retry(cx);
        }
    }

    pub(super) fn time_out(&mut self, cx: &mut Context<'_>) {
        self.counters(cx.nic).timeouts += 1;
        self.retry(cx);
    }

    fn retry(&mut self, cx: &mut Context<'_>) {
        if self.requester.retries == self.context.retry_count() {
            let (qpn, mac, tries) = (self.bth.dest_qpn(), self.route.mac, self.requester.retries + 1);
            let why = format_args!(
                "QP {qpn} at {mac} did not answer in {tries} tries; is it alive, and on this fabric?"
            );
            return self.fail_oldest(cx, Syndrome::TRANSPORT_RETRY_EXC_ERR, why, None);
        }
        self.requester.retries += 1;
        self.rewind();
        self.restart_timeout(cx.scheduler);
        self.wake(cx.scheduler);
    }

    fn rewind(&mut self) {
        let requester = &mut self.requester;
        (requester.psn, requester.unsent, requester.retrying) =
            (requester.unacked, requester.in_flight.len(), true);
        (requester.held_back, requester.asked_at) = (true, None);
    }

    /// Fails the WQE that could not be sent, once it is the oldest.
    #[cold]
    pub(super) fn report_broken_wqe(&mut self, cx: &mut Context<'_>) {
        if self.requester.in_flight.is_empty()
            && let Some(error) = self.requester.broken.take()
        {
            self.fail_oldest(cx, error.syndrome(), format_args!("{error}"), error.key());
        }
    }

    #[cold]
    fn fail_oldest(
        &mut self,
        cx: &mut Context<'_>,
        syndrome: Syndrome,
        why: fmt::Arguments<'_>,
        key: Option<Mkey>,
    ) {
        let mut diagnostic = Diagnostic::new(DiagnosticKind::SendFailed(syndrome), why).with_key(key);
        diagnostic.request = Some(self.requester.oldest());
        self.report(cx.nic, diagnostic);
        self.counters(cx.nic).failed_sends += 1;
        self.abandon_messages();
        self.complete_next_with(cx.nic, syndrome);
        if self.reliable || self.service == ServiceType::REG_UMR {
            self.fail(cx);
        } else {
            self.state = QpState::SQER;
            self.flush_sends(cx.nic);
        }
    }

    /// Turns the messages in flight back into WQEs that have not been started.
    fn abandon_messages(&mut self) {
        let requester = &mut self.requester;
        requester.next = requester.oldest();
        requester.in_flight.truncate(0);
        (requester.unsent, requester.fetching, requester.broken, requester.timer) = (0, 0, None, Timer::Off);
        requester.unacked = requester.psn;
    }

    fn complete_next_with(&mut self, nic: &mut Nic, syndrome: Syndrome) {
        let index = self.requester.next;
        let control = self.sends.control(&nic.memory.iommu, index);
        let mut cqe = self.error_cqe(nic, CqeOpcode::REQ_ERR, index, syndrome);
        nic.complete(self.context.cqn_snd(), *cqe.set_send_opcode(control.opcode()));
        self.requester.next =
            index.wrapping_add(blocks(control).min(self.requester.posted.wrapping_sub(index)));
    }

    /// Completes every posted WQE, signalled or not, with a flush error.
    #[cold]
    pub(super) fn flush_sends(&mut self, nic: &mut Nic) {
        self.abandon_messages();
        if let Ok(posted) = self.sends.dbrec.load_counter(&nic.memory.iommu, RECORD_SEND)
            && u32::from((posted as u16).wrapping_sub(self.requester.next)) <= self.sends.size
        {
            self.requester.posted = posted as u16;
        }
        while self.requester.next != self.requester.posted {
            self.complete_next_with(nic, Syndrome::WR_FLUSH_ERR);
        }
    }
}
