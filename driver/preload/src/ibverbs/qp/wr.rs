//! The `ibv_wr_*` calls. They write each request straight into the ring, and `ibv_wr_complete` rings for all or takes
//! all back.
//!
//! As in [`post`](super::post), each does the usual case without a call, and jumps to a function that does any other.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use bareverbs::raw::{Data, Segment, SendQueue};
use bareverbs::{Probe, Request};

use super::Qp;
use super::queues::{List, with_probe};
use super::request::{MOST_PIECES, NOT_QUICK, bytes_at, flagged, remote};
use crate::abi::*;
use crate::ffi::guard::{self, Errno, Result};
use crate::ibverbs::address::Ah;

const NO_DATA: Data<'static> = Data::Gather(&[]);

/// # Safety
///
/// The calling thread is between `ibv_wr_start` and `ibv_wr_complete` on `c`, and keeps the result for one call.
#[inline(always)]
unsafe fn building<'a>(c: *mut ibv_qp_ex) -> (&'a Qp, &'a mut List, &'a mut SendQueue) {
    // SAFETY: by the caller's promise.
    unsafe {
        let qp = Qp::at(c);
        (qp, qp.queues.sends.held(), qp.queues.send_queue())
    }
}

/// Takes a step of any kind, unless an earlier one failed.
///
/// # Safety
///
/// As for [`building`].
#[inline(always)]
unsafe fn step(c: *mut ibv_qp_ex, step: impl FnOnce(&Qp, &mut List, &mut SendQueue) -> Result) {
    // SAFETY: by the caller's promise.
    let (qp, list, queue) = unsafe { building(c) };
    (list.last, list.empty) = (None, None);
    if list.failure == 0 {
        list.failure = guard::catch_quickly(|| step(qp, list, queue)).err().map_or(0, |errno| errno.0);
    }
}

/// Declares the calls that begin a request, with the id and the flags that the program has put in the queue pair.
macro_rules! beginnings {
    ($($name:ident($($argument:ident: $type:ty),*): $opcode:ident => $request:expr;)*) => {$(
        unsafe extern "C" fn $name(c: *mut ibv_qp_ex, $($argument: $type),*) {
            #[inline(never)]
            unsafe extern "C" fn any(c: *mut ibv_qp_ex, $($argument: $type),*) {
                // SAFETY: the caller's contract.
                unsafe { begin(c, $opcode, $request) }
            }
            // SAFETY: the caller's contract.
            unsafe {
                let (qp, list, queue) = building(c);
                let flags = (*c).wr_flags | qp.send_config.flags;
                let request = $request.id((*c).wr_id).signalled(flags & IBV_SEND_SIGNALED != 0);
                if flags & NOT_QUICK == 0 && let written @ Some(_) = queue.try_post(request) {
                    (list.last, list.empty) = (written, written);
                } else {
                    any(c, $($argument),*)
                }
            }
        }
    )*};
}

beginnings! {
    wr_send(): IBV_WR_SEND => Request::send(NO_DATA);
    wr_send_imm(immediate: u32): IBV_WR_SEND_WITH_IMM => Request::send(NO_DATA).immediate(u32::from_be(immediate));
    wr_rdma_read(key: u32, address: u64): IBV_WR_RDMA_READ => Request::read(NO_DATA, remote(address, key));
    wr_rdma_write(key: u32, address: u64): IBV_WR_RDMA_WRITE => Request::write(NO_DATA, remote(address, key));
    wr_rdma_write_imm(key: u32, address: u64, immediate: u32): IBV_WR_RDMA_WRITE_WITH_IMM =>
        Request::write(NO_DATA, remote(address, key)).immediate(u32::from_be(immediate));
    wr_atomic_cmp_swp(key: u32, address: u64, expected: u64, new: u64): IBV_WR_ATOMIC_CMP_AND_SWP =>
        Request::compare_swap(NO_DATA, remote(address, key), expected, new);
    wr_atomic_fetch_add(key: u32, address: u64, addend: u64): IBV_WR_ATOMIC_FETCH_AND_ADD =>
        Request::fetch_add(NO_DATA, remote(address, key), addend);
}

