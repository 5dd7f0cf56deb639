//! Times a cache line's crossing between two CPUs.
//!
//! A hypervisor moves virtual CPUs between cores that share a cache and cores that do not, and every
//! shared-memory figure moves with them. This tells which it is just now.
#![allow(unsafe_code, reason = "system calls")]

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{io, mem, thread};

const BURSTS: u64 = 15;
const ROUND_TRIPS: u64 = 500;

#[repr(align(128))]
struct Line(AtomicU64);

impl Line {
    /// Waits for `count`, and answers with the next.
    fn pass(&self, count: u64) {
        while self.0.load(Ordering::Acquire) != count {}
        self.0.store(count + 1, Ordering::Release);
    }
}

/// The CPUs on which this thread may run.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    // SAFETY: all zeros is the empty set; the kernel writes no more than the size given; each index is in range.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        if libc::sched_getaffinity(0, size_of_val(&set), &mut set) != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok((0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect())
    }
}

/// Nanoseconds for one crossing between two different CPUs: the median of several bursts, a few milliseconds in all.
///
/// # Panics
/// If this process may not run on one of them.
pub fn crossing_ns([first, second]: [usize; 2]) -> f64 {
    let allowed = allowed_cpus().unwrap_or_default();
    assert!(
        first != second && allowed.contains(&first) && allowed.contains(&second),
        "choose two of {allowed:?}"
    );
    let line = Line(AtomicU64::new(0));
    thread::scope(|scope| {
        scope.spawn(|| {
            pin(second);
            (0..BURSTS * ROUND_TRIPS).for_each(|trip| line.pass(2 * trip + 1));
        });
        let timer = scope.spawn(|| {
            pin(first);
            let time = |burst| {
                let started = Instant::now();
                (0..ROUND_TRIPS).for_each(|trip| line.pass(2 * (burst * ROUND_TRIPS + trip)));
                started.elapsed()
            };
            let mut times: Vec<_> = (0..BURSTS).map(time).collect();
            times.sort();
            times[times.len() / 2].as_nanos() as f64 / (2 * ROUND_TRIPS) as f64
        });
        timer.join().expect("the timing thread panicked")
    })
}

fn pin(cpu: usize) {
    // SAFETY: all zeros is the empty set; CPU_SET checks its index; the kernel reads no more than the size given.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}
