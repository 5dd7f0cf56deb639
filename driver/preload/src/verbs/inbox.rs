//! Events on their way to the program, behind a descriptor, and the count of those not yet acknowledged.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::lock::lock;
use crate::guard::{self, Result};

/// A completion channel, or a context's asynchronous events.
pub struct Inbox {
    events: Mutex<VecDeque<(Arc<Source>, u32)>>,
    /// The program's descriptor. It holds one byte, sent through `bell`, while `events` is not empty.
    door: UnixStream,
    bell: UnixStream,
}

/// An object, as the subject of events in one inbox.
pub struct Source {
    inbox: Arc<Inbox>,
    /// What its events name. While it is null they are dropped.
    element: AtomicPtr<c_void>,
    unacknowledged: Mutex<u32>,
    acknowledged: Condvar,
}

unsafe extern "C-unwind" {
    /// Declared again, because cancellation unwinds out of it.
    #[link_name = "recv"]
    fn cancellable_recv(socket: c_int, buffer: *mut u8, len: usize, flags: c_int) -> isize;
}

impl Inbox {
    pub fn new() -> Result<Arc<Self>> {
        let (door, bell) = UnixStream::pair()?;
        Ok(Arc::new(Self { events: Mutex::default(), door, bell }))
    }

    pub fn descriptor(&self) -> c_int {
        self.door.as_raw_fd()
    }

    /// Changes the events, and keeps the descriptor in step.
    fn change<R>(&self, change: impl FnOnce(&mut VecDeque<(Arc<Source>, u32)>) -> R) -> R {
        let mut events = lock(&self.events);
        let was_empty = events.is_empty();
        let result = change(&mut events);
        let (mut byte, flags) = (0u8, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        // SAFETY: the buffer is one byte. The calls fail only if the program has closed or read its descriptor.
        unsafe {
            match (was_empty, events.is_empty()) {
                (true, false) => _ = libc::send(self.bell.as_raw_fd(), (&raw const byte).cast(), 1, flags),
                (false, true) => _ = libc::recv(self.descriptor(), (&raw mut byte).cast(), 1, flags),
                _ => {}
            }
        }
        result
    }

    /// Takes the next event's element and kind, or sets `errno`.
    ///
    /// Like the `read` that it stands for, it obeys `O_NONBLOCK` and `SA_RESTART`, and is a cancellation point. So
    /// neither it nor its callers may have anything to drop.
    pub fn next(&self) -> Option<(*mut c_void, u32)> {
        loop {
            // SAFETY: the buffer is one byte.
            if unsafe { cancellable_recv(self.descriptor(), &mut 0, 1, libc::MSG_PEEK) } < 1 {
                return None;
            }
            let take = |events: &mut VecDeque<(Arc<Source>, u32)>| {
                let (source, kind) = events.pop_front()?;
                *lock(&source.unacknowledged) += 1;
                Some((source.element.load(Relaxed), kind))
            };
            // Another thread may have been quicker.
            if let Some(event) = guard::catch(|| Ok(self.change(take))).ok()? {
                return Some(event);
            }
        }
    }
}

impl Source {
    pub fn new(inbox: &Arc<Inbox>) -> Arc<Self> {
        let (element, unacknowledged, acknowledged) = Default::default();
        Arc::new(Self { inbox: inbox.clone(), element, unacknowledged, acknowledged })
    }

    pub fn open<T>(&self, element: *mut T) {
        self.inbox.change(|_| self.element.store(element.cast(), Relaxed));
    }

    pub fn raise(self: &Arc<Self>, kind: u32) {
        self.inbox.change(|events| {
            if !self.element.load(Relaxed).is_null() {
                events.push_back((self.clone(), kind));
            }
        });
    }

    pub fn acknowledge(&self, count: u32) {
        let mut unacknowledged = lock(&self.unacknowledged);
        *unacknowledged = unacknowledged.saturating_sub(count);
        self.acknowledged.notify_all();
    }

    /// Withdraws the events that the program has not taken, and allows no more.
    pub fn withdraw(&self) {
        self.inbox.change(|events| {
            self.element.store(ptr::null_mut(), Relaxed);
            events.retain(|(source, _)| !ptr::eq(&**source, self));
        });
    }

    /// Withdraws, and waits until the program has acknowledged the events that it did take.
    pub fn close(&self) {
        self.withdraw();
        let waited = self.acknowledged.wait_while(lock(&self.unacknowledged), |count| *count > 0);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }
}

/// An object's own handle to its source. Waiting events refer to the inbox that holds them, so they go with this.
pub struct Owned(pub Arc<Source>);

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.withdraw();
    }
}
