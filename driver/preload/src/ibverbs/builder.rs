//! The `ibv_wr_*` calls. They gather a classic list, which `ibv_wr_complete` posts whole or not at all.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use bareverbs::{DeviceInfo, Transport};

use super::post::{Sending, bytes_at, post_list};
use super::probed::with_queue;
use super::qp::Qp;
use crate::abi::*;
use crate::ffi::guard::{self, Errno, Result};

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
    requests: Vec<ibv_send_wr>,
    segments: Vec<ibv_sge>,
    inline: Vec<u8>,
    max_inline: usize,
    /// The opcodes that the queue pair takes, as in [`supported`].
    operations: u64,
    /// The first failure, which waits for `ibv_wr_complete`.
    outcome: Result,
}

/// Appends to a list without moving it, and returns where.
#[inline(always)]
fn append<T: Copy>(list: &mut Vec<T>, items: &[T]) -> Result<*mut T> {
    let start = list.len();
    Errno::NO_ROOM.unless(items.len() <= list.capacity() - start)?;
    list.extend_from_slice(items);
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
    fn current(&mut self) -> Result<&mut ibv_send_wr> {
        self.requests.last_mut().ok_or(Errno::INVALID)
    }

    #[inline(always)]
    fn set_list(&mut self, list: &[ibv_sge], sending: Sending) -> Result {
        let is_atomic = self.current()?.opcode >= IBV_WR_ATOMIC_CMP_AND_SWP;
        Errno::INVALID.unless(list.len() <= if is_atomic { 1 } else { sending.max_sge })?;
        Errno::INVALID.unless(list.iter().all(|entry| i32::try_from(entry.length).is_ok()))?;
        let (start, request) = (append(&mut self.segments, list)?, self.current()?);
        (request.sg_list, request.num_sge) = (start, list.len() as c_int);
        Ok(())
    }

    /// # Safety
    ///
    /// The pieces are readable.
    #[inline(always)]
    unsafe fn set_inline(&mut self, pieces: &[ibv_data_buf], sending: Sending) -> Result {
        let len = pieces.iter().fold(0, |len: usize, piece| len.saturating_add(piece.length));
        Errno::INVALID.unless(len <= self.max_inline && self.current()?.opcode <= IBV_WR_SEND_WITH_IMM)?;
        let addr = append(&mut self.inline, &[])?.expose_provenance() as u64;
        for piece in pieces {
            // SAFETY: by the caller's promise.
            append(&mut self.inline, unsafe { bytes_at(piece.addr.expose_provenance(), piece.length) })?;
        }
        self.current()?.send_flags |= IBV_SEND_INLINE;
        self.set_list(&[ibv_sge { addr, length: len as u32, lkey: 0 }], sending)
    }
}

/// Takes one step of building, unless an earlier one failed.
///
/// # Safety
///
/// The calling thread is between `ibv_wr_start` and `ibv_wr_complete` on `qp`.
#[inline(always)]
unsafe fn step(qp: *mut ibv_qp_ex, step: impl FnOnce(&mut Builder, Sending) -> Result) {
    // SAFETY: by the caller's promise.
    let qp = unsafe { Qp::at(qp) };
    // SAFETY: likewise.
    if let Ok(builder) = unsafe { qp.builder.held() }
        && builder.outcome.is_ok()
    {
        builder.outcome = step(builder, qp.sending);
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
    let posted = guard::catch_doorbell(|| unsafe {
        let qp = Qp::at(qp);
        let Builder { requests, outcome, .. } = &mut *qp.builder.resume()?;
        (*outcome)?;
        let pair = &mut qp.queues.lock()?.pair;
        // What else the queue may refuse, it refuses of the first request.
        if requests.len() > 1 {
            Errno::INVALID
                .unless(!qp.sending.datagrams || requests.iter().all(|wr| !wr.wr.ud.ah.is_null()))?;
            Errno::NO_ROOM.unless(with_queue!(&*pair, |pair| pair.has_room_for(requests.len())))?;
        }
        let mut first = if requests.is_empty() { ptr::null_mut() } else { requests.as_mut_ptr() };
        for index in 1..requests.len() {
            (*first.add(index - 1)).next = first.add(index);
        }
        with_queue!(pair, |pair| post_list(pair, qp.sending, &mut first))
    });
    posted.err().map_or(0, |errno| errno.0)
}

macro_rules! operations {
    ($($name:ident($qp:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {
        /// A queue pair's C struct with only its functions filled in. Nothing in them can panic.
        pub fn operations() -> ibv_qp_ex {
            $(unsafe extern "C" fn $name($qp: *mut ibv_qp_ex $(, $argument: $type)*) {
                // SAFETY: the caller's contract, by which all but `wr_start` come between it and `wr_complete`.
                unsafe { $body }
            })*
            ibv_qp_ex { wr_complete: Some(wr_complete), $($name: Some($name),)* ..Default::default() }
        }
    };
}

operations! {
    wr_start(qp) {
        if let Ok(mut builder) = Qp::at(qp).builder.lock() {
            builder.requests.clear();
            builder.segments.clear();
            builder.inline.clear();
            builder.outcome = Ok(());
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
        step(qp, |builder, sending| {
            builder.current()?.wr.ud = DatagramTarget { ah, remote_qpn, remote_qkey };
            Errno::INVALID.unless(sending.datagrams)
        })
    }
    wr_set_sge(qp, lkey: u32, addr: u64, length: u32) {
        step(qp, |builder, sending| builder.set_list(&[ibv_sge { addr, length, lkey }], sending))
    }
    wr_set_sge_list(qp, count: usize, list: *const ibv_sge) {
        step(qp, |builder, sending| builder.set_list(items(list, count), sending))
    }
    wr_set_inline_data(qp, addr: *mut c_void, length: usize) {
        step(qp, |builder, sending| builder.set_inline(&[ibv_data_buf { addr, length }], sending))
    }
    wr_set_inline_data_list(qp, count: usize, list: *const ibv_data_buf) {
        step(qp, |builder, sending| builder.set_inline(items(list, count), sending))
    }
}
