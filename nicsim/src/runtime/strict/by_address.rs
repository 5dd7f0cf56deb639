//! Reaches the process's memory through the kernel, which answers a bad address with an error and not a signal.

#![allow(unsafe_code, reason = "system calls on memory that the host has mapped for the device")]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::pipe::{PipeFlags, pipe_with};

use super::CHUNK;
use crate::device::dma::Transfer;

/// The kernel keeps the process from mapping anything, such as a new peer's ring, while it faults this much in.
const FAULT_AT_ONCE: usize = 2 << 20;

pub(crate) fn page_size() -> usize {
    // SAFETY: the call takes no pointer, and this name cannot fail.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Faults in the pages of a range, as VFIO does when it maps them, and like it fails with `EFAULT` unless all are
/// mapped and allow the access. It changes no byte. Before Linux 5.14 it does nothing.
pub fn fault_in(address: usize, len: usize, writable: bool) -> io::Result<()> {
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    let (first, end) = (address & !(page_size() - 1), address.saturating_add(len));
    // SAFETY: this advice only faults pages in.
    let populates = |start: usize, len| unsafe { libc::madvise(start as _, len, advice) } == 0;
    let all =
        (first..end).step_by(FAULT_AT_ONCE).all(|start| populates(start, FAULT_AT_ONCE.min(end - start)));
    if all || !populates(first, 0) { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
}

/// Copies at most [`CHUNK`] bytes.
///
/// # Safety
/// If the transfer is a write, the host must have mapped the range for the device.
pub(crate) unsafe fn transfer(address: usize, mut transfer: Transfer<'_>) -> io::Result<()> {
    let len = transfer.len();
    let vector = |address: usize| libc::iovec { iov_base: address as _, iov_len: len };
    let process = std::process::id().cast_signed();
    // SAFETY: the kernel checks `address`, and the other vector is the transfer's own bytes.
    let copied = unsafe {
        match &mut transfer {
            Transfer::Read(into) => {
                let into = into.as_mut_ptr().expose_provenance();
                libc::process_vm_readv(process, &vector(into), 1, &vector(address), 1, 0)
            }
            Transfer::Write(from) => {
                let from = from.as_ptr().expose_provenance();
                libc::process_vm_writev(process, &vector(from), 1, &vector(address), 1, 0)
            }
        }
    };
    match whole(copied, len) {
        // Some sandboxes count those calls as debugging, and the id names no memory once the main thread has ended.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS | libc::ESRCH)) => {
            Pipe::new()?.relay(transfer, |pipe, is_write| {
                // SAFETY: as above.
                let copied = unsafe {
                    if is_write {
                        libc::read(pipe, address as _, len)
                    } else {
                        libc::write(pipe, address as _, len)
                    }
                };
                whole(copied, len)
            })
        }
        outcome => outcome,
    }
}

/// Judges what a system call that should have copied `len` bytes returned.
fn whole(copied: isize, len: usize) -> io::Result<()> {
    match usize::try_from(copied) {
        Ok(copied) if copied == len => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

/// A place in the kernel to put bytes down between two copies.
#[derive(Debug)]
pub(super) struct Pipe {
    outlet: OwnedFd,
    rx_ring: OwnedFd,
}

impl Pipe {
    pub(super) fn new() -> io::Result<Self> {
        let (outlet, rx_ring) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        Ok(Self { outlet, rx_ring })
    }

    pub(super) fn descriptors(&self) -> [RawFd; 2] {
        [self.outlet.as_raw_fd(), self.rx_ring.as_raw_fd()]
    }

    /// Does the model's half of a transfer. `host_half` gets its end of the pipe, and whether the host is written.
    pub(super) fn relay(
        &self,
        transfer: Transfer<'_>,
        host_half: impl FnOnce(RawFd, bool) -> io::Result<()>,
    ) -> io::Result<()> {
        let outcome = match transfer {
            Transfer::Read(into) => host_half(self.rx_ring.as_raw_fd(), false)
                .and_then(|()| Ok(rustix::io::read(&self.outlet, into).map(drop)?)),
            Transfer::Write(from) => rustix::io::write(&self.rx_ring, from)
                .map_err(io::Error::from)
                .and_then(|_| host_half(self.outlet.as_raw_fd(), true)),
        };
        if outcome.is_err() {
            // Whatever is left would be taken for the next transfer's bytes.
            let _ = rustix::io::read(&self.outlet, &mut [0; CHUNK]);
        }
        outcome
    }
}
