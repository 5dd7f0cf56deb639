//! Case 13: memory goes back to the kernel from inside `free`, which holds the lock that `malloc` needs.
#![allow(unsafe_code, reason = "tunes the allocator")]

use std::thread;

use bareverbs::cache;

use crate::cases::kit::allocator::calls_by;
use crate::cases::kit::link::Loopback;
use crate::cases::kit::scene::Scene;
use crate::verdict::{Checked, joined, same};

const THREADS: u64 = 8;

fn allocate_lend_free(scene: &Scene, rounds: usize) -> Checked {
    let pd = scene.open()?.pd;
    let work = |seed| {
        let (mut link, mut random) = (Loopback::on(&pd)?, fastrand::Rng::with_seed(seed));
        for round in 0..rounds {
            // The largest come from mmap, and the rest from the heap.
            let mut block = vec![0; random.usize(1..200_000)];
            if round % 16 == 0 {
                link.lends_new_bytes(&mut block, round)?
            } else {
                pd.lend(&block, |_| Ok(()))?
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|seed| scope.spawn(move || work(seed))).collect();
        threads.into_iter().try_for_each(joined)
    })?;
    let heard = cache::counters().invalidations > 0;
    ensure!(heard || cache::monitor().is_err(), "no cached memory was ever given back");
    Ok(())
}

/// Call it before any thread starts.
fn trim_at_once_in_one_arena() {
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_TRIM_THRESHOLD, 0), (libc::M_TOP_PAD, 0)] {
        // SAFETY: the call takes no pointer.
        unsafe { libc::mallopt(setting, value) };
    }
}

pub fn one_arena(scene: &Scene) -> Checked {
    trim_at_once_in_one_arena();
    allocate_lend_free(scene, scene.repeats(1000).max(10))
}

pub fn monitor_allocates_nothing(scene: &Scene) -> Checked {
    trim_at_once_in_one_arena();
    let calls = calls_by(super::monitor()?, || allocate_lend_free(scene, scene.repeats(100).max(10)))?;
    same("the count of the monitor's calls to the allocator", calls, 0)
}
