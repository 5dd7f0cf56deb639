//! Case 7: the ways to start another program, while the device is at work.
#![allow(unsafe_code, reason = "the C library's ways to start a program")]

use std::ffi::CStr;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::{ptr, thread};

use crate::cases::kit::link::register;
use crate::cases::kit::log;
use crate::cases::kit::pages::{LEN, Pages};
use crate::cases::kit::scene::Scene;
use crate::rig::eventually;
use crate::verdict::{Checked, joined, same};

/// Exits with the number of descriptors that it was given, plus a constant.
const COUNT_DESCRIPTORS: &CStr = c"set -- /proc/$$/fd/*; exit $#";

/// The exit code of the script, as started in each way.
fn descriptors_passed_on() -> Checked<[i32; 4]> {
    let script = COUNT_DESCRIPTORS.as_ptr();
    let (arguments, environment) = ([c"sh".as_ptr(), c"-c".as_ptr(), script, ptr::null()], [ptr::null_mut()]);
    let (mut process, mut spawned) = (0, -1);
    // SAFETY: the strings are C strings, the lists end with null, and the stream is closed once.
    let [by_system, by_popen, by_spawn] = unsafe {
        let (shell, arguments) = (c"/bin/sh".as_ptr(), arguments.as_ptr().cast());
        if libc::posix_spawn(&mut process, shell, ptr::null(), ptr::null(), arguments, environment.as_ptr())
            == 0
        {
            libc::waitpid(process, &mut spawned, 0);
        }
        let stream = libc::popen(script, c"r".as_ptr());
        let by_popen = if stream.is_null() { -1 } else { libc::pclose(stream) };
        [libc::system(script), by_popen, spawned].map(|status| libc::WEXITSTATUS(status))
    };
    let by_command = Command::new("/bin/sh").args(["-c", COUNT_DESCRIPTORS.to_str()?]).status()?;
    Ok([by_system, by_popen, by_spawn, by_command.code().unwrap_or(-1)])
}

pub fn under_traffic(scene: &Scene) -> Checked {
    let usual = descriptors_passed_on()?;
    ensure!(usual.iter().all(|count| (3..126).contains(count)), "the script exits with {usual:?}");
    let (mut link, stop, sends) = (scene.open()?, AtomicBool::new(false), AtomicUsize::new(0));
    // The cache's monitor has descriptors too.
    link.lends_new_bytes(&mut Pages::private(LEN)?, 0)?;
    thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let mut buffer = vec![0; 5000];
            let key = register(&link.pd, &mut buffer)?;
            while !stop.load(Relaxed) {
                link.carries_new_bytes(&key, &mut buffer, sends.fetch_add(1, Relaxed))?;
            }
            Ok(())
        });
        let started = (0..scene.repeats(20)).try_for_each(|_| {
            let before = sends.load(Relaxed);
            eventually(|| same("the traffic's progress", sends.load(Relaxed) > before + 1, true))?;
            same("the count of descriptors passed on", descriptors_passed_on()?, usual)
        });
        stop.store(true, Relaxed);
        joined(traffic).and(started)
    })?;
    log::is_quiet()
}
