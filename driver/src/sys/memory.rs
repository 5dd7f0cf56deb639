//! The small system calls about this process's memory.

#![expect(unsafe_code, reason = "system calls")]

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The size of the host's small pages, which need not be the adapter's 4 KiB.
#[inline]
pub(crate) fn host_page_size() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    let mut size = KNOWN.load(Ordering::Relaxed);
    if size == 0 {
        // SAFETY: sysconf takes no pointer, and this name cannot fail.
        size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize };
        KNOWN.store(size, Ordering::Relaxed);
    }
    size
}

/// The bytes that the process may lock, unless there is no limit.
pub(crate) fn locked_memory_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer is to one rlimit, which outlives the call.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// Advice that changes no byte of this process.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Advice {
    DontFork = libc::MADV_DONTFORK,
    DoFork = libc::MADV_DOFORK,
    Random = libc::MADV_RANDOM,
    Normal = libc::MADV_NORMAL,
    HugePage = libc::MADV_HUGEPAGE,
}

/// Advises whatever is mapped in `pages`. Holes are no error.
pub(crate) fn advise(pages: &Range<usize>, advice: Advice) -> io::Result<()> {
    // SAFETY: no `Advice` changes what the process sees, wherever it is applied.
    let outcome = check(unsafe { libc::madvise(pages.start as _, pages.len(), advice as i32) });
    outcome
        .map(drop)
        .or_else(|error| if error.raw_os_error() == Some(libc::ENOMEM) { Ok(()) } else { Err(error) })
}

/// Turns a system call's negative result into its error.
pub(crate) fn check(status: libc::c_int) -> io::Result<libc::c_int> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}
