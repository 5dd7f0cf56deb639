//! Completion channels.

use std::ffi::c_int;
use std::sync::Arc;

use super::context::Context;
use super::event_queue::EventQueue;
use super::object::Object;
use crate::abi::*;
use crate::ffi::guard;

pub type Channel = Object<ibv_comp_channel, Arc<EventQueue>>;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    guard::pointer(|| {
        // SAFETY: the caller's contract.
        let (owner, queue) = (unsafe { Context::of(context) }?, EventQueue::new()?);
        let c = ibv_comp_channel { context, fd: queue.descriptor(), refcnt: 0 };
        Ok(Channel::create(owner, c, queue).as_c())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { Channel::destroy(channel, |_| ()) }
}
