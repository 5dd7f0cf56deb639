//! The few system calls that the command needs and `std` lacks.
#![allow(unsafe_code, reason = "system calls")]

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::Access;

use crate::support::failure::{Failure, Outcome};

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Asks without opening the file, since opening an IOMMU group would keep others from it.
pub fn can_read_and_write(path: &Path) -> bool {
    rustix::fs::access(path, Access::READ_OK | Access::WRITE_OK).is_ok()
}

/// Keeps the calling thread, and no other, on `cpu`.
pub fn pin_this_thread(cpu: usize) -> Outcome {
    const BITS: usize = libc::c_ulong::BITS as usize;
    let mut mask: [libc::c_ulong; 128] = [0; _];
    if let Some(word) = mask.get_mut(cpu / BITS) {
        *word = 1 << (cpu % BITS);
    }
    // SAFETY: the kernel reads no more of `mask` than the size given.
    if unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) } != 0 {
        let error = io::Error::last_os_error();
        return Err(Failure::new(format!("cannot run on CPU {cpu}: {error}; `lscpu` lists the CPUs")));
    }
    Ok(())
}

/// Has the kernel kill `command`'s process when the thread that spawns it ends, however it ends.
pub fn end_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one system call, which is safe between fork and exec and takes no pointer.
    unsafe {
        command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        });
    }
}
