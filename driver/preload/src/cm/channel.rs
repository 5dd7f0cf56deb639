//! An event channel: a queue behind a descriptor that is readable exactly while the queue has something.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::{io, ptr};

use bareverbs::exchange::Withheld;

use super::abi::*;
use super::id::Key;
use crate::verbs::lock;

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
    /// The program's end, then the one that rings. Waiters only peek, which an eventfd would not let them do.
    ends: Withheld<(UnixStream, UnixStream)>,
    queue: Mutex<VecDeque<Event>>,
}

impl Channel {
    #[expect(clippy::arc_with_non_send_sync, reason = "it is shared only under the manager's lock")]
    pub fn new() -> io::Result<Arc<Self>> {
        let ends = Withheld::open(UnixStream::pair, |(near, far)| vec![near.as_raw_fd(), far.as_raw_fd()])?;
        Ok(Arc::new(Self {
            public: rdma_event_channel { fd: ends.0.as_raw_fd() },
            ends,
            queue: Mutex::default(),
        }))
    }

    pub fn public(&self) -> *mut rdma_event_channel {
        ptr::from_ref(&self.public).cast_mut()
    }

    pub fn fd(&self) -> i32 {
        self.public.fd
    }

    fn change<T>(&self, change: impl FnOnce(&mut VecDeque<Event>) -> T) -> T {
        let mut queue = lock(&self.queue);
        let was_empty = queue.is_empty();
        let result = change(&mut queue);
        // Neither can block, and either fails only if the program has closed the descriptor.
        _ = match (was_empty, queue.is_empty()) {
            (true, false) => (&self.ends.1).write(&[0]),
            (false, true) => (&self.ends.0).read(&mut [0]),
            _ => Ok(0),
        };
        result
    }

    pub fn push(&self, event: Event) {
        self.change(|queue| queue.push_back(event));
    }

    pub fn pop(&self) -> Option<Event> {
        self.change(VecDeque::pop_front)
    }

    pub fn count(&self, owner: Key) -> usize {
        lock(&self.queue).iter().filter(|event| event.owner() == owner).count()
    }

    /// Takes back the events that are `chosen`.
    pub fn withdraw(&self, chosen: impl Fn(&Event) -> bool) -> VecDeque<Event> {
        self.change(|queue| {
            let (taken, kept) = queue.drain(..).partition(chosen);
            *queue = kept;
            taken
        })
    }
}
