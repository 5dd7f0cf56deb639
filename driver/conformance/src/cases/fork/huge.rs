//! Cases 6, 9 and 10: huge pages, and the cost of finding out that a page is one.
#![allow(unsafe_code, reason = "system calls")]

use std::time::Duration;

use bareverbs::fork::{self, Policy};
use bareverbs::{Error, Status, raw};

use crate::cases::kit::child::Child;
use crate::cases::kit::link::{Loopback, register};
use crate::cases::kit::log;
use crate::cases::kit::pages::{HUGE, HUGE_PAGE, LEN, Pages, need_huge_pages, page_size, replace, succeeds};
use crate::cases::kit::procfs::free_huge_pages;
use crate::cases::kit::scene::Scene;
use crate::verdict::{Checked, for_each, same, skip_unless};

/// A larger pool is probably in some service's plans.
const LARGEST_POOL: usize = 512;

pub fn all_taken(scene: &Scene) -> Checked {
    need_huge_pages(1)?;
    skip_unless(free_huge_pages() <= LARGEST_POOL, "it takes every free huge page, and over 1 GiB is free")?;
    let (mut link, mut buffers) = (scene.open()?, Vec::new());
    // The last has to do without.
    for _ in 0..=free_huge_pages() {
        let buffer = link.pd.buffer(HUGE_PAGE);
        skip_unless(
            !matches!(buffer, Err(Error::LockedMemory { .. })),
            "`ulimit -l` is less than the huge pages",
        )?;
        buffers.push(buffer?);
    }
    buffers.iter_mut().for_each(|buffer| buffer[0] = 1);
    same("the count of free huge pages", free_huge_pages(), 0)?;
    let child = Child::asleep(|| Ok(()))?;
    buffers.iter_mut().for_each(|buffer| buffer[0] = 2);
    link.lends_new_bytes(&mut Pages::private(LEN)?, 1)?;
    child.finish()?;
    log::is_quiet()
}

/// Registers all of `memory` but its last byte. Both ends must work across a fork, and that byte must be refused.
fn exactly(link: &Loopback, memory: &mut [u8]) -> Checked {
    for_each("policy", [Policy::Auto, Policy::Hide], |policy| {
        fork::set_policy(policy)?;
        let (mut link, len) = (Loopback::on(&link.pd)?, memory.len() - 1);
        let key = register(&link.pd, &mut memory[..len])?;
        let child = Child::asleep(|| Ok(()))?;
        link.carries_new_bytes(&key, &mut memory[..LEN], 1)?;
        link.carries_new_bytes(&key, &mut memory[len - LEN..len], 2)?;
        child.finish()?;
        link.send(&key, &memory[len - 8..], Status::LocalProtection)
    })
}

pub fn unaligned(scene: &Scene) -> Checked {
    need_huge_pages(4)?;
    let link = scene.open()?;
    exactly(&link, &mut Pages::anonymous(2 * HUGE_PAGE, HUGE)?[4096..][..(3 << 20) + 17 + 1])?;

    let mut mixed = Pages::private(3 * HUGE_PAGE)?;
    let border = HUGE_PAGE + mixed.as_ptr().align_offset(HUGE_PAGE);
    replace(&mut mixed[border..][..HUGE_PAGE], HUGE)?;
    let sizes = [border - 1, border].map(|at| raw::page_size(&mixed[at]));
    same("the list of page sizes", sizes, [page_size(), HUGE_PAGE])?;
    exactly(&link, &mut mixed[border - LEN..border + LEN + 17])
}

fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Only a scan of the mappings fails this, which costs tens of times more. The benchmarks measure it closely.
pub fn among_many_mappings(scene: &Scene) -> Checked {
    const MAPPINGS: usize = 20_000;
    fork::set_policy(Policy::Hide)?;
    let (link, page) = (scene.open()?, page_size());
    let mut memory =
        if free_huge_pages() > 0 { Pages::anonymous(HUGE_PAGE, HUGE)? } else { Pages::private(LEN)? };
    let mut least_cost = || {
        (0..20).try_fold(Duration::MAX, |least, _| {
            let start = processor_time();
            register(&link.pd, &mut memory[..LEN]).map(drop).map(|()| least.min(processor_time() - start))
        })
    };
    let among_few = least_cost()?;
    let mut others = Pages::private(MAPPINGS * page)?;
    for pair in others.chunks_mut(2 * page) {
        // SAFETY: nothing writes to these pages.
        succeeds("mprotect", unsafe { libc::mprotect(pair.as_mut_ptr().cast(), page, libc::PROT_READ) }
            as isize)?;
    }
    let among_many = least_cost()?;
    ensure!(among_many < 5 * among_few, "a registration took {among_few:?}, and then {among_many:?}");
    Ok(())
}
