//! Shared receive queues.

use std::ffi::c_int;

use bareverbs::SharedReceiveQueue;

use super::memory::Pd;
use super::object::{Object, Use, argument, input};
use super::probed::{Probed, with_queue};
use super::subscriptions::{Subject, Subscriber};
use crate::abi::*;
use crate::ffi::guard::{self, Errno};
use crate::ffi::lock::Lock;

pub type Srq = Object<ibv_srq, SrqState>;

pub struct SrqState {
    pub events: Subscriber,
    pub queue: Lock<Probed<SharedReceiveQueue>>,
    shape: ibv_srq_attr,
    _domain: Use,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    guard::pointer(|| {
        // SAFETY: the caller's contract.
        let (domain, init) = unsafe { (Pd::of(pd)?, argument(init)?) };
        let context = domain.context();
        let shape =
            ibv_srq_attr { max_wr: init.attr.max_wr, max_sge: init.attr.max_sge.max(1), srq_limit: 0 };
        let queue = domain.shared_receive_queue(shape.max_wr, shape.max_sge)?;
        init.attr.max_sge = shape.max_sge;
        let (srq_context, handle) = (init.srq_context, queue.number());
        let c = ibv_srq { context: context.as_c(), srq_context, pd, handle, ..Default::default() };
        let events = context.events.subscribe(Subject::Srq(handle));
        let queue = Lock::new(Probed::new(queue, &context.function));
        let srq = Srq::create(context, c, SrqState { events, queue, shape, _domain: domain.used() });
        srq.events.open(srq.as_c());
        Ok(srq.as_c())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_srq(srq: *mut ibv_srq, attributes: *mut ibv_srq_attr, mask: c_int) -> c_int {
    guard::status(|| {
        // SAFETY: the caller's contract.
        let (srq, attributes) = unsafe { (Srq::of(srq)?, input(attributes)?) };
        match mask {
            0 => Ok(()),
            IBV_SRQ_LIMIT => {
                Ok(with_queue!(&*srq.queue.lock()?, |queue| queue.arm_limit(attributes.srq_limit))?)
            }
            _ => Err(Errno::invalid("only a shared receive queue's limit can change, not its size")),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, attributes: *mut ibv_srq_attr) -> c_int {
    guard::status(|| {
        // SAFETY: the caller's contract.
        let (srq, attributes) = unsafe { (Srq::of(srq)?, argument(attributes)?) };
        let srq_limit = with_queue!(&*srq.queue.lock()?, |queue| queue.limit())?;
        *attributes = ibv_srq_attr { srq_limit, ..srq.shape };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { Srq::destroy(srq, |srq| srq.events.close()) }
}
