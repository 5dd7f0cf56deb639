//! What the cache keeps, evicts and forgets.

use bareverbs::ProtectionDomain;
use bareverbs::cache::{self, Limits};
use memmap2::{MmapMut, RemapOptions, UncheckedAdvice};

use crate::support::{in_child, open, page, rig};

/// Lends `bytes`, and says whether that was a hit.
fn hits(domain: &ProtectionDomain, bytes: &[u8]) -> bool {
    let before = cache::counters().hits;
    domain.lend(bytes, |loan| loan.buffer().map(drop)).unwrap();
    cache::counters().hits > before
}

/// Where there is no monitor, checks that nothing is cached.
fn can_cache(domain: &ProtectionDomain) -> bool {
    let Err(reason) = cache::monitor() else { return true };
    eprintln!("not run: {reason}");
    let memory = vec![0; 64];
    assert!(!hits(domain, &memory) && !hits(domain, &memory) && cache::counters().mappings == 0);
    false
}

#[test]
fn the_least_recently_used_goes_first() {
    let (rig, memory) = (rig(), MmapMut::map_anon(3 * page()).unwrap());
    if !can_cache(&rig.domain) {
        return;
    }
    for limits in [Limits::default().entries(2), Limits::default().bytes(2 * page() as u64)] {
        cache::flush();
        cache::set_limits(limits);
        let before = cache::counters();
        let outcomes = [0, 1, 0, 2, 0, 1].map(|index| hits(&rig.domain, &memory[index * page()..][..8]));
        assert_eq!(outcomes, [false, false, true, false, true, false]);
        let after = cache::counters();
        assert_eq!((after.misses - before.misses, after.evictions - before.evictions), (4, 2));
        assert_eq!((after.entries, after.idle_bytes), (2, 2 * page() as u64));
    }
    cache::set_limits(Limits::OFF);
    assert!(!hits(&rig.domain, &memory[..8]) && cache::counters().pinned_bytes == 0);
}

#[test]
fn neighbours_that_share_a_page_both_stay() {
    let (rig, memory) = (rig(), MmapMut::map_anon(3 * page()).unwrap());
    if can_cache(&rig.domain) {
        let (left, right) = memory.split_at(page() + 100);
        let outcomes =
            [left, right, left, right, &left[page()..], &memory, right].map(|part| hits(&rig.domain, part));
        assert_eq!(outcomes, [false, false, true, true, true, false, true]);
        assert_eq!(cache::counters().entries, 1);
    }
}

#[test]
fn a_flood_of_events_empties_the_cache() {
    let (rig, memory) = (rig(), MmapMut::map_anon(2 * page()).unwrap());
    if can_cache(&rig.domain) {
        let (flooded, last) = memory.split_at(page());
        assert!(!hits(&rig.domain, flooded) && !hits(&rig.domain, last));
        for offset in [0; 2000].into_iter().chain([page()]) {
            // SAFETY: the pages hold zeros before and after.
            unsafe { memory.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, page()) }.unwrap();
        }
        assert!(!hits(&rig.domain, last) && hits(&rig.domain, last));
    }
}

#[test]
fn entries_go_with_their_domain() {
    let (rig, memory) = (rig(), vec![0; 64]);
    if can_cache(&rig.domain) {
        let other = open("");
        assert!(!hits(&other, &memory) && hits(&other, &memory) && !hits(&rig.domain, &memory));
        drop(other);
        assert_eq!(cache::counters().mappings, 1);
    }
}

#[test]
fn hits_stop_when_the_monitor_does() {
    let _rig = rig();
    assert!(in_child(|| {
        let (domain, memory) = (open(""), MmapMut::map_anon(page()).unwrap());
        if can_cache(&domain) {
            assert!(!hits(&domain, &memory) && hits(&domain, &memory));
            cache::kill_monitor();
        }
        !hits(&domain, &memory) && !can_cache(&domain)
    }));
}

#[test]
fn memory_that_another_thread_is_still_unmapping_is_not_a_hit() {
    let rig = rig();
    if !can_cache(&rig.domain) {
        return;
    }
    std::thread::scope(|scope| {
        let (to_free, freed) = std::sync::mpsc::channel::<MmapMut>();
        scope.spawn(|| freed.into_iter().for_each(drop));
        let steady = MmapMut::map_anon(page()).unwrap();
        for round in 0..300 {
            let fresh = MmapMut::map_anon(64 * page()).unwrap();
            assert!(!hits(&rig.domain, &fresh[..8]), "round {round} was given pages that had gone");
            // A quiet spell, after which nothing hints at the next unmap.
            (0..300).for_each(|_| rig.domain.lend(&steady[..8], |_| Ok(())).unwrap());
            to_free.send(fresh).unwrap();
            (0..round * 10).for_each(|_| std::hint::spin_loop());
        }
    });
}

#[test]
fn a_mapping_of_which_part_is_cached_can_grow_and_move() {
    let rig = rig();
    let mut memory = MmapMut::map_anon(16 * page()).unwrap();
    for round in 1..=4 {
        hits(&rig.domain, &memory[round * page()..][..8]);
        hits(&rig.domain, &memory[memory.len() - 8..]);
        // SAFETY: nothing refers to the mapping.
        unsafe { memory.remap(2 * memory.len(), RemapOptions::new().may_move(true)) }.unwrap();
        if round % 2 == 0 {
            cache::flush();
        }
    }
}

#[test]
fn a_segment_attached_over_cached_memory_is_not_a_hit() {
    let rig = rig();
    if !can_cache(&rig.domain) {
        return;
    }
    for mapped_again in [false, true] {
        let mut memory = MmapMut::map_anon(4 * page()).unwrap();
        assert!(!hits(&rig.domain, &memory[..3 * page()]) && hits(&rig.domain, &memory[..3 * page()]));
        let (second, len) = (memory[page()..].as_mut_ptr().cast(), 3 * page());
        // SAFETY: the range stays mapped, and holds zeros before and after.
        unsafe {
            let segment = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
            assert_eq!(libc::shmat(segment, second, libc::SHM_REMAP), second);
            libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
            if mapped_again {
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
                assert_eq!(libc::mmap(second, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0), second);
                // Watches the new pages, for another entry.
                assert!(!hits(&rig.domain, &memory[3 * page()..]));
            }
        }
        assert!(!hits(&rig.domain, &memory[..3 * page()]));
    }
}
