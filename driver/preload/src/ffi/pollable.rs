//! A queue behind a descriptor that is readable exactly while the queue has something.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::{mem, ptr};

use bareverbs::sys::lock;

use crate::ffi::guard::Result;

pub struct Pollable<T> {
    queue: Mutex<VecDeque<T>>,
    /// The program's descriptor. It holds one byte, sent through `writer`, while `queue` is not empty.
    reader: UnixStream,
    writer: UnixStream,
}

/// Waits on a queue's descriptor. It gives 1 if there is something, 0 if the queue was dropped, or -1 and `errno`.
///
/// Like the `read` that it stands for, it obeys `O_NONBLOCK` and `SA_RESTART`, and is a cancellation point. So its
/// callers may have nothing to drop.
pub fn peek(descriptor: c_int) -> isize {
    type Recv = unsafe extern "C-unwind" fn(c_int, *mut u8, usize, c_int) -> isize;
    // Cancellation unwinds out of `recv`, which `libc` declares never to unwind. The optimiser believes that of any
    // call that it can trace to the symbol, even under a second declaration, and the process then aborts.
    // SAFETY: the signature is that of `recv`, and the buffer is one byte.
    unsafe {
        let recv = mem::transmute::<*const (), Recv>(libc::recv as *const ());
        ptr::read_volatile(&recv)(descriptor, &mut 0, 1, libc::MSG_PEEK)
    }
}

impl<T> Pollable<T> {
    pub fn new() -> Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self { queue: Mutex::default(), reader, writer })
    }

    pub fn descriptor(&self) -> c_int {
        self.reader.as_raw_fd()
    }

    /// Changes the queue, and keeps the descriptor in step.
    pub fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut queue = lock(&self.queue);
        let was_empty = queue.is_empty();
        let result = change(&mut queue);
        let (mut byte, flags) = (0u8, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        // SAFETY: the buffer is one byte. The calls fail only if the program has closed or read its descriptor.
        unsafe {
            match (was_empty, queue.is_empty()) {
                (true, false) => _ = libc::send(self.writer.as_raw_fd(), (&raw const byte).cast(), 1, flags),
                (false, true) => _ = libc::recv(self.descriptor(), (&raw mut byte).cast(), 1, flags),
                _ => {}
            }
        }
        result
    }
}
