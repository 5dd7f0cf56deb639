//! The outcome of one request, with its buffer.

use std::fmt;

use hwmodel::cqe::{Cqe, CqeOpcode, ErrorCqe};

use crate::error::{Error, Operation, Result, Status};
use crate::verbs::Buffer;
use crate::verbs::queue::Tag;

/// The bytes that precede a datagram's payload in its receive buffer. They hold its network header, if it had one.
pub const GRH_LEN: usize = 40;

/// Who sent a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The sender's queue pair.
    pub queue_pair: u32,
    /// The sender's LID, on InfiniBand.
    pub lid: u16,
    /// The service level; on RoCE, the packet's type (1 for IPv6, 2 for IPv4).
    pub service_level: u8,
    /// Whether the first [`GRH_LEN`] bytes of the buffer hold the network header.
    pub has_grh: bool,
}

/// The outcome of one request or receive. Dropping it drops its buffer.
pub struct Completion {
    id: u64,
    buffer: Option<Buffer>,
    timestamp: u64,
    byte_count: u32,
    immediate: u32,
    queue_pair: u32,
    source_queue_pair: u32,
    source_lid: u16,
    service_level: u8,
    grh: u8,
    opcode: CqeOpcode,
    tag: Tag,
    status: Status,
}

impl Completion {
    #[inline(always)]
    pub(super) fn new(tag: Tag, id: u64, buffer: Option<Buffer>, entry: &Cqe, status: Status) -> Self {
        Self {
            id,
            buffer,
            timestamp: entry.timestamp(),
            byte_count: entry.byte_cnt(),
            immediate: entry.immediate(),
            queue_pair: entry.qpn().0,
            source_queue_pair: entry.source_qpn().0,
            source_lid: entry.slid(),
            service_level: entry.sl(),
            grh: entry.grh(),
            opcode: entry.opcode(),
            tag,
            status,
        }
    }

    /// For a success on a send queue: fixes the fields that only a receive has, so that they are never decoded.
    #[inline(always)]
    pub(super) fn of_send(self) -> Self {
        Self {
            opcode: CqeOpcode::REQ,
            immediate: 0,
            source_queue_pair: 0,
            source_lid: 0,
            service_level: 0,
            grh: 0,
            ..self
        }
    }

    pub(super) fn mark_seen(&mut self) {
        self.tag = self.tag.seen();
    }

    /// Itself, unless the probe has been shown it before.
    #[inline(always)]
    pub(super) fn unseen(&self) -> Option<&Self> {
        (!self.tag.is_seen()).then_some(self)
    }

    pub(crate) fn has_buffer(&self) -> bool {
        self.buffer.is_some()
    }

    /// The id that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.status
    }

    /// The device's own code for a failure, which NVIDIA's support asks for; otherwise 0.
    #[inline]
    pub fn vendor_syndrome(&self) -> u8 {
        // A failure's entry has it in the place of the timestamp.
        if self.is_ok() { 0 } else { ErrorCqe(Cqe::new().set_timestamp(self.timestamp).0).vendor_err_synd() }
    }

    /// Whether it succeeded.
    #[inline]
    pub fn is_ok(&self) -> bool {
        self.status == Status::Success
    }

    /// A failure as an error, for `?`.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_ok() {
            return Ok(());
        }
        std::hint::cold_path();
        Err(Error::Completion {
            operation: self.operation(),
            queue_pair: self.queue_pair,
            status: self.status,
        })
    }

    /// What the request was.
    #[inline]
    pub fn operation(&self) -> Operation {
        if self.opcode == CqeOpcode::RESP_WR_IMM { Operation::ReceiveWrite } else { self.tag.operation() }
    }

    /// The [number](crate::QueuePair::number) of the queue pair.
    #[inline]
    pub fn queue_pair(&self) -> u32 {
        self.queue_pair
    }

    /// The bytes that were moved, or 0 after a failure. A raw send or write does not record them.
    #[inline(always)]
    pub fn byte_len(&self) -> usize {
        match (self.operation(), &self.buffer) {
            _ if !self.is_ok() => 0,
            (Operation::Receive | Operation::ReceiveWrite, _) | (Operation::Read, None) => {
                self.byte_count as usize
            }
            (Operation::FetchAdd | Operation::CompareSwap, _) => size_of::<u64>(),
            (_, Some(buffer)) => buffer.as_chain().contents().map(|part| part.len as usize).sum(),
            (_, None) => 0,
        }
    }

    /// The immediate value of the peer's send or write, if it had one.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        matches!(self.opcode, CqeOpcode::RESP_WR_IMM | CqeOpcode::RESP_SEND_IMM).then_some(self.immediate)
    }

    /// The value that a successful atomic found. If it went to a [loan](crate::Loan), read it from there.
    #[inline]
    pub fn fetched(&self) -> Option<u64> {
        let word = self.buffer.as_ref()?.parts().find_map(|part| part.first_chunk())?;
        (self.is_ok() && self.operation().is_atomic()).then_some(u64::from_ne_bytes(*word))
    }

    /// When the device reported the success, by its [clock](crate::Device::clock). An unsignalled request has the
    /// time of the signalled one that follows it.
    #[inline]
    pub fn timestamp(&self) -> Option<u64> {
        (self.opcode.0 <= CqeOpcode::RESP_SEND_INV.0 && self.is_ok()).then_some(self.timestamp)
    }

    /// The sender. It has meaning only for a receive on a UD queue pair.
    #[inline]
    pub fn source(&self) -> Source {
        let (queue_pair, lid, service_level) = (self.source_queue_pair, self.source_lid, self.service_level);
        Source { queue_pair, lid, service_level, has_grh: self.grh != 0 }
    }

    /// The contents of the buffer, or of the first in a chain. Empty if the request had none.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }

    /// The request's buffer, unless its data was inline.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("operation", &self.operation())
            .field("status", &self.status)
            .field("id", &self.id)
            .field("queue_pair", &format_args!("{:#x}", self.queue_pair))
            .field("immediate", &self.immediate())
            .field("buffer", &self.buffer)
            .finish()
    }
}
