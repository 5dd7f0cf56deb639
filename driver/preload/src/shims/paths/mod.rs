//! Stands in for the C library's calls on paths, so that programs find the [`files`] of a kernel device.
//!
//! Each call goes to the C library first, and only `ENOENT` makes it look at the path. So the kernel has vouched for
//! the pointer, and a file that exists always wins. Nothing here locks, allocates or has a destructor: these calls are
//! made in signal handlers, in forked children and by threads that get cancelled.

mod files;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libc::{AT_FDCWD, SYS_faccessat, SYS_newfstatat, SYS_openat, mode_t, syscall};

use crate::ffi::guard::Errno;

type Path = *const c_char;

/// Exports functions that wrap the next definition of their names.
///
/// The system call serves until that has been looked up, which may be after the constructors of the program's own
/// libraries. A lookup on first use would lock and allocate.
macro_rules! interpose {
    ($($name:ident($($argument:ident: $type:ty),+) = $system_call:expr, |$path:ident, $next:pat_param| $missing:expr;)+) => {
        struct Next {
            $($name: AtomicPtr<c_void>),+
        }

        static NEXT: Next = Next { $($name: AtomicPtr::new(null_mut())),+ };

        #[used]
        #[unsafe(link_section = ".init_array")]
        static ON_LOAD: extern "C" fn() = {
            extern "C" fn on_load() {
                $(NEXT.$name.store(look_up(concat!(stringify!($name), "\0")), Relaxed);)+
            }
            on_load
        };

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($argument: $type),+) -> c_int {
                type Function = unsafe extern "C-unwind" fn($($type),+) -> c_int;
                let found = NEXT.$name.load(Relaxed);
                // SAFETY: the caller's contract, and the next definition has the same signature.
                let next = |$path: Path| unsafe {
                    if found.is_null() {
                        $system_call as c_int
                    } else {
                        transmute::<*mut c_void, Function>(found)($($argument),+)
                    }
                };
                let (before, result) = (Errno::last(), next($path));
                if result >= 0 || Errno::last() != Errno(libc::ENOENT) || $path.is_null() {
                    return result;
                }
                // SAFETY: the kernel has just read it as a string.
                let ($path, $next) = (unsafe { CStr::from_ptr($path) }, next);
                let result = $missing.unwrap_or(result);
                if result >= 0 {
                    before.set();
                }
                result
            }
        )+
    };
}

// Programs built for glibc before 2.33 call `__xstat`. The 64-bit C ABIs pass `open`'s optional mode as any other
// argument, and have one `struct stat`, which is the kernel's.
interpose! {
    stat(path: Path, status: *mut c_void) = syscall(SYS_newfstatat, AT_FDCWD, path, status, 0),
        |path, next| files::node(path).map(next);
    stat64(path: Path, status: *mut c_void) = syscall(SYS_newfstatat, AT_FDCWD, path, status, 0),
        |path, next| files::node(path).map(next);
    __xstat(version: c_int, path: Path, status: *mut c_void) = syscall(SYS_newfstatat, AT_FDCWD, path, status, 0),
        |path, next| files::node(path).map(next);
    __xstat64(version: c_int, path: Path, status: *mut c_void) = syscall(SYS_newfstatat, AT_FDCWD, path, status, 0),
        |path, next| files::node(path).map(next);
    access(path: Path, mode: c_int) = syscall(SYS_faccessat, AT_FDCWD, path, mode),
        |path, next| files::node(path).map(next);
    open(path: Path, flags: c_int, mode: mode_t) = syscall(SYS_openat, AT_FDCWD, path, flags, mode),
        |path, _| files::open_attribute(path, flags);
    open64(path: Path, flags: c_int, mode: mode_t) = syscall(SYS_openat, AT_FDCWD, path, flags, mode),
        |path, _| files::open_attribute(path, flags);
}

/// Null if there is none, as for `__xstat` in a C library that keeps it only for old programs.
fn look_up(terminated_name: &str) -> *mut c_void {
    // SAFETY: the name ends in a zero.
    let found = unsafe { libc::dlsym(libc::RTLD_NEXT, terminated_name.as_ptr().cast()) };
    if found.is_null() {
        // SAFETY: it only takes the message away, so that the program does not find it.
        unsafe { libc::dlerror() };
    }
    found
}
