//! Pins pages as VFIO does but without root, by making them fixed buffers of an io_uring.

#![allow(unsafe_code, reason = "hands memory to the kernel")]

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use io_uring::types::Fd;
use io_uring::{IoUring, opcode};

use super::by_address::Pipe;
use crate::device::dma::Transfer;

/// The most fixed buffers that a ring can have.
const SLOTS: u16 = 1 << 14;

/// One pinned range. It stays pinned until it is given back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot(u16);

pub(super) struct Pins {
    ring: IoUring,
    pipe: Pipe,
    free: Vec<u16>,
}

impl Pins {
    pub(super) fn new() -> io::Result<Self> {
        let ring: IoUring = IoUring::builder().dontfork().build(1)?;
        ring.submitter().register_buffers_sparse(SLOTS.into())?;
        Ok(Self { ring, pipe: Pipe::new()?, free: (0..SLOTS).collect() })
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.pipe.descriptors().into_iter().chain([self.ring.as_raw_fd()])
    }

    pub(super) fn pin(&mut self, address: usize, len: usize) -> io::Result<Slot> {
        let slot =
            *self.free.last().ok_or_else(|| io::Error::other("all of the ring's buffers are in use"))?;
        self.set(slot, address, len)?;
        self.free.pop();
        Ok(Slot(slot))
    }

    pub(super) fn unpin(&mut self, Slot(slot): Slot) {
        // If that fails, the slot's next use unpins it.
        let _ = self.set(slot, 0, 0);
        self.free.push(slot);
    }

    fn set(&self, slot: u16, address: usize, len: usize) -> io::Result<()> {
        let buffer = libc::iovec { iov_base: address as _, iov_len: len };
        // SAFETY: the kernel checks the range and keeps its pages, and touches them only in `transfer`.
        unsafe { self.ring.submitter().register_buffers_update(slot.into(), &[buffer], None) }
    }

    /// Copies at most a chunk to or from the pages that were at `address` when they were pinned.
    ///
    /// # Safety
    /// If the transfer is a write, the host must have mapped the pages for the device.
    pub(super) unsafe fn transfer(
        &mut self,
        slot: Slot,
        address: usize,
        transfer: Transfer<'_>,
    ) -> io::Result<()> {
        let (len, ring) = (transfer.len() as u32, &mut self.ring);
        self.pipe.relay(transfer, |pipe, is_write| {
            let entry = if is_write {
                opcode::ReadFixed::new(Fd(pipe), address as _, len, slot.0).build()
            } else {
                opcode::WriteFixed::new(Fd(pipe), address as _, len, slot.0).build()
            };
            // SAFETY: the entry names pinned pages and the pipe, which outlive the wait below.
            unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
            loop {
                match ring.completion().next().map(|completion| completion.result()) {
                    Some(copied) if copied == len.cast_signed() => return Ok(()),
                    Some(_) => return Err(io::Error::from_raw_os_error(libc::EFAULT)),
                    None => {}
                }
                match ring.submit_and_wait(1) {
                    Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                    _ => {}
                }
            }
        })
    }
}
