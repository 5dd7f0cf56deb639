//! The list of requests that the `ibv_wr_*` calls gather.

use std::ffi::c_int;

use bareverbs::{DeviceInfo, Transport};

use super::request::{SendConfig, bytes_at};
use crate::abi::*;
use crate::ffi::guard::{Errno, Result};

/// The `send_ops_flags` that a queue pair can have. Each flag is the bit that its opcode numbers.
pub fn supported(transport: Transport, info: &DeviceInfo) -> u64 {
    let up_to = |opcode: u32| (2 << opcode) - 1;
    match transport {
        Transport::Rc if info.atomics => up_to(IBV_WR_ATOMIC_FETCH_AND_ADD),
        Transport::Rc => up_to(IBV_WR_RDMA_READ),
        Transport::Uc => up_to(IBV_WR_SEND_WITH_IMM),
        _ => 1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM,
    }
}

/// The lists have room for a full send queue. They never grow, so requests can point into them.
pub struct Builder {
    pub requests: Vec<ibv_send_wr>,
    segments: Vec<ibv_sge>,
    inline: Vec<u8>,
    max_inline: usize,
    /// The opcodes that the queue pair takes, as in [`supported`].
    pub operations: u64,
    /// The first failure, which waits for `ibv_wr_complete`.
    pub outcome: Result,
}

/// Appends to a list without moving it, and returns where.
#[inline(always)]
fn append<T: Copy>(list: &mut Vec<T>, items: &[T]) -> Result<*mut T> {
    let start = list.len();
    // `extend_from_slice` would be a call.
    list.spare_capacity_mut().get_mut(..items.len()).ok_or(Errno::NO_ROOM)?.write_copy_of_slice(items);
    // SAFETY: that many more have just been written.
    unsafe { list.set_len(start + items.len()) };
    Ok(list.as_mut_ptr().wrapping_add(start))
}

impl Builder {
    pub fn new(cap: &ibv_qp_cap, operations: u64) -> Self {
        let depth = if operations == 0 { 0 } else { cap.max_send_wr as usize };
        Self {
            requests: Vec::with_capacity(depth),
            segments: Vec::with_capacity(depth * cap.max_send_sge as usize),
            inline: Vec::with_capacity(depth * cap.max_inline_data as usize),
            max_inline: cap.max_inline_data as usize,
            operations,
            outcome: Ok(()),
        }
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.requests.clear();
        self.segments.clear();
        self.inline.clear();
        self.outcome = Ok(());
    }

    #[inline(always)]
    pub fn current(&mut self) -> Result<&mut ibv_send_wr> {
        self.requests.last_mut().ok_or(Errno::INVALID)
    }

    #[inline(always)]
    pub fn set_list(&mut self, list: &[ibv_sge], config: SendConfig) -> Result {
        let is_atomic = self.current()?.opcode >= IBV_WR_ATOMIC_CMP_AND_SWP;
        Errno::INVALID.unless(list.len() <= if is_atomic { 1 } else { config.max_sge })?;
        Errno::INVALID.unless(list.iter().all(|entry| i32::try_from(entry.length).is_ok()))?;
        let (start, request) = (append(&mut self.segments, list)?, self.current()?);
        (request.sg_list, request.num_sge) = (start, list.len() as c_int);
        Ok(())
    }

    /// # Safety
    ///
    /// The pieces are readable.
    #[inline(always)]
    pub unsafe fn set_inline(&mut self, pieces: &[ibv_data_buf], config: SendConfig) -> Result {
        let len = pieces.iter().fold(0, |len: usize, piece| len.saturating_add(piece.length));
        Errno::INVALID.unless(len <= self.max_inline && self.current()?.opcode <= IBV_WR_SEND_WITH_IMM)?;
        let addr = append(&mut self.inline, &[])?.expose_provenance() as u64;
        for piece in pieces {
            // SAFETY: by the caller's promise.
            append(&mut self.inline, unsafe { bytes_at(piece.addr.expose_provenance(), piece.length) })?;
        }
        self.current()?.send_flags |= IBV_SEND_INLINE;
        self.set_list(&[ibv_sge { addr, length: len as u32, lkey: 0 }], config)
    }
}
