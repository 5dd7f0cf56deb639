//! Writes one send WQE, for the safe and the raw layer alike.
//!
//! All of it is inlined into the caller, where the kind of request is a constant and most branches fold away.

#![allow(unsafe_code, reason = "writes to a ring that the device reads")]

use hwmodel::wqe::{
    AtomicSegment, BLOCK_BYTES, CTRL_FENCE, CTRL_SOLICITED, ControlSegment, DataSegment, INLINE_SEG,
    RemoteSegment, SEGMENT_BYTES, SendOpcode,
};
use hwmodel::{Mkey, Qpn};

use crate::verbs::Operation;
use crate::verbs::request::Work;

/// Bytes of the count that precedes inline data.
pub(super) const INLINE_HEADER: usize = 4;

/// A WQE in the making. The device does not look at it until the doorbell record passes it.
#[derive(Clone, Copy)]
pub(super) struct Wqe {
    ring: *mut u8,
    /// The ring's size in bytes, less one.
    mask: usize,
    start: usize,
    /// Bytes so far, with the control segment.
    len: usize,
}

impl Wqe {
    /// Starts a WQE at block `counter`, with the segments that come before the data.
    ///
    /// # Safety
    ///
    /// `ring` is `mask + 1` writable bytes, a power of two of blocks. Those that the WQE will take are not in use.
    #[inline(always)]
    pub(super) unsafe fn begin(ring: *mut u8, mask: usize, counter: u16, work: &Work<'_>) -> Self {
        let mut wqe =
            Self { ring, mask, start: (usize::from(counter) * BLOCK_BYTES) & mask, len: SEGMENT_BYTES };
        if let Some(to) = work.destination {
            let mut vector = to.address.vector();
            vector.set_qkey(to.qkey).set_dqp(Qpn(to.queue_pair));
            vector.0.as_chunks().0.iter().for_each(|&segment| wqe.push(segment));
        } else if work.operation != Operation::Send {
            wqe.push(
                RemoteSegment::new().set_raddr(work.remote.address()).set_rkey(Mkey(work.remote.key())).0,
            );
            if work.operation.is_atomic() {
                wqe.push(AtomicSegment::new().set_swap_add(work.swap_or_add).set_compare(work.compare).0);
            }
        }
        wqe
    }

    /// Where the next byte goes. A WQE's first block never wraps.
    #[inline(always)]
    fn offset(&self) -> usize {
        if self.len < BLOCK_BYTES { self.start + self.len } else { (self.start + self.len) & self.mask }
    }

    #[inline(always)]
    fn push(&mut self, segment: [u8; SEGMENT_BYTES]) {
        // SAFETY: `len` is a multiple of the segment size, so the segment lies inside the ring.
        unsafe { self.ring.add(self.offset()).cast::<[u8; SEGMENT_BYTES]>().write(segment) };
        self.len += SEGMENT_BYTES;
    }

    #[inline(always)]
    pub(super) fn push_data(&mut self, segment: DataSegment) {
        self.push(segment.0);
    }

    /// Copies `pieces`, which total `len` bytes and fit the ring, as the last part of the WQE.
    #[inline(always)]
    pub(super) fn push_inline(&mut self, pieces: &[&[u8]], len: usize) {
        if len != 0 {
            // SAFETY: the count lies within one segment.
            unsafe { self.ring.add(self.offset()).cast::<u32>().write((INLINE_SEG | len as u32).to_be()) };
            self.len += INLINE_HEADER;
            for piece in pieces {
                self.copy(piece);
            }
            self.len = self.len.next_multiple_of(SEGMENT_BYTES);
        }
    }

    #[inline(always)]
    fn copy(&mut self, bytes: &[u8]) {
        let offset = self.offset();
        // SAFETY: each part lies inside the ring, which no Rust reference overlaps.
        unsafe {
            if self.len + bytes.len() <= BLOCK_BYTES || offset + bytes.len() <= self.mask + 1 {
                self.ring.add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            } else {
                std::hint::cold_path();
                let (before, after) = bytes.split_at(self.mask + 1 - offset);
                self.ring.add(offset).copy_from_nonoverlapping(before.as_ptr(), before.len());
                self.ring.copy_from_nonoverlapping(after.as_ptr(), after.len());
            }
        }
        self.len += bytes.len();
    }

    #[inline(always)]
    pub(super) fn blocks(&self) -> u16 {
        self.len.div_ceil(BLOCK_BYTES) as u16
    }

    /// Writes the control segment, and returns its place and its first word, which rings the doorbell.
    /// `number` is [`number_word`] of the queue pair.
    #[inline(always)]
    pub(super) fn finish(
        &self,
        work: &Work<'_>,
        number: u64,
        counter: u16,
        flags: u8,
    ) -> (*mut ControlSegment, u64) {
        let opcode = match (work.operation, work.immediate) {
            (Operation::Send, None) => SendOpcode::SEND,
            (Operation::Send, Some(_)) => SendOpcode::SEND_IMM,
            (Operation::Read, _) => SendOpcode::RDMA_READ,
            (Operation::FetchAdd, _) => SendOpcode::ATOMIC_FA,
            (Operation::CompareSwap, _) => SendOpcode::ATOMIC_CS,
            (_, None) => SendOpcode::RDMA_WRITE,
            (_, Some(_)) => SendOpcode::RDMA_WRITE_IMM,
        };
        let asked = if work.fence { CTRL_FENCE } else { 0 } | if work.solicited { CTRL_SOLICITED } else { 0 };
        let mut control = ControlSegment::new();
        control
            .set_wqe_index(counter)
            .set_opcode(opcode)
            .set_ds((self.len / SEGMENT_BYTES) as u8)
            .set_fm_ce_se(flags | asked)
            .set_imm(work.immediate.unwrap_or(0));
        let [first, second] = words(control);
        // SAFETY: `start` is the offset of a block of the ring.
        let place = unsafe { self.ring.add(self.start) };
        // SAFETY: as above, and blocks are aligned.
        unsafe { place.cast::<[u64; 2]>().write([first | number, second]) };
        (place.cast(), first | number)
    }
}

#[inline(always)]
fn words(control: ControlSegment) -> [u64; 2] {
    let halves = control.0.as_chunks().0;
    [u64::from_ne_bytes(halves[0]), u64::from_ne_bytes(halves[1])]
}

/// A control segment's first word with nothing in it but the queue pair's number.
pub(super) fn number_word(number: Qpn) -> u64 {
    words(*ControlSegment::new().set_qpn(number))[0]
}
