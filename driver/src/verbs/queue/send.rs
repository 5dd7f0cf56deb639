//! A send queue: checks a request, writes it to the ring, enters it in the ledger and rings the doorbell.

#![allow(unsafe_code, reason = "writes to a ring and a doorbell record that the device reads")]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use hwmodel::wqe::{BLOCK_BYTES, CTRL_CQ_UPDATE, ControlSegment, MAX_SEGMENTS, SEGMENT_BYTES};

use super::wqe::{INLINE_HEADER, Wqe, number_word};
use super::{Ledger, Slot, Tag};
use crate::Result;
use crate::bus::{Doorbell, barrier};
use crate::verbs::gate::Generation;
use crate::verbs::memory::{Links, Segment};
use crate::verbs::request::Work;
use crate::verbs::request::sealed::Body;
use crate::verbs::{
    Buffer, DeviceInfo, Operation, Posted, QpOptions, Refusal, Refused, Remote, Request, Transport,
    at_least_one, raw, within,
};

/// The sizes of a send queue, checked against the device's limits.
#[derive(Clone, Copy, Debug)]
pub(in crate::verbs) struct SendShape {
    pub(in crate::verbs) depth: u32,
    /// The ring holds `depth` of the largest WQE and a ping, so a vacant slot implies room in the ring.
    pub(in crate::verbs) blocks: u32,
    max_inline: u32,
    max_gather: u32,
    max_message: u64,
    transport: Transport,
    atomics: bool,
}

impl SendShape {
    pub(in crate::verbs) fn new(options: &QpOptions, info: &DeviceInfo, mtu: u32) -> Result<Self> {
        let QpOptions { send_depth: depth, max_inline, max_gather, transport, .. } = *options;
        let (inline_limit, gather_limit) = Self::data_limits(info.max_request_bytes, transport);
        within("max_inline", max_inline, inline_limit)?;
        at_least_one("max_gather", max_gather as usize)?;
        within("max_gather", max_gather, gather_limit.min(info.max_gather))?;
        let data = (max_gather as usize * SEGMENT_BYTES).max(INLINE_HEADER + max_inline as usize);
        let each = (Self::header_bytes(transport) + data).div_ceil(BLOCK_BYTES) as u32;
        at_least_one("send_depth", depth as usize)?;
        within("send_depth, for requests of this size,", depth, (info.max_queue_depth - 1) / each)?;
        let blocks = (depth * each + 1).next_power_of_two();
        let max_message = if transport == Transport::Ud { mtu.into() } else { info.max_message };
        Ok(Self { depth, blocks, max_inline, max_gather, max_message, transport, atomics: info.atomics })
    }

    fn header_bytes(transport: Transport) -> usize {
        SEGMENT_BYTES * if transport == Transport::Ud { 4 } else { 2 }
    }

    /// The most inline bytes and gather entries in a WQE of `wqe_bytes`.
    pub(in crate::verbs) fn data_limits(wqe_bytes: u32, transport: Transport) -> (u32, u32) {
        let wqe_bytes = (wqe_bytes as usize).min(MAX_SEGMENTS * SEGMENT_BYTES);
        let room = wqe_bytes.saturating_sub(Self::header_bytes(transport));
        (room.saturating_sub(INLINE_HEADER) as u32, (room / SEGMENT_BYTES) as u32)
    }

    fn permits(&self, class: Class) -> Result<(), &'static str> {
        match (class, self.transport) {
            (Class::Malformed, _) => {
                Err("only a send takes an address, and only a send or a write an immediate")
            }
            (Class::Datagram, Transport::Ud) => Ok(()),
            (Class::Datagram, _) => Err("only a UD queue pair takes an address with a request"),
            (_, Transport::Ud) => Err("a UD queue pair takes only sends, each with an address"),
            (Class::Read | Class::Atomic, Transport::Uc) => {
                Err("reads, atomics and pings need an RC queue pair")
            }
            (Class::Atomic, _) if !self.atomics => Err("the device has no atomics in the host's byte order"),
            _ => Ok(()),
        }
    }
}

