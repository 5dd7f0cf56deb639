//! Case 12: the pages under a cached range change, in every way that they can.
#![allow(unsafe_code, reason = "changes mappings behind the cache's back")]

use std::{ptr, slice};

use bareverbs::cache;
use libc::{MAP_ANONYMOUS, MAP_SHARED};

use crate::cases::kit::link::Loopback;
use crate::cases::kit::log;
use crate::cases::kit::pages::{
    LEN, PRIVATE, Pages, fill, page_size, refill, replace, succeeds, unmap_and_map,
};
use crate::cases::kit::procfs::with_real_pin;
use crate::cases::kit::scene::Scene;
use crate::memory::{pattern, same_bytes};
use crate::rig::eventually;
use crate::verdict::{Checked, for_each, same, skip_unless};

const SHARED: i32 = MAP_SHARED | MAP_ANONYMOUS;

#[derive(Clone, Copy, Debug)]
enum Change {
    Munmap,
    MapFixed,
    MapFixedOverLastPage,
    RawSystemCall,
    MremapAway,
    MremapOnto,
    MadviseDontNeed,
    MadviseFree,
    MadviseRemove,
}

impl Change {
    /// Leaves `memory` mapped and writable.
    fn make(self, memory: &mut [u8], kind: i32) -> Checked {
        let start = memory.as_mut_ptr().cast::<libc::c_void>();
        // SAFETY: the range is the caller's, and stays mapped.
        let advise =
            |advice| succeeds("madvise", unsafe { libc::madvise(start, LEN, advice) } as isize).map(drop);
        let move_pages = |from, to: *mut libc::c_void| {
            // SAFETY: both ranges are this function's to change, and the one that is left empty is not touched.
            let moved =
                unsafe { libc::mremap(from, LEN, LEN, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, to) };
            succeeds("mremap", moved as isize).map(drop)
        };
        match self {
            Self::Munmap => unmap_and_map(memory, kind),
            Self::MapFixed => replace(memory, kind),
            Self::MapFixedOverLastPage => replace(&mut memory[LEN - page_size()..], kind),
            Self::RawSystemCall => {
                // SAFETY: the range is mapped again before it is touched.
                succeeds("munmap", unsafe { libc::syscall(libc::SYS_munmap, start, LEN) } as isize)?;
                refill(memory, kind)
            }
            Self::MremapAway => {
                let mut elsewhere = Pages::anonymous(LEN, kind)?;
                move_pages(start, elsewhere.as_mut_ptr().cast())?;
                refill(memory, kind)
            }
            Self::MremapOnto => move_pages(
                std::mem::ManuallyDrop::new(Pages::anonymous(LEN, kind)?).as_mut_ptr().cast(),
                start,
            ),
            Self::MadviseDontNeed => advise(libc::MADV_DONTNEED),
            Self::MadviseFree => advise(libc::MADV_FREE),
            Self::MadviseRemove => advise(libc::MADV_REMOVE),
        }
    }
}

/// Lends `memory` twice, changes it, and lends it again. The second loan must be a hit exactly if `cached`.
fn outlives(
    link: &mut Loopback,
    memory: &mut [u8],
    cached: bool,
    change: impl FnOnce(&mut [u8]) -> Checked,
) -> Checked {
    link.lends_new_bytes(memory, 1)?;
    let hits = cache::counters().hits;
    link.lends_new_bytes(memory, 2)?;
    same("the count of hits", cache::counters().hits - hits, cached.into())?;
    change(memory)?;
    link.lends_new_bytes(memory, 3)
}

fn outlives_each(scene: &Scene, kind: i32, own_changes: &[Change]) -> Checked<Loopback> {
    use Change::*;
    let (mut link, cached) = (scene.open()?, kind == PRIVATE && cache::monitor().is_ok());
    let changes =
        [Munmap, MapFixed, MapFixedOverLastPage, RawSystemCall, MremapAway, MremapOnto, MadviseDontNeed];
    for_each("change", changes.iter().chain(own_changes), |change| {
        outlives(&mut link, &mut Pages::anonymous(LEN, kind)?, cached, |memory| change.make(memory, kind))
    })?;
    Ok(link)
}

