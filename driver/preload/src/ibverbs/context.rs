//! One open of a device.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use bareverbs::{Device, Gid, Mac};

use super::events::Events;
use super::function::Function;
use super::object::Objects;
use super::{cq, poll, post, qp, query};
use crate::abi::*;
use crate::ffi::guard::{self, Errno, Result};
use crate::ffi::lock::{generation, lock};

#[repr(C)]
pub struct Context {
    c: UnsafeCell<verbs_context>,
    born: u32,
    /// Stands for the kernel's descriptor, which programs may duplicate or flag.
    _commands: File,
    pub objects: Objects,
    pub events: Events,
    pub function: Arc<Function>,
}

impl Context {
    /// # Safety
    ///
    /// `context` is open.
    unsafe fn around(context: *mut ibv_context) -> *mut Self {
        // SAFETY: it lies inside one of these.
        unsafe { context.byte_sub(offset_of!(verbs_context, context)) }.cast()
    }

    /// # Safety
    ///
    /// `context` is null, or open for as long as the result is used.
    pub unsafe fn of<'a>(context: *mut ibv_context) -> Result<&'a Self> {
        Errno::INVALID.unless(!context.is_null())?;
        // SAFETY: by the caller's promise.
        let context = unsafe { &*Self::around(context) };
        Errno::INHERITED.unless(context.born == generation()).map(|()| context)
    }

    pub fn as_c(&self) -> *mut ibv_context {
        std::ptr::from_ref(self).cast_mut().wrapping_byte_add(offset_of!(verbs_context, context)).cast()
    }

    pub fn device(&self) -> &Device {
        &self.function.device
    }
}

/// # Safety
///
/// `context` is open for as long as the result is used.
pub unsafe fn device_of<'a>(context: *mut ibv_context) -> &'a Device {
    // SAFETY: by the caller's promise.
    unsafe { &*Context::around(context) }.device()
}

/// Records a peer's MAC, for which `ibv_ah_attr` has no field.
///
/// # Safety
///
/// `context` is open.
pub unsafe fn learn_neighbour(context: *mut ibv_context, gid: Gid, mac: Mac) {
    // SAFETY: by the caller's promise.
    if let Ok(context) = unsafe { Context::of(context) } {
        lock(&context.function.neighbours).learn(gid, mac);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    guard::pointer(|| {
        // SAFETY: the caller's contract.
        let function = unsafe { Function::of(device) }?;
        let events = Events::new(&function.device)?;
        let commands = File::open("/dev/null")?;
        let ops = ibv_context_ops {
            _compat_query_device: Some(query::ibv_query_device),
            _compat_query_port: Some(query::ibv_query_port),
            poll_cq: Some(poll::poll_cq),
            req_notify_cq: Some(cq::req_notify_cq),
            post_srq_recv: Some(post::post_srq_recv),
            post_send: Some(post::post_send),
            post_recv: Some(post::post_recv),
            ..Default::default()
        };
        let context = ibv_context {
            device,
            ops,
            cmd_fd: commands.as_raw_fd(),
            async_fd: events.inbox.descriptor(),
            num_comp_vectors: 1,
            abi_compat: usize::MAX,
            ..Default::default()
        };
        let c = UnsafeCell::new(verbs_context {
            query_port: Some(query::query_port),
            query_rt_values: Some(query::query_rt_values),
            query_device_ex: Some(query::query_device_ex),
            create_cq_ex: Some(cq::create_cq_ex),
            create_qp_ex: Some(qp::create_qp_ex),
            sz: size_of::<verbs_context>(),
            context,
            ..Default::default()
        });
        let context = Context {
            c,
            born: generation(),
            _commands: commands,
            objects: Objects::default(),
            events,
            function,
        };
        Ok(Box::leak(Box::new(context)).as_c())
    })
}

/// Also destroys whatever the program left, as the kernel does, so that the device stops using its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the caller's contract.
    guard::minus_one(|| match unsafe { Context::of(context) } {
        Ok(_) => {
            // SAFETY: it came from a box, and the caller uses it no more.
            drop(unsafe { Box::from_raw(Context::around(context)) });
            Ok(())
        }
        Err(Errno::INHERITED) => Ok(()),
        Err(errno) => Err(errno),
    })
}
