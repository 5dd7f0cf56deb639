//! Keeps the library's threads from outliving the program's.
//!
//! A process whose `main` calls `pthread_exit` ends with its last thread, and ours never end. So once a thread that
//! started some of ours has gone, another watches for the moment when only ours are left, and exits in their place.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, process, ptr, thread};

use bareverbs::sys::thread::{running_during, with_signals_blocked};

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Runs `work`, which may start threads, on one of the program's. No signal interrupts it.
pub fn starting<T>(work: impl FnOnce() -> T) -> T {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    // SAFETY: this library is never unloaded, and the value is never read.
    unsafe {
        // Unlike a `thread_local!`'s, its destructor runs at the main thread's `pthread_exit`, and not at `exit`.
        let create = |mut key| (libc::pthread_key_create(&mut key, Some(start_watching)) == 0).then_some(key);
        if let Some(key) = *KEY.get_or_init(|| create(0)) {
            libc::pthread_setspecific(key, ptr::dangling());
        }
    }
    with_signals_blocked(work)
}

/// It avoids `std`'s spawn, which uses thread-locals that are gone by now.
extern "C" fn start_watching(_: *mut c_void) {
    static WATCHED_PROCESS: AtomicU32 = AtomicU32::new(0);
    if WATCHED_PROCESS.swap(process::id(), Relaxed) != process::id() {
        // SAFETY: the thread takes no argument, and is detached only if it was made.
        with_signals_blocked(|| unsafe {
            let mut watcher = 0;
            if libc::pthread_create(&mut watcher, ptr::null(), watch, ptr::null_mut()) == 0 {
                libc::pthread_detach(watcher);
            }
        });
    }
}

extern "C" fn watch(_: *mut c_void) -> *mut c_void {
    // SAFETY: the name is a string of at most 15 bytes.
    unsafe { libc::pthread_setname_np(libc::pthread_self(), c"bareverbs-exit".as_ptr()) };
    while only_ours_are_left() != Some(true) {
        thread::sleep(LOOK_EVERY);
    }
    // SAFETY: no thread of the program's is left, and the C library would have done the same.
    unsafe { libc::exit(0) }
}

fn only_ours_are_left() -> Option<bool> {
    let status = |key: &str| {
        let text = fs::read("/proc/self/status").ok()?;
        String::from_utf8_lossy(&text)
            .lines()
            .find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
    };
    // The main thread stays listed, as a zombie.
    status("State:").filter(|state| state.starts_with('Z'))?;
    let (ours, total) = running_during(|| status("Threads:"))?;
    // The main thread and this one are not counted as ours.
    Some(total?.parse() == Ok(ours + 2))
}
