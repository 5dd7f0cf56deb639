//! What both ways of posting share.

use std::{ptr, slice};

use crate::abi::*;

/// More than any queue pair's `max_send_sge`.
pub const MOST_PIECES: usize = 32;

/// The properties of a queue pair that decide how a request is posted.
#[derive(Clone, Copy)]
pub struct SendConfig {
    pub datagrams: bool,
    pub max_sge: usize,
    /// Added to every request's.
    pub flags: u32,
}

impl SendConfig {
    pub fn new(init: &ibv_qp_init_attr, cap: &ibv_qp_cap) -> Self {
        Self {
            datagrams: init.qp_type == IBV_QPT_UD,
            max_sge: (cap.max_send_sge as usize).min(MOST_PIECES),
            flags: if init.sq_sig_all == 0 { 0 } else { IBV_SEND_SIGNALED },
        }
    }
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
