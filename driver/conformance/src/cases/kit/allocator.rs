//! Counts one thread's calls to the allocator.
#![allow(unsafe_code, reason = "an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};

use crate::verdict::{Checked, skip_unless};

static WATCHED_THREAD: AtomicI32 = AtomicI32::new(0);
static CALLS: AtomicU64 = AtomicU64::new(0);

/// The system's allocator, through which a case can see whether the cache's monitor allocates. A program that runs
/// cases makes it the global allocator. Outside that case it adds one load to each call.
#[derive(Debug)]
pub struct WatchedAllocator;

fn this_thread() -> i32 {
    // SAFETY: the call takes nothing.
    unsafe { libc::gettid() }
}

fn note() {
    let watched = WATCHED_THREAD.load(Relaxed);
    if watched != 0 && watched == this_thread() {
        CALLS.fetch_add(1, Relaxed);
    }
}

// SAFETY: every call is passed on to the system's allocator as it came.
unsafe impl GlobalAlloc for WatchedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note();
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note();
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        note();
        // SAFETY: the caller's promise is the same.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        note();
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(block, layout) }
    }
}

/// How often `thread` allocates or frees while `work` runs.
pub fn calls_by(thread: i32, work: impl FnOnce() -> Checked) -> Checked<u64> {
    WATCHED_THREAD.store(this_thread(), Relaxed);
    drop(std::hint::black_box(Box::new(0)));
    WATCHED_THREAD.store(thread, Relaxed);
    skip_unless(CALLS.swap(0, Relaxed) > 0, "this program's allocator is not `WatchedAllocator`")?;
    work()?;
    Ok(CALLS.load(Relaxed))
}
