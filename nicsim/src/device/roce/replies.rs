//! What a reliable responder owes its peer: read data, atomic results, and acknowledgements after them.

use std::collections::VecDeque;
use std::convert::Infallible;

use hwmodel::eqe::EventType;
use hwmodel::roce::{AckKind, Aeth, NO_CREDIT_COUNT, NakCode, Operation, Reth};
use hwmodel::{Layout, Psn};

use super::egress::{Burst, Sink, Unsent};
use super::packet::{Packet, take};
use super::qp::{QueuePair, header};
use crate::device::scheduler::Scheduler;
use crate::device::scheduler::TxStatus;
use crate::device::timers::Timer;
use crate::device::{Access, AccessError, Nic, Rights};

/// The most reads and atomics that can be in flight each way, as a logarithm.
pub(crate) const LOG_MAX_FETCHES: u8 = 4;
/// How long a packet that did not ask for an acknowledgement waits for one, in nanoseconds.
const UNASKED_ACK_DELAY: u64 = 250_000;

#[derive(Clone, Copy, Debug)]
enum Content {
    /// What remains of a read, and whether any of it has been sent.
    Read {
        source: Reth,
        pd: u32,
        started: bool,
    },
    Atomic(u64),
}

#[derive(Clone, Copy, Debug)]
struct Answer {
    psn: Psn,
    content: Content,
    /// It answers a duplicate, and does not count against the peer's allowance.
    repeat: bool,
}

#[derive(Debug, Default)]
pub(super) struct Replies {
    answers: VecDeque<Answer>,
    /// The latest atomics' results, so that a duplicate is answered and not carried out again.
    results: VecDeque<(Psn, u64)>,
    /// An acknowledgement to send as soon as the answers have gone.
    pending: Option<(AckKind, u8, Psn)>,
    /// Runs while packets have arrived that nothing has acknowledged.
    pub(super) timer: Timer,
    /// Answers had the last turn at the port, so requests that are held back have the next.
    pub(super) went_last: bool,
}

impl Replies {
    pub(super) fn fetches_pending(&self) -> usize {
        self.answers.iter().filter(|answer| !answer.repeat).count()
    }

    /// Queues the answer to a new request, which also acknowledges everything before it.
    fn queue(&mut self, psn: Psn, content: Content) {
        self.answers.push_back(Answer { psn, content, repeat: false });
        (self.pending, self.timer) = (None, Timer::Off);
    }

    pub(super) fn queue_read(&mut self, psn: Psn, source: Reth, pd: u32) {
        self.queue(psn, Content::Read { source, pd, started: false });
    }

    pub(super) fn queue_atomic(&mut self, psn: Psn, old: u64) {
        if self.results.len() == 1 << LOG_MAX_FETCHES {
            self.results.pop_front();
        }
        self.results.push_back((psn, old));
        self.queue(psn, Content::Atomic(old));
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.pending.is_none() && self.answers.is_empty()
    }
}

impl QueuePair {
    /// Acknowledges everything that has been carried out: in this turn if asked, and otherwise soon.
    #[inline(always)]
    pub(super) fn queue_ack(&mut self, scheduler: &mut Scheduler, asked: bool) {
        let replies = &mut self.responder.replies;
        if asked || replies.pending.is_some() {
            replies.pending = Some((AckKind::ACK, NO_CREDIT_COUNT, self.responder.expected.previous()));
            replies.timer = Timer::Off;
            self.wake(scheduler);
        } else if replies.timer == Timer::Off {
            replies.timer = Timer::Starting(UNASKED_ACK_DELAY);
            self.start_timer(scheduler);
        }
    }

    /// Acknowledges now, unless a NAK is waiting, which says more.
    pub(super) fn ack_now(&mut self, scheduler: &mut Scheduler) {
        if self.responder.replies.pending.is_none() {
            self.queue_ack(scheduler, true);
        }
    }

    /// Refuses the packet that is expected next.
    pub(super) fn queue_nak(&mut self, scheduler: &mut Scheduler, kind: AckKind, code: u8) {
        self.responder.replies.pending = Some((kind, code, self.responder.expected));
        self.responder.replies.timer = Timer::Off;
        self.wake(scheduler);
    }

    /// Answers a duplicate request without carrying it out again. A read is read again.
    pub(super) fn answer_again(&mut self, scheduler: &mut Scheduler, packet: Packet<'_>) {
        let psn = packet.bth().psn();
        let content = match packet.bth().operation() {
            Operation::RDMA_READ_REQUEST => take::<Reth>(&mut packet.body())
                .filter(|source| {
                    self.context.rre() && self.packets(source.length()) <= self.responder.expected.since(psn)
                })
                .map(|source| Content::Read { source, pd: self.pd, started: false }),
            Operation::COMPARE_SWAP | Operation::FETCH_ADD => {
                let mut results = self.responder.replies.results.iter().rev();
                results.find(|(known, _)| *known == psn).map(|&(_, old)| Content::Atomic(old))
            }
            _ => return self.ack_now(scheduler),
        };
        let Some(content) = content else { return };
        // The requester has gone back to this packet, and will ask again for all that follow it.
        let answers = &mut self.responder.replies.answers;
        answers.retain(|answer| answer.psn.is_before(psn));
        if answers.len() < 2 << LOG_MAX_FETCHES {
            answers.push_back(Answer { psn, content, repeat: true });
            self.wake(scheduler);
        }
    }

