//! Holds shared memory by mapping it again, which no limit counts.

#![allow(unsafe_code, reason = "mappings")]

use super::procfs;

/// Pages that stay here whatever the process does with its own mapping of them.
#[derive(Debug)]
pub(super) struct SecondMapping {
    start: *mut libc::c_void,
    len: usize,
}

// SAFETY: the mapping belongs to the process, and this type only unmaps it.
unsafe impl Send for SecondMapping {}

impl SecondMapping {
    /// Maps the range again, if it lies in one mapping of shared memory that allows the access and cannot shrink.
    pub(super) fn of(host: *mut u8, len: usize, writable: bool) -> Option<Self> {
        // SAFETY: with an old length of zero the call changes no mapping, and fails for private memory.
        let start = unsafe { libc::mremap(host.cast(), 0, len, libc::MREMAP_MAYMOVE) };
        let second = (start != libc::MAP_FAILED).then(|| Self { start, len })?;
        // SAFETY: the advice concerns only the new mapping.
        let hidden = unsafe { libc::madvise(start, len, libc::MADV_DONTFORK) } == 0;
        let first = procfs::mapping_at(host.addr())?;
        let allowed = first.readable && (first.writable || !writable);
        let whole = len <= first.range.end - host.addr();
        (hidden && first.shared && first.fixed_size && allowed && whole).then_some(second)
    }

    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.start.cast()
    }
}

impl Drop for SecondMapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and its pointer is not used again.
        unsafe { libc::munmap(self.start, self.len) };
    }
}
