//! Keeps the library's threads out of the program's way: they take none of its signals, and do not outlive it.
//!
//! A process whose `main` calls `pthread_exit` ends with its last thread, and ours never end. So once a thread that
//! started some of ours has gone, another watches for the moment when only ours are left, and exits in their stead.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, mem, process, ptr, thread};

/// Those of the driver, nicsim and this library that last.
const OURS: [&str; 6] =
    ["bareverbs-event", "nicsim", "nicsim-link", "bareverbs-cm", "bareverbs-prof", "bareverbs-exit"];
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Runs `work`, which may start threads, on one of the program's.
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

fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(libc::sigset_t);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the set is this thread's earlier mask.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
        }
    }
    // SAFETY: the sets are plain data, which the calls fill.
    let _restore = unsafe {
        let (mut blocked, mut before) = mem::zeroed();
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        Restore(before)
    };
    work()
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
    let names = fs::read_dir("/proc/self/task").ok()?.flatten().map(|task| task.path().join("comm"));
    let ours = names.flat_map(fs::read_to_string).filter(|name| OURS.contains(&name.trim_end())).count();
    // The listing can miss a thread that starts meanwhile, but the total cannot.
    Some(status("Threads:")?.parse() == Ok(ours + 1))
}
