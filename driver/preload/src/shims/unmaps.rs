//! Exports nicsim's wrappers of `free` and `realloc`, which keep the model off a region that has gone.
//!
//! `munmap` and its kin must not be exported. UCX patches the definition that `dlsym` finds, and with ours patched it
//! would miss the C library's own unmaps. nicsim redirects the imports of those instead.

use std::ffi::c_void;

use nicsim::unmapping_calls as wrappers;

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn free(block: *mut c_void) {
    // SAFETY: the caller's promise is the same.
    unsafe { wrappers::free(block) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: as above.
    unsafe { wrappers::realloc(block, size) }
}