/// Requests that the same queue pairs take. Each class has a gate.
#[derive(Clone, Copy)]
enum Class {
    SendOrWrite,
    Read,
    Atomic,
    Datagram,
    Malformed,
}

impl Class {
    const ALL: [Self; 5] = [Self::SendOrWrite, Self::Read, Self::Atomic, Self::Datagram, Self::Malformed];

    #[inline(always)]
    fn of(work: &Work<'_>) -> Self {
        match (work.operation, work.destination, work.immediate) {
            (Operation::Send, Some(_), _) => Self::Datagram,
            (Operation::Send | Operation::Write, None, _) => Self::SendOrWrite,
            (Operation::Read, None, None) => Self::Read,
            (Operation::FetchAdd | Operation::CompareSwap, None, None) => Self::Atomic,
            _ => Self::Malformed,
        }
    }
}

/// The memory and the register through which a send queue reaches the device.
pub(in crate::verbs) struct Doorway {
    pub(in crate::verbs) ring: *mut u8,
    pub(in crate::verbs) record: *mut u32,
    pub(in crate::verbs) doorbell: Doorbell,
}

/// A request that is in the ring, and that the device has not been told of.
#[derive(Clone, Copy)]
pub(in crate::verbs) struct Staged {
    control: *mut ControlSegment,
    first_word: u64,
    /// The send counter after it.
    end: u16,
    pub(in crate::verbs) posted: Posted,
}

pub(in crate::verbs) struct SendQueue {
    gates: [Generation; Class::ALL.len()],
    counter: u16,
    slot: NonNull<Slot>,
    mask: usize,
    number_word: u64,
    doorway: Doorway,
    shape: SendShape,
    born: Generation,
    ledger: Arc<Ledger>,
}

// SAFETY: the pointers lead to memory that the queue pair owns, and that is written only through `&mut self`.
unsafe impl Send for SendQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for SendQueue {}

impl SendQueue {
    /// # Safety
    ///
    /// The ring has `shape.blocks` blocks. It and the record are this queue's alone, for as long as it is used.
    pub(in crate::verbs) unsafe fn new(shape: SendShape, doorway: Doorway, ledger: Arc<Ledger>) -> Self {
        Self {
            gates: [Generation::NEVER; _],
            counter: 0,
            slot: ledger.first_slot(),
            mask: shape.blocks as usize * BLOCK_BYTES - 1,
            number_word: number_word(ledger.number),
            doorway,
            shape,
            born: Generation::current(),
            ledger,
        }
    }

    /// Starts again on a new ledger, after the device has reset the queue.
    pub(in crate::verbs) fn restart(&mut self, ledger: Arc<Ledger>) {
        (self.counter, self.slot, self.ledger) = (0, ledger.first_slot(), ledger);
        // SAFETY: the record is this queue's.
        unsafe { self.doorway.record.write_volatile(0) };
    }

    pub(in crate::verbs) fn set_ready(&mut self, ready: bool) {
        self.gates = Class::ALL.map(|class| self.born.gate(ready && self.shape.permits(class).is_ok()));
    }

    /// Whether this process made the queue.
    #[inline(always)]
    pub(in crate::verbs) fn is_here(&self) -> bool {
        self.born.is_current()
    }

    #[cold]
    fn why_not(&self, class: Class) -> Refusal {
        match self.shape.permits(class) {
            _ if !self.born.is_current() => Refusal::Inherited,
            Err(reason) => Refusal::Unsupported(reason),
            Ok(()) if !self.gates[class as usize].is_current() => Refusal::NotReady,
            Ok(()) => Refusal::QueueFull { depth: self.shape.depth },
        }
    }

    #[inline(always)]
    fn slot<'a>(&self) -> &'a Slot {
        // SAFETY: it points into the ledger, which only `restart` replaces, and no caller keeps it until then.
        unsafe { self.slot.as_ref() }
    }

    #[inline(always)]
    fn begin(&mut self, work: &Work<'_>) -> Result<(Wqe, &'static Slot), Refusal> {
        let (class, slot) = (Class::of(work), self.slot());
        if !self.gates[class as usize].is_current() || !slot.tag().is_vacant() {
            return Err(self.why_not(class));
        }
        // SAFETY: a vacant slot implies room for the largest WQE that the shape allows.
        Ok((unsafe { Wqe::begin(self.doorway.ring, self.mask, self.counter, work) }, slot))
    }

