//! Asynchronous events. Those of a queue go to the context that made it, and those of the port to every context.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, Mutex};

use bareverbs::raw::EventHook;
use bareverbs::{Device, Event};

use super::PORT;
use super::context::Context;
use super::inbox::{Inbox, Owned, Source};
use super::{cq::Cq, qp::Qp, srq::Srq};
use crate::abi::*;
use crate::ffi::guard::{self, Result};
use crate::ffi::lock::lock;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    Port,
    Qp(u32),
    Cq(u32),
    Srq(u32),
}

type Sources = Arc<Mutex<HashMap<Subject, Arc<Source>>>>;

/// Those of one context.
pub struct Events {
    _hook: EventHook,
    _port: Subscriber,
    sources: Sources,
    pub inbox: Arc<Inbox>,
}

/// An object's place among the sources. It must be dropped before the object's number is free for another.
pub struct Subscriber {
    source: Owned,
    subject: Subject,
    sources: Sources,
}

fn translate(event: Event) -> Option<(Subject, u32)> {
    Some(match event {
        Event::Established { queue_pair } => (Subject::Qp(queue_pair), IBV_EVENT_COMM_EST),
        Event::QueuePairFailed { queue_pair } => (Subject::Qp(queue_pair), IBV_EVENT_QP_FATAL),
        Event::InvalidRequest { queue_pair } => (Subject::Qp(queue_pair), IBV_EVENT_QP_REQ_ERR),
        Event::AccessViolation { queue_pair } => (Subject::Qp(queue_pair), IBV_EVENT_QP_ACCESS_ERR),
        Event::LastReceive { queue_pair } => (Subject::Qp(queue_pair), IBV_EVENT_QP_LAST_WQE_REACHED),
        Event::SharedQueueLow { queue } => (Subject::Srq(queue), IBV_EVENT_SRQ_LIMIT_REACHED),
        Event::SharedQueueFailed { queue } => (Subject::Srq(queue), IBV_EVENT_SRQ_ERR),
        Event::CompletionQueueFailed { queue } => (Subject::Cq(queue), IBV_EVENT_CQ_ERR),
        Event::PortUp => (Subject::Port, IBV_EVENT_PORT_ACTIVE),
        Event::PortDown => (Subject::Port, IBV_EVENT_PORT_ERR),
        Event::PortChanged => (Subject::Port, IBV_EVENT_LID_CHANGE),
        Event::DeviceFailed => (Subject::Port, IBV_EVENT_DEVICE_FATAL),
        _ => return None,
    })
}

impl Events {
    pub fn new(device: &Device) -> Result<Self> {
        let (inbox, sources) = (Inbox::new()?, Sources::default());
        let port = Subscriber::new(&inbox, &sources, Subject::Port);
        // The element is a union, of which this is the `int`.
        let port_number = usize::from(PORT) << if cfg!(target_endian = "big") { usize::BITS - 32 } else { 0 };
        port.open(ptr::without_provenance_mut::<()>(port_number));
        let heard = sources.clone();
        let hook = device.on_event(move |event| {
            if let Some((subject, kind)) = translate(event)
                && let Some(source) = lock(&heard).get(&subject)
            {
                source.raise(kind);
            }
        })?;
        Ok(Self { _hook: hook, _port: port, sources, inbox })
    }

    pub fn subscribe(&self, subject: Subject) -> Subscriber {
        Subscriber::new(&self.inbox, &self.sources, subject)
    }
}

impl Subscriber {
    fn new(inbox: &Arc<Inbox>, sources: &Sources, subject: Subject) -> Self {
        let source = Source::new(inbox);
        lock(sources).insert(subject, source.clone());
        Self { source: Owned(source), subject, sources: sources.clone() }
    }
}

impl std::ops::Deref for Subscriber {
    type Target = Source;

    fn deref(&self) -> &Source {
        &self.source.0
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        lock(&self.sources).remove(&self.subject);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the caller's contract.
    let Ok(context) = guard::catch(|| unsafe { Context::of(context) }) else { return -1 };
    let Some((element, event_type)) = context.events.inbox.clone().next() else { return -1 };
    // SAFETY: the caller's contract.
    unsafe { event.write(ibv_async_event { element, event_type }) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the caller's contract; an object outlives the events that are not acknowledged.
    guard::status(|| unsafe {
        let ibv_async_event { element, event_type } = *event;
        let subscriber = match event_type {
            IBV_EVENT_CQ_ERR => &Cq::of(element.cast())?.events,
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => &Srq::of(element.cast())?.events,
            IBV_EVENT_QP_FATAL..=IBV_EVENT_COMM_EST | IBV_EVENT_QP_LAST_WQE_REACHED => {
                &Qp::of(element.cast())?.events
            }
            _ => return Ok(()),
        };
        subscriber.acknowledge(1);
        Ok(())
    });
}
