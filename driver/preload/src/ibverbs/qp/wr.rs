//! The `ibv_wr_*` calls. They gather a classic list, which `ibv_wr_complete` posts whole or not at all.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use super::Qp;
use super::builder::Builder;
use super::post::post_list;
use super::request::SendConfig;
use crate::abi::*;
use crate::ffi::guard::{self, Errno, Result, data_path};
use crate::ibverbs::probed::with_queue;

/// Takes one step of building, unless an earlier one failed.
///
/// # Safety
///
/// The calling thread is between `ibv_wr_start` and `ibv_wr_complete` on `qp`.
#[inline(always)]
unsafe fn step(qp: *mut ibv_qp_ex, step: impl FnOnce(&mut Builder, SendConfig) -> Result) {
    // SAFETY: by the caller's promise.
    let qp = unsafe { Qp::at(qp) };
    // SAFETY: likewise.
    if let Ok(builder) = unsafe { qp.builder.held() }
        && builder.outcome.is_ok()
    {
        builder.outcome = step(builder, qp.send_config);
    }
}

/// Begins a request, with the id and the flags that the program has put in `qp`.
///
/// # Safety
///
/// As for [`step`].
#[inline(always)]
unsafe fn begin(qp: *mut ibv_qp_ex, opcode: u32, imm_data: u32, wr: SendTarget) {
    // SAFETY: by the caller's promise.
    unsafe {
        step(qp, |builder, _| {
            Errno::INVALID.unless(builder.operations >> opcode & 1 != 0)?;
            let (wr_id, send_flags) = ((*qp).wr_id, (*qp).wr_flags & !IBV_SEND_INLINE);
            // Built in place: a copy would load what has only just been stored, and stall.
            let place = builder.requests.spare_capacity_mut().first_mut().ok_or(Errno::NO_ROOM)?;
            place.write(ibv_send_wr { wr_id, opcode, send_flags, imm_data, wr, ..Default::default() });
            builder.requests.set_len(builder.requests.len() + 1);
            Ok(())
        });
    }
}

/// # Safety
///
/// `start` has `count` items.
#[inline(always)]
unsafe fn items<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: by the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

const NOWHERE: SendTarget =
    SendTarget { ud: DatagramTarget { ah: ptr::null_mut(), remote_qpn: 0, remote_qkey: 0 } };

fn rdma(rkey: u32, remote_addr: u64) -> SendTarget {
    SendTarget { rdma: RdmaTarget { remote_addr, rkey } }
}

fn atomic(rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) -> SendTarget {
    SendTarget { atomic: AtomicTarget { remote_addr, compare_add, swap, rkey } }
}

unsafe extern "C" fn wr_complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the caller's contract: it has started. The list is one that `ibv_post_send` would take.
    let posted = guard::catch_quickly(|| unsafe {
        let qp = Qp::at(qp);
        let Builder { requests, outcome, .. } = &mut *qp.builder.resume()?;
        (*outcome)?;
        let pair = &mut qp.queues.lock()?.pair;
        // Any other reason to refuse the list already applies to its first request.
        if requests.len() > 1 {
            Errno::INVALID
                .unless(!qp.send_config.datagrams || requests.iter().all(|wr| !wr.wr.ud.ah.is_null()))?;
            Errno::NO_ROOM.unless(with_queue!(&*pair, |pair| pair.has_room_for(requests.len())))?;
        }
        let mut first = if requests.is_empty() { ptr::null_mut() } else { requests.as_mut_ptr() };
        for index in 1..requests.len() {
            (*first.add(index - 1)).next = first.add(index);
        }
        with_queue!(pair, |pair| post_list(pair, qp.send_config, &mut first))
    });
    posted.err().map_or(0, |errno| errno.0)
}

macro_rules! operations {
    ($($name:ident($qp:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {
        /// A queue pair's C struct with only its functions filled in. Nothing in them can panic.
        pub fn operations(simulated: bool) -> ibv_qp_ex {
            $(unsafe extern "C" fn $name($qp: *mut ibv_qp_ex $(, $argument: $type)*) {
                // SAFETY: the caller's contract, by which all but `wr_start` come between it and `wr_complete`.
                unsafe { $body }
            })*
            let wr_complete = data_path!(simulated, wr_complete(qp: *mut ibv_qp_ex));
            ibv_qp_ex { wr_complete, $($name: Some($name),)* ..Default::default() }
        }
    };
}

operations! {
    wr_start(qp) {
        if let Ok(mut builder) = Qp::at(qp).builder.lock() {
            builder.clear();
            builder.hold();
        }
    }
    wr_abort(qp) { drop(Qp::at(qp).builder.resume()) }

    wr_send(qp) { begin(qp, IBV_WR_SEND, 0, NOWHERE) }
    wr_send_imm(qp, immediate: u32) { begin(qp, IBV_WR_SEND_WITH_IMM, immediate, NOWHERE) }
    wr_rdma_read(qp, key: u32, address: u64) { begin(qp, IBV_WR_RDMA_READ, 0, rdma(key, address)) }
    wr_rdma_write(qp, key: u32, address: u64) { begin(qp, IBV_WR_RDMA_WRITE, 0, rdma(key, address)) }
    wr_rdma_write_imm(qp, key: u32, address: u64, immediate: u32) {
        begin(qp, IBV_WR_RDMA_WRITE_WITH_IMM, immediate, rdma(key, address))
    }
    wr_atomic_cmp_swp(qp, key: u32, address: u64, expected: u64, new: u64) {
        begin(qp, IBV_WR_ATOMIC_CMP_AND_SWP, 0, atomic(key, address, expected, new))
    }
    wr_atomic_fetch_add(qp, key: u32, address: u64, addend: u64) {
        begin(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, atomic(key, address, addend, 0))
    }

    wr_set_ud_addr(qp, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) {
        step(qp, |builder, config| {
            builder.current()?.wr.ud = DatagramTarget { ah, remote_qpn, remote_qkey };
            Errno::INVALID.unless(config.datagrams)
        })
    }
    wr_set_sge(qp, lkey: u32, addr: u64, length: u32) {
        step(qp, |builder, config| builder.set_list(&[ibv_sge { addr, length, lkey }], config))
    }
    wr_set_sge_list(qp, count: usize, list: *const ibv_sge) {
        step(qp, |builder, config| builder.set_list(items(list, count), config))
    }
    wr_set_inline_data(qp, addr: *mut c_void, length: usize) {
        step(qp, |builder, config| builder.set_inline(&[ibv_data_buf { addr, length }], config))
    }
    wr_set_inline_data_list(qp, count: usize, list: *const ibv_data_buf) {
        step(qp, |builder, config| builder.set_inline(items(list, count), config))
    }
}
