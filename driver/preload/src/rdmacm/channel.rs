//! Events, and the channels in which they wait.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use libc::pthread_t;

use super::abi::*;
use super::id::Key;
use crate::ffi::guard::Result;
use crate::ffi::pollable::Pollable;

#[repr(C)]
pub struct Event {
    pub public: rdma_cm_event,
    private: Vec<u8>,
}

impl Event {
    pub fn new(id: Key, kind: u32, status: i32) -> Self {
        let public = rdma_cm_event { id: id.0, event: kind, status, ..Default::default() };
        Self { public, private: Vec::new() }
    }

    /// Adds private data, padded with zeroes as InfiniBand's messages are. Set the other parameters first.
    pub fn carrying(mut self, private: Vec<u8>, capacity: usize) -> Self {
        self.private = private;
        self.private.resize(capacity, 0);
        self.public.param.conn.private_data = self.private.as_ptr();
        self.public.param.conn.private_data_len = capacity as u8;
        self
    }

    /// The id that it moves with, and that cannot be destroyed until it is acknowledged. A request is its listener's.
    pub fn owner(&self) -> Key {
        Key(if self.public.listen_id.is_null() { self.public.id } else { self.public.listen_id })
    }
}

#[repr(C)]
pub struct Channel {
    public: rdma_event_channel,
    queue: Pollable<Event>,
    /// The thread that last asked for an event.
    pub reader: Cell<Option<pthread_t>>,
}

impl Channel {
    #[expect(clippy::arc_with_non_send_sync, reason = "it is shared only under the manager's lock")]
    pub fn new() -> Result<Arc<Self>> {
        let queue = Pollable::new()?;
        Ok(Arc::new(Self {
            public: rdma_event_channel { fd: queue.descriptor() },
            queue,
            reader: Cell::new(None),
        }))
    }

    pub fn public(&self) -> *mut rdma_event_channel {
        ptr::from_ref(&self.public).cast_mut()
    }

    pub fn fd(&self) -> i32 {
        self.public.fd
    }

    pub fn push(&self, event: Event) {
        self.queue.change(|queue| queue.push_back(event));
    }

    /// Whether another thread reads it, and would block if it found nothing.
    pub fn can_strand_reader(&self) -> bool {
        // SAFETY: neither call has preconditions.
        unsafe {
            self.reader.get().is_some_and(|reader| reader != libc::pthread_self())
                && libc::fcntl(self.fd(), libc::F_GETFL) & libc::O_NONBLOCK == 0
        }
    }

    pub fn pop(&self) -> Option<Event> {
        // SAFETY: it has no preconditions.
        self.reader.set(Some(unsafe { libc::pthread_self() }));
        self.queue.change(VecDeque::pop_front)
    }

    pub fn count(&self, owner: Key) -> usize {
        self.queue.change(|queue| queue.iter().filter(|event| event.owner() == owner).count())
    }

    /// Takes back the events that are `chosen`.
    pub fn withdraw(&self, chosen: impl Fn(&Event) -> bool) -> VecDeque<Event> {
        self.queue.change(|queue| {
            let (taken, kept) = queue.drain(..).partition(chosen);
            *queue = kept;
            taken
        })
    }
}
