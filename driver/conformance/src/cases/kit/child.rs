//! Forked children that run part of a case.
#![allow(unsafe_code, reason = "fork, kill and waitpid")]

use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::Verdict;
use crate::verdict::{Checked, guarded};

/// A child that lives this long has hung.
const LONGEST_LIFE_SECONDS: u32 = 120;

/// A child, which is killed on drop unless it has been waited for.
pub struct Child {
    process: Option<libc::pid_t>,
    alarm_clock: PipeWriter,
}

impl Child {
    /// Forks a child that runs `body` at once.
    #[track_caller]
    pub fn start(body: impl FnOnce() -> Checked) -> Checked<Self> {
        let mut child = Self::asleep(body)?;
        child.wake();
        Ok(child)
    }

    /// Forks a child that shares the parent's pages until [`finish`](Self::finish), and only then runs `body`.
    #[track_caller]
    pub fn asleep(body: impl FnOnce() -> Checked) -> Checked<Self> {
        let (mut bed, alarm_clock) = io::pipe()?;
        // SAFETY: that a child can carry on is what the cases check. It never returns from here.
        let process = unsafe { libc::fork() };
        ensure!(process >= 0, "fork failed: {}", io::Error::last_os_error());
        if process > 0 {
            return Ok(Self { process: Some(process), alarm_clock });
        }
        drop(alarm_clock);
        // SAFETY: the call takes no pointer.
        unsafe { libc::alarm(LONGEST_LIFE_SECONDS) };
        let verdict = guarded(|| bed.read_exact(&mut [0]).map_or(Ok(()), |()| body()));
        if verdict != Verdict::Passed {
            tracing::error!("in the child: {verdict:?}");
        }
        // SAFETY: ends the child without the parent's destructors.
        unsafe { libc::_exit(i32::from(verdict != Verdict::Passed)) }
    }

    fn wake(&mut self) {
        // It fails if the child has ended, which its status shows.
        let _ = self.alarm_clock.write(&[0]);
    }

    fn wait(&mut self) -> Option<ExitStatus> {
        let (process, mut status) = (self.process.take()?, 0);
        // SAFETY: `status` outlives the call.
        (unsafe { libc::waitpid(process, &mut status, 0) } == process).then(|| ExitStatus::from_raw(status))
    }

    /// Waits for the child, which must exit with 0.
    #[track_caller]
    pub fn finish(mut self) -> Checked {
        self.wake();
        let status = crate::verdict::present("the child's status", self.wait())?;
        ensure!(status.success(), "the child ended with {status}");
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(process) = self.process {
            // SAFETY: the call takes no pointer, and the number is still this child's.
            unsafe { libc::kill(process, libc::SIGKILL) };
            self.wait();
        }
    }
}
