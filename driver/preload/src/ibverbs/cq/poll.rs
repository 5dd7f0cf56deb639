//! Polling, into an array of `ibv_wc` or one completion at a time.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use bareverbs::{Completion, CompletionQueue, Operation, Probe, Status};

use super::{Cq, Poller};
use crate::abi::*;
use crate::ffi::guard::{self, Errno, Result, data_path};
use crate::ibverbs::probed::with_queue;

/// `ibv_start_poll` and `ibv_next_poll` found nothing.
const EMPTY: c_int = libc::ENOENT;

#[cold]
fn failure(status: Status) -> u32 {
    match status {
        Status::LocalLength => IBV_WC_LOC_LEN_ERR,
        Status::LocalOperation => IBV_WC_LOC_QP_OP_ERR,
        Status::LocalProtection => IBV_WC_LOC_PROT_ERR,
        Status::Flushed => IBV_WC_WR_FLUSH_ERR,
        Status::BadResponse => IBV_WC_BAD_RESP_ERR,
        Status::LocalAccess => IBV_WC_LOC_ACCESS_ERR,
        Status::RemoteInvalidRequest => IBV_WC_REM_INV_REQ_ERR,
        Status::RemoteAccess => IBV_WC_REM_ACCESS_ERR,
        Status::RemoteOperation => IBV_WC_REM_OP_ERR,
        Status::RetryExceeded => IBV_WC_RETRY_EXC_ERR,
        Status::RnrRetryExceeded => IBV_WC_RNR_RETRY_EXC_ERR,
        Status::RemoteAborted => IBV_WC_REM_ABORT_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

#[inline(always)]
fn translate(completion: &Completion) -> ibv_wc {
    let mut wc = ibv_wc {
        wr_id: completion.id(),
        status: if completion.is_ok() { IBV_WC_SUCCESS } else { failure(completion.status()) },
        opcode: match completion.operation() {
            Operation::Send => IBV_WC_SEND,
            Operation::Read => IBV_WC_RDMA_READ,
            Operation::FetchAdd => IBV_WC_FETCH_ADD,
            Operation::CompareSwap => IBV_WC_COMP_SWAP,
            Operation::Receive => IBV_WC_RECV,
            Operation::ReceiveWrite => IBV_WC_RECV_RDMA_WITH_IMM,
            _ => IBV_WC_RDMA_WRITE,
        },
        vendor_err: completion.vendor_syndrome().into(),
        byte_len: completion.byte_len() as u32,
        qp_num: completion.queue_pair(),
        ..Default::default()
    };
    if wc.opcode & IBV_WC_RECV != 0 && completion.is_ok() {
        let source = completion.source();
        (wc.src_qp, wc.slid, wc.sl) = (source.queue_pair, source.lid, source.service_level);
        wc.wc_flags = if source.has_grh { IBV_WC_GRH } else { 0 };
        if let Some(immediate) = completion.immediate() {
            (wc.imm_data, wc.wc_flags) = (immediate.to_be(), wc.wc_flags | IBV_WC_WITH_IMM);
        }
    }
    wc
}

/// Gives the next completion to `take`, if there is one.
#[inline(always)]
fn next<P: Probe>(queue: &mut CompletionQueue<P>, mut take: impl FnMut(&Completion)) -> bool {
    // A raw request's completion owns nothing, so it needs no drop.
    queue
        .poll_with(
            #[inline(always)]
            |completion| take(&ManuallyDrop::new(completion)),
        )
        .is_some()
}

impl Poller {
    /// Makes the next completion the current one.
    ///
    /// # Safety
    ///
    /// `cq` is the queue whose lock guards this.
    #[inline(always)]
    unsafe fn advance(&mut self, cq: *mut ibv_cq_ex) -> bool {
        with_queue!(&mut self.queue, |queue| next(
            queue,
            #[inline(always)]
            |completion| {
                self.current = (translate(completion), completion.timestamp().unwrap_or(0));
                // SAFETY: the lock guards these fields too.
                unsafe { ((*cq).wr_id, (*cq).status) = (self.current.0.wr_id, self.current.0.status) };
            }
        ))
    }
}

/// # Safety
///
/// `entries` has room for `most`.
#[inline(always)]
unsafe fn fill<P: Probe>(queue: &mut CompletionQueue<P>, entries: *mut ibv_wc, most: c_int) -> c_int {
    for count in 0..most {
        if !next(
            queue,
            #[inline(always)]
            // SAFETY: by the caller's promise.
            |completion| unsafe { entries.add(count as usize).write(translate(completion)) },
        ) {
            return count;
        }
    }
    most.max(0)
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, entries: *mut ibv_wc) -> c_int {
    let polled = guard::catch_quickly(|| {
        // SAFETY: the caller's contract.
        let mut poller = unsafe { Cq::at(cq.cast()) }.poller.lock()?;
        // SAFETY: likewise.
        Ok(with_queue!(&mut poller.queue, |queue| unsafe { fill(queue, entries, most) }))
    });
    polled.unwrap_or_else(|errno| -errno.0)
}

#[inline(always)]
fn found(poll: impl FnOnce() -> Result<bool>) -> c_int {
    guard::catch_quickly(poll).map_or_else(|errno| errno.0, |found| if found { 0 } else { EMPTY })
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attributes: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the caller's contract.
    found(|| unsafe {
        Errno::INVALID.unless(attributes.is_null() || (*attributes).comp_mask == 0)?;
        let mut poller = Cq::at(cq).poller.lock()?;
        // Only a start that succeeds is followed by an end.
        Ok(poller.advance(cq).then(|| poller.hold()).is_some())
    })
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the caller's contract: it has started a poll.
    found(|| unsafe { Ok(Cq::at(cq).poller.held()?.advance(cq)) })
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: as for `next_poll`.
    drop(unsafe { Cq::at(cq).poller.resume() });
}

macro_rules! operations {
    (|$wc:ident, $timestamp:ident| $($name:ident: $type:ty = $value:expr;)*) => {
        /// A queue's C struct with only its functions filled in.
        pub fn operations(simulated: bool) -> ibv_cq_ex {
            $(unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $type {
                // SAFETY: as for `next_poll`.
                let ($wc, $timestamp) = unsafe { &Cq::at(cq).poller.peek().current };
                _ = ($wc, $timestamp);
                $value
            })*
            ibv_cq_ex {
                start_poll: data_path!(simulated, start_poll(cq: *mut ibv_cq_ex, attributes: *mut ibv_poll_cq_attr)),
                next_poll: data_path!(simulated, next_poll(cq: *mut ibv_cq_ex)),
                end_poll: Some(end_poll),
                $($name: Some($name),)*
                ..Default::default()
            }
        }
    };
}

operations! { |wc, timestamp|
    read_opcode: u32 = wc.opcode;
    read_vendor_err: u32 = wc.vendor_err;
    read_byte_len: u32 = wc.byte_len;
    read_imm_data: u32 = wc.imm_data;
    read_qp_num: u32 = wc.qp_num;
    read_src_qp: u32 = wc.src_qp;
    read_wc_flags: u32 = wc.wc_flags;
    read_slid: u32 = wc.slid.into();
    read_sl: u8 = wc.sl;
    read_dlid_path_bits: u8 = wc.dlid_path_bits;
    read_completion_ts: u64 = *timestamp;
}
