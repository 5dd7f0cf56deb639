//! What both ways of posting share.

use std::{ptr, slice};

use bareverbs::{DeviceInfo, Remote, Request, Transport};

use crate::abi::*;
use crate::ibverbs::function::Function;

/// More than any queue pair's `max_send_sge`.
pub const MOST_PIECES: usize = 32;

/// No program's flag. It keeps a request from the quick way, which knows no address and tells no profiler.
const UNUSUAL: u32 = 1 << 31;
/// The flags with which a request cannot go the quick way.
pub const NOT_QUICK: u32 = UNUSUAL | IBV_SEND_FENCE | IBV_SEND_SOLICITED;

/// The properties of a queue pair that decide how a request is posted.
#[derive(Clone, Copy)]
pub struct SendConfig {
    pub datagrams: bool,
    pub is_simulated: bool,
    pub max_sge: usize,
    /// Added to every request's.
    pub flags: u32,
}

impl SendConfig {
    pub fn new(init: &ibv_qp_init_attr, cap: &ibv_qp_cap, function: &Function) -> Self {
        let datagrams = init.qp_type == IBV_QPT_UD;
        let unusual = if datagrams || function.profile.is_some() { UNUSUAL } else { 0 };
        Self {
            datagrams,
            is_simulated: function.is_simulated(),
            max_sge: (cap.max_send_sge as usize).min(MOST_PIECES),
            flags: unusual | if init.sq_sig_all == 0 { 0 } else { IBV_SEND_SIGNALED },
        }
    }
}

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

/// The device judges lengths.
#[inline(always)]
pub fn remote(address: u64, key: u32) -> Remote {
    Remote::new(address, 0, key)
}

/// Gives `request` its id, and all flags but the one for inline data.
#[inline(always)]
pub fn flagged<D>(mut request: Request<'_, D>, opcode: u32, id: u64, flags: u32) -> Request<'_, D> {
    if flags & IBV_SEND_FENCE != 0 {
        request = request.fence();
    }
    if flags & IBV_SEND_SOLICITED != 0
        && (IBV_WR_RDMA_WRITE_WITH_IMM..=IBV_WR_SEND_WITH_IMM).contains(&opcode)
    {
        request = request.solicited();
    }
    request.id(id).signalled(flags & IBV_SEND_SIGNALED != 0)
}

/// The bytes that an entry of an inline request names.
///
/// # Safety
///
/// They are readable.
#[inline(always)]
pub unsafe fn bytes_at<'a>(address: usize, len: usize) -> &'a [u8] {
    // SAFETY: by the caller's promise. An empty entry may have any address.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), len) } }
}