/// # Safety
///
/// As for [`building`].
unsafe fn begin(c: *mut ibv_qp_ex, opcode: u32, request: Request<'_, Data<'_>>) {
    // SAFETY: by the caller's promise.
    unsafe {
        step(c, |qp, list, queue| {
            let config = qp.send_config;
            Errno::INVALID.unless(!std::mem::replace(&mut list.lacks_address, config.datagrams))?;
            let request = flagged(request, opcode, (*c).wr_id, (*c).wr_flags | config.flags);
            let posted = queue.begin_request(request, config.datagrams)?;
            list.posted.extend(qp.queues.probe.as_ref().map(|_| posted));
            Ok(())
        });
    }
}

/// # Safety
///
/// As for [`building`]. The data is as `ibv_post_send` would ask.
unsafe fn fill(c: *mut ibv_qp_ex, data: Option<Data<'_>>) {
    // SAFETY: by the caller's promise.
    unsafe {
        step(c, |_, list, queue| {
            let len = queue.fill_last(list.start, data.ok_or(Errno::INVALID)?)?;
            if let Some(posted) = list.posted.last_mut() {
                (posted.len, posted.inline) = (len, matches!(data, Some(Data::Inline(_))));
            }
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

unsafe extern "C" fn wr_set_sge(c: *mut ibv_qp_ex, key: u32, address: u64, len: u32) {
    #[inline(never)]
    unsafe extern "C" fn any(c: *mut ibv_qp_ex, key: u32, address: u64, len: u32) {
        // SAFETY: the caller's contract.
        unsafe { fill(c, Some(Data::Gather(&[Segment { address, len, key }]))) }
    }
    // SAFETY: the caller's contract.
    unsafe {
        if !building(c)
            .1
            .empty
            .take()
            .is_some_and(|request| request.try_gather(Segment { address, len, key }))
        {
            any(c, key, address, len);
        }
    }
}

unsafe extern "C" fn wr_set_sge_list(c: *mut ibv_qp_ex, count: usize, list: *const ibv_sge) {
    // SAFETY: the caller's contract; a `Segment` is laid out as an `ibv_sge` is.
    unsafe {
        match items(list.cast::<Segment>(), count) {
            &[Segment { address, len, key }] => wr_set_sge(c, key, address, len),
            list => fill(c, (count <= Qp::at(c).send_config.max_sge).then_some(Data::Gather(list))),
        }
    }
}

unsafe extern "C" fn wr_set_inline_data(c: *mut ibv_qp_ex, address: *mut c_void, len: usize) {
    #[inline(never)]
    unsafe extern "C" fn any(c: *mut ibv_qp_ex, address: *mut c_void, len: usize) {
        // SAFETY: the caller's contract.
        unsafe { fill(c, Some(Data::Inline(&[bytes_at(address.expose_provenance(), len)]))) }
    }
    // SAFETY: the caller's contract.
    unsafe {
        let (_, list, queue) = building(c);
        if !list.empty.take().is_some_and(|request| queue.try_inline(request, items(address.cast(), len))) {
            any(c, address, len);
        }
    }
}

unsafe extern "C" fn wr_set_inline_data_list(c: *mut ibv_qp_ex, count: usize, list: *const ibv_data_buf) {
    // SAFETY: the caller's contract.
    unsafe {
        let pieces =
            items(list, count).iter().map(|piece| bytes_at(piece.addr.expose_provenance(), piece.length));
        if count <= MOST_PIECES {
            let mut room = [const { MaybeUninit::uninit() }; MOST_PIECES];
            room.iter_mut().zip(pieces).for_each(|(place, piece)| _ = place.write(piece));
            fill(c, Some(Data::Inline(room[..count].assume_init_ref())));
        } else {
            fill(c, Some(Data::Inline(&pieces.collect::<Vec<_>>())));
        }
    }
}

unsafe extern "C" fn wr_set_ud_addr(c: *mut ibv_qp_ex, ah: *mut ibv_ah, queue_pair: u32, qkey: u32) {
    // SAFETY: the caller's contract.
    unsafe {
        step(c, |_, list, queue| {
            list.lacks_address = false;
            Ok(queue.address_last(list.start, &Ah::of(ah)?.0, queue_pair, qkey)?)
        });
    }
}

unsafe extern "C" fn wr_start(c: *mut ibv_qp_ex) {
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn contended(c: *mut ibv_qp_ex) {
        // SAFETY: the caller's contract. A second start drops what the first began.
        unsafe {
            if let Ok(sends) = Qp::at(c).queues.sends.lock() {
                let is_nested = sends.is_nested();
                sends.hold();
                let (_, list, queue) = building(c);
                if is_nested {
                    take_back(list, queue);
                }
                list.start = queue.mark();
            }
        }
    }
    // SAFETY: the caller's contract.
    unsafe {
        let queues = &Qp::at(c).queues;
        let Some(mut list) = queues.sends.try_lock() else { return contended(c) };
        list.start = queues.send_queue().mark();
        list.hold();
    }
}

/// # Safety
///
/// The list is being built on `queue`.
unsafe fn take_back(list: &mut List, queue: &mut SendQueue) {
    // SAFETY: nothing rings while a list is being built.
    unsafe { queue.rewind(list.start) };
    (list.last, list.empty, list.failure, list.lacks_address) = Default::default();
    list.posted.clear();
}

unsafe extern "C" fn wr_abort(c: *mut ibv_qp_ex) {
    // SAFETY: the caller's contract.
    unsafe {
        let queues = &Qp::at(c).queues;
        // A program may abort after a complete, whose requests are the device's by now.
        if !queues.sends.is_free() {
            take_back(&mut queues.sends.resume(), queues.send_queue());
        }
    }
}

unsafe extern "C" fn wr_complete(c: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let (qp, list, queue) = building(c);
        let last = list.last;
        (list.last, list.empty) = (None, None);
        if list.failure == 0 && last.is_some_and(|last| queue.try_ring(last)) {
            drop(qp.queues.sends.resume());
            return 0;
        }
        complete_any(c)
    }
}

#[inline(never)]
unsafe extern "C" fn complete_any(c: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let qp = Qp::at(c);
        let mut list = qp.queues.sends.resume();
        let posted = guard::data_path(qp.send_config.is_simulated, || {
            qp.queues.sends.check()?;
            Errno(list.failure).unless(list.failure == 0)?;
            Errno::INVALID.unless(!list.lacks_address)?;
            let start = list.start;
            with_probe!(qp.queues, |probe| {
                for posted in list.posted.drain(..) {
                    probe.posting();
                    probe.posted(posted);
                }
                // From here on they are the device's, even if ringing panics.
                list.start = qp.queues.send_queue().mark();
                drop(qp.queues.send_queue().batch_since(start, probe));
                Ok(())
            })
        });
        if posted.is_err() {
            take_back(&mut list, qp.queues.send_queue());
        }
        posted.err().map_or(0, |errno| errno.0)
    }
}

/// A queue pair's C struct with only its functions filled in.
pub fn operations() -> ibv_qp_ex {
    macro_rules! table {
        ($($name:ident)*) => { ibv_qp_ex { $($name: Some($name),)* ..Default::default() } };
    }
    table! {
        wr_start wr_abort wr_complete wr_send wr_send_imm wr_rdma_read wr_rdma_write wr_rdma_write_imm wr_atomic_cmp_swp
        wr_atomic_fetch_add wr_set_ud_addr wr_set_sge wr_set_sge_list wr_set_inline_data wr_set_inline_data_list
    }
}
