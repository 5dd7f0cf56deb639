//! Posting lists of requests and receives.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;

use bareverbs::raw::{Data, Segment};
use bareverbs::{Batch, Probe, QueuePair, Refusal, Remote, Request};

use super::Qp;
use super::request::{MOST_PIECES, SendConfig, bytes_at};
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

/// Posts `wr` if it is a plain send or write of one entry on a connected queue pair, as most are. The driver's post
/// is inlined, so each of the four kinds gets a copy with no branches on the kind and no loop.
///
/// # Safety
///
/// `wr` is as `ibv_post_send` asks.
#[inline(always)]
unsafe fn post_plain(
    config: SendConfig,
    wr: &ibv_send_wr,
    mut post: impl FnMut(Request<'_, Data<'_>>) -> Result<(), Refusal>,
) -> Option<Result> {
    let flags = wr.send_flags | config.flags;
    if config.datagrams
        || config.max_sge == 0
        || wr.num_sge != 1
        || flags & (IBV_SEND_FENCE | IBV_SEND_SOLICITED) != 0
    {
        return None;
    }
    // SAFETY: by the caller's promise, which also makes the opcode choose the right member of the union.
    unsafe {
        let segment = wr.sg_list.cast::<Segment>().read();
        if segment.len.cast_signed() <= 0 {
            return None;
        }
        let remote = || Remote::new(wr.wr.rdma.remote_addr, 0, wr.wr.rdma.rkey);
        let inline = || [bytes_at(segment.address as usize, segment.len as usize)];
        macro_rules! post {
            ($request:expr) => {
                Some(
                    post($request.id(wr.wr_id).signalled(flags & IBV_SEND_SIGNALED != 0))
                        .map_err(Errno::from),
                )
            };
        }
        match (wr.opcode, flags & IBV_SEND_INLINE != 0) {
            (IBV_WR_RDMA_WRITE, false) => post!(Request::write(Data::Gather(&[segment]), remote())),
            (IBV_WR_RDMA_WRITE, true) => post!(Request::write(Data::Inline(&inline()), remote())),
            (IBV_WR_SEND, false) => post!(Request::send(Data::Gather(&[segment]))),
            (IBV_WR_SEND, true) => post!(Request::send(Data::Inline(&inline()))),
            _ => None,
        }
    }
}

/// # Safety
///
/// `wr` is as `ibv_post_send` asks.
#[inline(never)]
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
        // The device judges lengths.
        let rdma = || Remote::new(wr.wr.rdma.remote_addr, 0, wr.wr.rdma.rkey);
        let word = || Remote::new(wr.wr.atomic.remote_addr, 0, wr.wr.atomic.rkey);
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
        if flags & IBV_SEND_FENCE != 0 {
            request = request.fence();
        }
        if flags & IBV_SEND_SOLICITED != 0
            && (IBV_WR_RDMA_WRITE_WITH_IMM..=IBV_WR_SEND_WITH_IMM).contains(&wr.opcode)
        {
            request = request.solicited();
        }
        Ok(batch.post_raw(request.id(wr.wr_id).signalled(flags & IBV_SEND_SIGNALED != 0))?)
    }
}

/// Posts the list with one doorbell. After a failure, `wr` is the first request that was not posted.
///
/// # Safety
///
/// The list is as `ibv_post_send` asks.
#[inline(always)]
pub unsafe fn post_list<P: Probe>(
    pair: &mut QueuePair<P>,
    config: SendConfig,
    wr: &mut *mut ibv_send_wr,
) -> Result {
    // SAFETY: by the caller's promise.
    unsafe {
        if let Some(alone) = wr.as_ref()
            && alone.next.is_null()
            && let Some(outcome) = post_plain(
                config,
                alone,
                #[inline(always)]
                |request| pair.post_raw(request),
            )
        {
            return outcome;
        }
        let outcome;
        (outcome, *wr) = post_batch(pair, config, *wr);
        outcome
    }
}

/// Also gives the request at which it stopped.
///
/// # Safety
///
/// As for [`post_list`].
#[inline(never)]
unsafe fn post_batch<P: Probe>(
    pair: &mut QueuePair<P>,
    config: SendConfig,
    mut wr: *mut ibv_send_wr,
) -> (Result, *mut ibv_send_wr) {
    let mut batch = pair.batch();
    // SAFETY: by the caller's promise.
    unsafe {
        while let Some(request) = wr.as_ref() {
            let plain = post_plain(
                config,
                request,
                #[inline(always)]
                |request| batch.post_raw(request),
            );
            if let Err(errno) = plain.unwrap_or_else(|| post_any(&mut batch, config, request)) {
                return (Err(errno), wr);
            }
            wr = request.next;
        }
    }
    (Ok(()), wr)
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

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let qp = Qp::at(qp.cast());
        let outcome = guard::catch_quickly(|| {
            with_queue!(&mut qp.queues.lock()?.pair, |pair| post_list(pair, qp.send_config, &mut wr))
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
    qp: *mut ibv_qp,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let outcome = guard::catch_quickly(|| {
            let mut queues = Qp::at(qp.cast()).queues.lock()?;
            with_queue!(&mut queues.pair, |pair| post_receives(&mut wr, |id, list| pair
                .receive_raw(id, list)))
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
