//! Keeps an old UCX from warning of a variable that `run` has set for newer ones.

use std::ffi::c_uint;
use std::{env, mem};

use super::variables::{UCX_FENCE, has_own_fence};

/// The first that has a choice of fence.
const KNOWS_FENCE: [c_uint; 2] = [1, 14];

fn loaded_version() -> Option<[c_uint; 2]> {
    type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
    // SAFETY: nothing is loaded, the function has this signature, and the handle keeps it until it has returned.
    unsafe {
        let library = libc::dlopen(c"libucp.so.0".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let get: Option<GetVersion> = mem::transmute(libc::dlsym(library, c"ucp_get_version".as_ptr()));
        let [mut major, mut minor, mut release] = [0; 3];
        let version = get.map(|get| {
            get(&raw mut major, &raw mut minor, &raw mut release);
            [major, minor]
        });
        libc::dlclose(library);
        version
    }
}

/// UCX lists the devices before it looks for variables that it has not read.
pub fn withdraw_unknown_variable() {
    if has_own_fence() && loaded_version().is_some_and(|version| version < KNOWS_FENCE) {
        // SAFETY: the C library frees nothing as it removes a variable, so other threads' readers stay valid.
        unsafe { env::remove_var(UCX_FENCE) };
    }
}
