//! Completion channels.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use super::context::Context;
use super::cq::Cq;
use super::inbox::Inbox;
use super::object::Object;
use super::probed::with_queue;
use crate::abi::*;
use crate::ffi::guard;

pub type Channel = Object<ibv_comp_channel, Arc<Inbox>>;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    guard::pointer(|| {
        // SAFETY: the caller's contract.
        let (owner, inbox) = (unsafe { Context::of(context) }?, Inbox::new()?);
        let c = ibv_comp_channel { context, fd: inbox.descriptor(), refcnt: 0 };
        Ok(Channel::create(owner, c, inbox).as_c())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { Channel::destroy(channel, |_| ()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    let Ok(channel) = guard::catch(|| unsafe { Channel::of(channel) }) else { return -1 };
    let Some((element, _)) = Inbox::next(Arc::clone(channel)) else { return -1 };
    // It fails only for a queue that has, which the next poll reports.
    _ = guard::catch(|| {
        // SAFETY: the queue outlives an event that is not acknowledged.
        let mut poller = unsafe { Cq::at(element.cast()) }.poller.lock()?;
        Ok(with_queue!(&mut poller.queue, |queue| queue.note_notice())?)
    });
    // SAFETY: the caller's contract, and likewise.
    unsafe {
        cq.write(element.cast());
        cq_context.write((*element.cast::<ibv_cq>()).cq_context);
    }
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) {
    guard::status(|| {
        // SAFETY: the caller's contract.
        if let Some((notices, _)) = &unsafe { Cq::of(cq.cast()) }?.channel {
            notices.0.acknowledge(count);
        }
        Ok(())
    });
}