    #[inline(always)]
    fn check_len(&self, work: &Work<'_>, len: u64) -> Result<(), Refusal> {
        let limit = match work.operation {
            operation if operation.is_atomic() && len != 8 => return Err(Refusal::AtomicLength { len }),
            Operation::Send if work.destination.is_some() => self.shape.max_message,
            Operation::Send => u64::MAX,
            _ => work.remote.len(),
        };
        if len > limit {
            std::hint::cold_path();
            return Err(Refusal::TooLong { len, limit });
        }
        Ok(())
    }

    #[inline(always)]
    fn push_inline(&self, wqe: &mut Wqe, pieces: &[&[u8]]) -> Result<u64, Refusal> {
        let (len, limit) = (
            pieces.iter().fold(0, |len: usize, piece| len.saturating_add(piece.len())),
            self.shape.max_inline,
        );
        if len > limit as usize {
            std::hint::cold_path();
            return Err(Refusal::InlineTooLong { len: len as u64, limit });
        }
        wqe.push_inline(pieces, len);
        Ok(len as u64)
    }

    /// Appends a gather list and returns its bytes.
    #[inline(always)]
    fn push_list(
        &self,
        wqe: &mut Wqe,
        operation: Operation,
        list: impl Iterator<Item = Segment> + Clone,
    ) -> Result<u64, Refusal> {
        let limit = if operation.is_atomic() { 1 } else { self.shape.max_gather };
        // To the device, a count of zero means 2 GiB.
        let list = list.filter(|segment| segment.len != 0);
        let mut len = 0;
        for (index, segment) in list.clone().enumerate() {
            if index == limit as usize {
                return Err(Refusal::TooManySegments { count: list.count() as u64, limit });
            }
            // A longer one would set the bit that marks inline data.
            if i32::try_from(segment.len).is_err() {
                return Err(Refusal::TooLong { len: segment.len.into(), limit: self.shape.max_message });
            }
            wqe.push_data(segment.encode());
            len += u64::from(segment.len);
        }
        Ok(len)
    }

    #[cold]
    fn push_chain(
        &self,
        mut wqe: Wqe,
        operation: Operation,
        chain: Links<'_>,
    ) -> Result<(Wqe, u64), Refusal> {
        let (len, limit) = (self.push_list(&mut wqe, operation, chain.contents())?, self.shape.max_message);
        if len > limit { Err(Refusal::TooLong { len, limit }) } else { Ok((wqe, len)) }
    }

    /// Completes the WQE and moves the counter past it.
    #[inline(always)]
    fn seal(&mut self, wqe: Wqe, work: &Work<'_>, flags: u8, len: u64, inline: bool) -> Staged {
        let counter = self.counter;
        let (control, first_word) = wqe.finish(work, self.number_word, counter, flags);
        self.counter = counter.wrapping_add(wqe.blocks());
        let posted = Posted { id: work.id, operation: work.operation, len, inline, signalled: flags != 0 };
        Staged { control, first_word, end: self.counter, posted }
    }

    /// Enters the request that `staged` describes in `slot`, which `begin` found vacant.
    #[inline(always)]
    fn enter(&mut self, slot: &Slot, tag: Tag, counter: u16, id: u64, buffer: Option<Buffer>) {
        self.slot = slot.next();
        // SAFETY: `&mut self` makes this the only poster.
        unsafe { slot.fill(tag, Some(counter), id, buffer) };
    }

    /// Writes a request of the safe API, which is signalled `by_default` unless it says otherwise.
    #[inline(always)]
    pub(in crate::verbs) fn stage(
        &mut self,
        work: Work<'_>,
        body: Body<'_>,
        by_default: bool,
    ) -> Result<Staged, Refused> {
        let counter = self.counter;
        let written = self.write(&work, &body, work.signalled.unwrap_or(by_default));
        let buffer = match body {
            Body::Buffer(buffer) => Some(buffer),
            Body::Inline(_) => None,
        };
        match written {
            Ok((staged, slot)) => {
                self.enter(slot, Tag::new(work.operation), counter, work.id, buffer);
                Ok(staged)
            }
            Err(reason) => Err(Refused { reason, buffer }),
        }
    }

