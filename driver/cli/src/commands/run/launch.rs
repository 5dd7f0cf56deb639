//! Replaces this process with the program, undoing what Rust's runtime changed before `main`.
#![allow(unsafe_code, reason = "system calls")]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

/// What the caller handed over. The runtime ignores SIGPIPE, and opens /dev/null for a closed standard stream.
struct Inherited {
    on_broken_pipe: libc::sighandler_t,
    closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: zeros are a valid `sigaction`, and both calls only read the process's state.
        INHERITED.get_or_init(|| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            let closed = [0, 1, 2].map(|stream| libc::fcntl(stream, libc::F_GETFD) < 0);
            Inherited { on_broken_pipe: action.sa_sigaction, closed }
        });
    }
    note
};

/// Returns only if the program cannot be started.
pub fn replace_this_process(mut command: Command) -> io::Error {
    if let Some(Inherited { on_broken_pipe, closed }) = INHERITED.get() {
        // SAFETY: the handler is one that the process had, and the streams stay open until it has been replaced.
        unsafe {
            command.pre_exec(move || {
                libc::signal(libc::SIGPIPE, *on_broken_pipe);
                for (stream, _) in (0..).zip(closed).filter(|(_, closed)| **closed) {
                    libc::fcntl(stream, libc::F_SETFD, libc::FD_CLOEXEC);
                }
                Ok(())
            });
        }
    }
    command.exec()
}
