//! The few system calls that the command needs and `std` lacks.
#![allow(unsafe_code, reason = "system calls")]

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub fn is_root() -> bool {
    // SAFETY: geteuid takes nothing and cannot fail.
    unsafe { libc::geteuid() == 0 }
}

/// Asks without opening the file, since opening an IOMMU group would keep others from it.
pub fn can_read_and_write(path: &Path) -> bool {
    CString::new(path.as_os_str().as_bytes())
        // SAFETY: `path` is a terminated string that outlives the call.
        .is_ok_and(|path| unsafe { libc::access(path.as_ptr(), libc::R_OK | libc::W_OK) == 0 })
}