    #[inline(always)]
    fn write(
        &mut self,
        work: &Work<'_>,
        body: &Body<'_>,
        signalled: bool,
    ) -> Result<(Staged, &'static Slot), Refusal> {
        let (mut wqe, slot) = self.begin(work)?;
        let flags = if signalled { CTRL_CQ_UPDATE } else { slot.forced_flags };
        let staged = match body {
            Body::Inline(bytes) => {
                self.check_len(work, bytes.len() as u64)?;
                let len = self.push_inline(&mut wqe, &[bytes])?;
                self.seal(wqe, work, flags, len, true)
            }
            Body::Buffer(buffer) => match buffer.single_contents() {
                Some((segment, len)) => {
                    self.check_len(work, len.into())?;
                    wqe.push_data(*segment);
                    self.seal(wqe, work, flags, len.into(), false)
                }
                None => {
                    let (wqe, len) = self.push_chain(wqe, work.operation, buffer.links())?;
                    self.check_len(work, len)?;
                    self.seal(wqe, work, flags, len, false)
                }
            },
        };
        Ok((staged, slot))
    }

    /// Writes a request of the raw layer. Its lengths are left for the device to judge.
    #[inline(always)]
    pub(in crate::verbs) fn stage_raw(
        &mut self,
        work: Work<'_>,
        data: raw::Data<'_>,
    ) -> Result<Staged, Refusal> {
        let counter = self.counter;
        let (mut wqe, slot) = self.begin(&work)?;
        let (len, inline) = match data {
            raw::Data::Gather(list) => {
                (self.push_list(&mut wqe, work.operation, list.iter().copied())?, false)
            }
            raw::Data::Inline(pieces) if matches!(work.operation, Operation::Send | Operation::Write) => {
                (self.push_inline(&mut wqe, pieces)?, true)
            }
            raw::Data::Inline(_) => return Err(Refusal::Unsupported("only a send or a write can be inline")),
        };
        let signalled = work.signalled.unwrap_or(true);
        let staged = self.seal(wqe, &work, if signalled { CTRL_CQ_UPDATE } else { 0 }, len, inline);
        self.enter(slot, Tag::raw(work.operation, signalled), counter, work.id, None);
        Ok(staged)
    }

    /// Signals a request after all.
    ///
    /// # Safety
    ///
    /// `staged` is this queue's latest, and the doorbell has not been rung for it.
    #[inline(always)]
    pub(in crate::verbs) unsafe fn signal(&mut self, staged: &Staged) {
        // SAFETY: until the doorbell, the WQE is still the driver's.
        let control = unsafe { &mut *staged.control };
        control.set_fm_ce_se(control.fm_ce_se() | CTRL_CQ_UPDATE);
    }

    /// Tells the device of every request up to `latest`.
    #[inline(always)]
    pub(in crate::verbs) fn ring(&mut self, latest: &Staged) {
        barrier::dma_write();
        // SAFETY: the record is this queue's.
        unsafe { self.doorway.record.write_volatile(u32::from(latest.end).to_be()) };
        barrier::before_doorbell();
        self.doorway.doorbell.ring(latest.first_word.to_ne_bytes());
    }

    /// Posts a signalled write of no bytes, unless one is outstanding. It takes the ring's spare block and no slot.
    pub(in crate::verbs) fn ping(&mut self) -> Result<(), Refusal> {
        if !self.gates[Class::Read as usize].is_current() {
            return Err(self.why_not(Class::Read));
        }
        if !self.ledger.pinging.load(Acquire) {
            let work = Request::write((), Remote::default()).work;
            // SAFETY: the ring has a block for one ping beyond its slots' needs.
            let wqe = unsafe { Wqe::begin(self.doorway.ring, self.mask, self.counter, &work) };
            let staged = self.seal(wqe, &work, CTRL_CQ_UPDATE, 0, false);
            self.ledger.pinging.store(true, Release);
            self.ring(&staged);
        }
        Ok(())
    }
}