    /// Stops reading memory for the peer, and keeps only the acknowledgement that it is owed.
    pub(super) fn settle_replies(&mut self, scheduler: &mut Scheduler) {
        if self.responder.replies.timer != Timer::Off {
            self.ack_now(scheduler);
        }
        self.responder.replies.answers.clear();
    }

    #[inline(never)]
    pub(super) fn send_replies(&mut self, nic: &mut Nic, burst: &mut Burst<'_, impl Sink>) -> TxStatus {
        let replies = &self.responder.replies;
        if !replies.answers.is_empty() && replies.went_last && self.requester.held_back {
            return TxStatus::Again;
        }
        while let Some(&answer) = self.responder.replies.answers.front() {
            match self.send_answer(nic, burst, answer) {
                Ok(Some(rest)) => self.responder.replies.answers[0] = rest,
                Ok(None) => drop(self.responder.replies.answers.pop_front()),
                Err(Unsent::Later) => return TxStatus::Again,
                Err(Unsent::Failed(error)) => self.abandon_read(nic, answer, error),
            }
            self.responder.replies.went_last = true;
        }
        if let Some((kind, code, psn)) = self.responder.replies.pending {
            let (bth, aeth) = (header(Operation::ACKNOWLEDGE, psn), self.aeth(kind, code));
            let fill = |body: &mut [u8]| {
                body.copy_from_slice(&aeth.0);
                Ok::<_, Infallible>(())
            };
            if burst.emit(&mut nic.vport, &self.route, bth, Aeth::SIZE as u32, fill).is_err() {
                return TxStatus::Again;
            }
            self.responder.replies.pending = None;
        }
        TxStatus::Done
    }

    #[inline(always)]
    fn aeth(&self, kind: AckKind, code: u8) -> Aeth {
        *Aeth::new().set_kind(kind).set_code(code).set_msn(self.responder.messages)
    }

    /// Sends one packet of an answer, and returns what remains of it.
    fn send_answer(
        &self,
        nic: &mut Nic,
        burst: &mut Burst<'_, impl Sink>,
        answer: Answer,
    ) -> Result<Option<Answer>, Unsent<AccessError>> {
        let aeth = self.aeth(AckKind::ACK, NO_CREDIT_COUNT);
        let (mut source, pd, started) = match answer.content {
            Content::Read { source, pd, started } => (source, pd, started),
            Content::Atomic(old) => {
                let bth = header(Operation::ATOMIC_ACKNOWLEDGE, answer.psn);
                burst.emit(&mut nic.vport, &self.route, bth, Aeth::SIZE as u32 + 8, |body| {
                    body[..Aeth::SIZE].copy_from_slice(&aeth.0);
                    body[Aeth::SIZE..].copy_from_slice(&old.to_be_bytes());
                    Ok(())
                })?;
                return Ok(None);
            }
        };
        let len = source.length().min(self.mtu);
        let last = len == source.length();
        let (operation, aeth) = match (started, last) {
            (false, true) => (Operation::RDMA_READ_RESPONSE_ONLY, aeth.as_bytes()),
            (false, false) => (Operation::RDMA_READ_RESPONSE_FIRST, aeth.as_bytes()),
            (true, false) => (Operation::RDMA_READ_RESPONSE_MIDDLE, &[][..]),
            (true, true) => (Operation::RDMA_READ_RESPONSE_LAST, aeth.as_bytes()),
        };
        let (bth, memory) = (header(operation, answer.psn), &nic.memory);
        burst.emit(&mut nic.vport, &self.route, bth, aeth.len() as u32 + len, |body| {
            let (start, payload) = body.split_at_mut(aeth.len());
            start.copy_from_slice(aeth);
            if len > 0 {
                let (key, address) = (source.rkey(), source.vaddr());
                memory.read(
                    Access { pd, key, address, len: len.into(), rights: Rights::REMOTE_READ },
                    payload,
                )?;
            }
            Ok(())
        })?;
        source = *Reth::new()
            .set_rkey(source.rkey())
            .set_vaddr(source.vaddr().wrapping_add(len.into()))
            .set_length(source.length() - len);
        Ok((!last).then_some(Answer {
            psn: answer.psn.plus(1),
            content: Content::Read { source, pd, started: true },
            ..answer
        }))
    }

    /// Gives up a read whose key went away after it was accepted.
    #[cold]
    fn abandon_read(&mut self, nic: &mut Nic, answer: Answer, error: AccessError) {
        let replies = &mut self.responder.replies;
        replies.answers.clear();
        replies.pending = Some((AckKind::NAK, NakCode::REMOTE_ACCESS_ERROR.0, answer.psn));
        // A stray duplicate of a read that finished long ago must not break the connection.
        if !answer.repeat {
            let why = format_args!("stopped a read at PSN {}: {error}", answer.psn);
            self.fail_with_event(nic, EventType::WQ_ACCESS_ERROR, why, error.key());
        }
    }
}