pub fn private(scene: &Scene) -> Checked {
    outlives_each(scene, PRIVATE, &[Change::MadviseFree])?;
    log::is_quiet()
}

pub fn program_break(scene: &Scene) -> Checked {
    let (mut link, cached) = (scene.open()?, cache::monitor().is_ok());
    // SAFETY: the call takes no pointer. It and the blocks leave malloc so much room that it keeps off the break.
    unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX) };
    drop(std::hint::black_box((0..64).map(|_| Vec::<u8>::with_capacity(LEN)).collect::<Vec<_>>()));
    // SAFETY: the break only ever shrinks by what was added here, while that is still at the top.
    let grow = |bytes: isize| succeeds("sbrk", unsafe { libc::sbrk(bytes) } as isize);
    let base = grow(2 * LEN as isize)?;
    // SAFETY: the range lies in what was just added, which is never given to malloc.
    let memory = unsafe { slice::from_raw_parts_mut(base.next_multiple_of(LEN) as *mut u8, LEN) };
    outlives(&mut link, memory, cached, |_| {
        skip_unless(grow(0)? == base + 2 * LEN, "the allocator moved the program break")?;
        grow(-2 * LEN as isize).and_then(|_| grow(2 * LEN as isize)).map(drop)
    })
}

/// Attaches a new System V segment, which goes when it is detached.
fn attach(at: *mut u8, flags: i32) -> Checked<*mut u8> {
    // SAFETY: the caller gives null, or a range that is its own.
    unsafe {
        let segment = succeeds("shmget", libc::shmget(libc::IPC_PRIVATE, LEN, 0o600) as isize)? as i32;
        let start = succeeds("shmat", libc::shmat(segment, at.cast(), flags) as isize);
        libc::shmctl(segment, libc::IPC_RMID, ptr::null_mut());
        Ok(start? as *mut u8)
    }
}

pub fn shared(scene: &Scene) -> Checked {
    let mut link = outlives_each(scene, SHARED, &[Change::MadviseRemove])?;
    // SAFETY: a segment stays attached there until the process ends.
    let memory = unsafe { slice::from_raw_parts_mut(attach(ptr::null_mut(), 0)?, LEN) };
    outlives(&mut link, memory, false, |memory| {
        // SAFETY: another segment is attached before the range is touched.
        succeeds("shmdt", unsafe { libc::shmdt(memory.as_ptr().cast()) } as isize)?;
        attach(memory.as_mut_ptr(), 0).map(drop)
    })?;
    outlives(&mut link, memory, false, |memory| attach(memory.as_mut_ptr(), libc::SHM_REMAP).map(drop))?;
    // Over cached memory it raises no event, so each hit asks the kernel, in a way that depends on its version.
    let mut private = Pages::private(LEN)?;
    (1..3).try_for_each(|seed| link.lends_new_bytes(&mut private, seed))?;
    attach(private.as_mut_ptr(), libc::SHM_REMAP)?;
    link.lends_new_bytes(&mut private, 3)?;
    log::is_quiet()
}

pub fn deafened(scene: &Scene) -> Checked {
    super::monitor()?;
    let (mut link, mut memory) = (scene.open()?, Pages::private(LEN)?);
    with_real_pin(LEN, || link.lends_new_bytes(&mut memory, 1))?;
    // SAFETY: the case has the process to itself, and moves nothing.
    unsafe { cache::deafen_monitor(true) };
    replace(&mut memory, PRIVATE)?;
    fill(&mut memory, 2);
    same_bytes("the message, which should be stale,", &link.carry_lent(&memory)?, &pattern(1, LEN))?;
    let region = format!("at {:p}", memory.as_ptr());
    eventually(|| {
        same("the count of explanations", log::count(&["QP", &region, "replaced"]), scene.simulated.into())
    })
}
