//! What the kernel says about this process's memory.

#![expect(unsafe_code, reason = "system calls")]

/// The size of the host's small pages, which need not be the adapter's 4 KiB.
pub(crate) fn host_page_size() -> usize {
    // SAFETY: sysconf takes no pointer, and this name cannot fail.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The bytes that the process may lock, unless there is no limit.
pub(super) fn locked_memory_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer is to one rlimit, which outlives the call.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}
