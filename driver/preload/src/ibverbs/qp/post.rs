//! Posting lists of requests and receives.
//!
//! Each entry point posts what it can without a call, and so without a stack frame, and jumps to a function that does
//! the rest. Those are `extern "C"` to say that they never unwind.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use bareverbs::raw::{Data, Mark, Segment, SendQueue, Unrung};
use bareverbs::{Batch, Probe, Refusal, Request};

use super::Qp;
use super::queues::with_probe;
use super::request::{MOST_PIECES, NOT_QUICK, SendConfig, bytes_at, flagged, remote};
use crate::abi::*;
use crate::ffi::guard::{self, Errno, Result};
use crate::ibverbs::address::Ah;
use crate::ibverbs::probed::with_queue;
use crate::ibverbs::srq::Srq;

/// # Safety
///
/// `list` has `count` entries, if that is between 1 and `most`.
#[inline(always)]
unsafe fn segments<'a>(list: *const ibv_sge, count: c_int, most: usize) -> Result<&'a [Segment]> {
    match count as usize {
        0 => Ok(&[]),
        // SAFETY: by the caller's promise; a `Segment` is laid out as an `ibv_sge` is.
        count if count <= most => Ok(unsafe { slice::from_raw_parts(list.cast(), count) }),
        _ => Err(Errno::invalid(format_args!(
            "a list cannot have {count} entries; the queue's limit is {most}"
        ))),
    }
}

/// Writes `wr` if it has one entry and fits one block, as most do. The driver's post is inlined, so each kind gets a
/// copy with no branches on the kind.
///
/// # Safety
///
/// `wr` is as `ibv_post_send` asks.
#[inline(always)]
unsafe fn try_post(queue: &mut SendQueue, config: &SendConfig, wr: &ibv_send_wr) -> Option<Unrung> {
    let flags = wr.send_flags | config.flags;
    if wr.num_sge != 1 || flags & NOT_QUICK != 0 {
        return None;
    }
    // SAFETY: by the caller's promise, which also makes the opcode choose the right member of the union.
    unsafe {
        let segment = &*wr.sg_list.cast::<Segment>();
        let rdma = || remote(wr.wr.rdma.remote_addr, wr.wr.rdma.rkey);
        macro_rules! post {
            (|$data:ident| $request:expr) => {
                if flags & IBV_SEND_INLINE == 0 {
                    let $data = Data::Gather(slice::from_ref(segment));
                    post!($request)
                } else {
                    let $data = Data::Inline(&[bytes_at(segment.address as usize, segment.len as usize)]);
                    post!($request)
                }
            };
            ($request:expr) => {
                queue.try_post($request.id(wr.wr_id).signalled(flags & IBV_SEND_SIGNALED != 0))
            };
        }
        match wr.opcode {
            IBV_WR_RDMA_WRITE => post!(|data| Request::write(data, rdma())),
            IBV_WR_RDMA_WRITE_WITH_IMM => {
                post!(|data| Request::write(data, rdma()).immediate(u32::from_be(wr.imm_data)))
            }
            IBV_WR_SEND => post!(|data| Request::send(data)),
            IBV_WR_SEND_WITH_IMM => post!(|data| Request::send(data).immediate(u32::from_be(wr.imm_data))),
            IBV_WR_RDMA_READ => post!(Request::read(Data::Gather(slice::from_ref(segment)), rdma())),
            _ => None,
        }
    }
}

/// # Safety
///
/// `wr` is as `ibv_post_send` asks.
#[inline(always)]
unsafe fn post_any<P: Probe>(batch: &mut Batch<'_, P>, config: SendConfig, wr: &ibv_send_wr) -> Result {
    // SAFETY: by the caller's promise, which also makes the opcode choose the right member of the union.
    unsafe {
        let (list, flags) = (segments(wr.sg_list, wr.num_sge, config.max_sge)?, wr.send_flags | config.flags);
        let mut pieces = [const { MaybeUninit::uninit() }; MOST_PIECES];
        // Only sends and writes can be inline, and on the others the flag means nothing.
        let data = if flags & IBV_SEND_INLINE != 0 && wr.opcode <= IBV_WR_SEND_WITH_IMM {
            for (piece, segment) in pieces.iter_mut().zip(list) {
                piece.write(bytes_at(segment.address as usize, segment.len as usize));
            }
            Data::Inline(pieces[..list.len()].assume_init_ref())
        } else {
            Data::Gather(list)
        };
        let rdma = || remote(wr.wr.rdma.remote_addr, wr.wr.rdma.rkey);
        let word = || remote(wr.wr.atomic.remote_addr, wr.wr.atomic.rkey);
        let mut request = match wr.opcode {
            IBV_WR_RDMA_WRITE => Request::write(data, rdma()),
            IBV_WR_RDMA_WRITE_WITH_IMM => Request::write(data, rdma()).immediate(u32::from_be(wr.imm_data)),
            IBV_WR_SEND => Request::send(data),
            IBV_WR_SEND_WITH_IMM => Request::send(data).immediate(u32::from_be(wr.imm_data)),
            IBV_WR_RDMA_READ => Request::read(data, rdma()),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                Request::compare_swap(data, word(), wr.wr.atomic.compare_add, wr.wr.atomic.swap)
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => Request::fetch_add(data, word(), wr.wr.atomic.compare_add),
            opcode => return Err(Errno::invalid(format_args!("opcode {opcode} is not supported"))),
        };
        if config.datagrams && matches!(wr.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) {
            let DatagramTarget { ah, remote_qpn, remote_qkey } = wr.wr.ud;
            request = request.to(&Ah::of(ah)?.0, remote_qpn, remote_qkey);
        }
        Ok(batch.post_raw(flagged(request, wr.opcode, wr.wr_id, flags))?)
    }
}

/// What a post returns, when it has stopped at `wr`.
///
/// # Safety
///
/// `bad` is null or writable.
#[inline(always)]
unsafe fn report<W>(outcome: Result, wr: *mut W, bad: *mut *mut W) -> c_int {
    let Err(errno) = outcome else { return 0 };
    if !bad.is_null() {
        // SAFETY: by the caller's promise.
        unsafe { bad.write(wr) };
    }
    errno.0
}

/// Posts the list with one doorbell. Most have one request, which a loop would make pay for its registers.
pub unsafe extern "C" fn post_send(
    c: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's contract. The lock is that of the send queue.
    unsafe {
        let qp = Qp::at(c.cast());
        let Some(sends) = qp.queues.sends.try_lock() else { return post_send_contended(c, wr, bad) };
        let queue = qp.queues.send_queue();
        if let Some(only) = wr.as_ref().filter(|first| first.next.is_null()) {
            let start = queue.mark();
            if let Some(written) = try_post(queue, &qp.send_config, only) {
                if queue.try_ring(written) {
                    return 0;
                }
                sends.pass_on();
                return post_rest(c, ptr::null_mut(), ptr::null_mut(), start);
            }
        }
        sends.pass_on();
        post_list(c, wr, bad)
    }
}

/// Takes over the lock.
#[inline(never)]
unsafe extern "C" fn post_list(
    c: *mut ibv_qp,
    mut wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        let qp = Qp::at(c.cast());
        let queue = qp.queues.send_queue();
        let start = queue.mark();
        while let Some(request) = wr.as_ref()
            && let Some(last) = try_post(queue, &qp.send_config, request)
        {
            wr = request.next;
            if wr.is_null() && queue.try_ring(last) {
                drop(qp.queues.sends.resume());
                return 0;
            }
        }
        post_rest(c, wr, bad, start)
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn post_send_contended(
    c: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        let queues = &Qp::at(c.cast()).queues;
        match guard::catch_quickly(|| {
            queues.sends.lock().and_then(|sends| sends.refuse_if_building().map(|()| sends.pass_on()))
        }) {
            Ok(()) => post_list(c, wr, bad),
            Err(errno) => report(Err(errno), wr, bad),
        }
    }
}

/// Takes over the lock, posts from `wr` on, and rings for all since `start`.
#[inline(never)]
unsafe extern "C" fn post_rest(
    c: *mut ibv_qp,
    mut wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
    start: Mark,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        let qp = Qp::at(c.cast());
        let _sends = qp.queues.sends.resume();
        let outcome = guard::data_path(qp.send_config.is_simulated, || {
            with_probe!(qp.queues, |probe| {
                let mut batch = qp.queues.send_queue().batch_since(start, probe);
                while let Some(request) = wr.as_ref() {
                    post_any(&mut batch, qp.send_config, request)?;
                    wr = request.next;
                }
                Ok(())
            })
        });
        report(outcome, wr, bad)
    }
}

/// # Safety
///
/// The list is as `ibv_post_recv` asks.
#[inline(always)]
unsafe fn post_receives(
    wr: &mut *mut ibv_recv_wr,
    mut post: impl FnMut(u64, &[Segment]) -> Result<(), Refusal>,
) -> Result {
    // SAFETY: by the caller's promise.
    while let Some(receive) = unsafe { wr.as_ref() } {
        // SAFETY: likewise. The driver checks the count, but for its sign.
        post(receive.wr_id, unsafe { segments(receive.sg_list, receive.num_sge, c_int::MAX as usize) }?)?;
        *wr = receive.next;
    }
    Ok(())
}

pub unsafe extern "C" fn post_recv(
    c: *mut ibv_qp,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's contract. The lock is that of the receive queue.
    unsafe {
        let queues = &Qp::at(c.cast()).queues;
        if queues.probe.is_none()
            && let Some(_receives) = queues.receives.try_lock()
        {
            while let Some(receive) = wr.as_ref()
                && receive.num_sge == 1
                && queues.receive_queue().try_post(receive.wr_id, receive.sg_list.cast::<Segment>().read())
            {
                wr = receive.next;
                if wr.is_null() {
                    return 0;
                }
            }
        }
        post_other_receives(c, wr, bad)
    }
}

#[inline(never)]
unsafe extern "C" fn post_other_receives(
    c: *mut ibv_qp,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: as in `post_recv`.
    unsafe {
        let queues = &Qp::at(c.cast()).queues;
        let outcome = guard::catch_quickly(|| {
            let _receives = queues.receives.lock()?;
            with_probe!(queues, |probe| post_receives(&mut wr, |id, list| queues
                .receive_queue()
                .post_raw(id, list, probe)))
        });
        report(outcome, wr, bad)
    }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let outcome = guard::catch_quickly(|| {
            let mut queue = Srq::at(srq).queue.lock()?;
            with_queue!(&mut *queue, |queue| post_receives(&mut wr, |id, list| queue.receive_raw(id, list)))
        });
        report(outcome, wr, bad)
    }
}
