//! Cases 8 and 11: under `Hide`, a page is marked for exactly as long as it is registered.

use std::ops::Range;

use bareverbs::fork::{self, Policy, Protection};
use bareverbs::raw::MemoryKey;

use crate::cases::kit::child::Child;
use crate::cases::kit::link::register;
use crate::cases::kit::pages::{LEN, PRIVATE, Pages, fill, page_size, unmap_and_map};
use crate::cases::kit::procfs::{mappings, marks, pinned_bytes};
use crate::cases::kit::scene::Scene;
use crate::rig::eventually;
use crate::verdict::{Checked, same};

const PAGES: usize = 64;
/// How often in a run the marks are compared with the registrations.
const LOOKS: usize = 50;

pub fn overlaps(scene: &Scene) -> Checked {
    let (link, page, mut random) = (scene.open()?, page_size(), fastrand::Rng::with_seed(8));
    // Such a kernel is left the pages that a registration shares with other data.
    let least = if fork::status().small_pages == Protection::KernelCopies { page } else { 1 };
    fork::set_policy(Policy::Hide)?;
    let mut memory = Pages::private(PAGES * page)?;
    // With every page present, the pieces that marks cut the mapping into can join up again.
    fill(&mut memory, 0);
    let span = memory.as_ptr().addr()..memory.as_ptr().addr() + memory.len();
    let held = || -> Checked<_> {
        let pieces =
            mappings()?.iter().filter(|m| m.range.start < span.end && span.start < m.range.end).count();
        Ok((pieces, pinned_bytes()?, fork::status().registrations, fork::status().marked_bytes))
    };
    let baseline = held()?;

    let mut live: [Option<(Range<usize>, MemoryKey)>; 6] = Default::default();
    let cycles = scene.repeats(100_000);
    for cycle in 0..cycles {
        let start = random.usize(..memory.len());
        let range = start..memory.len().min(start + random.usize(1..8 * page));
        live[random.usize(..live.len())] = Some((range.clone(), register(&link.pd, &mut memory[range])?));
        if cycle % (cycles / LOOKS).max(25) == 10 {
            let is_live = |at| {
                live.iter()
                    .flatten()
                    .any(|(range, _)| range.start.max(at) + least <= range.end.min(at + page))
            };
            let expected = (0..memory.len()).step_by(page).map(is_live).collect();
            same(&format!("in cycle {cycle}, the list of marks"), marks(&memory)?, expected)?;
        }
    }
    drop(live);
    same("at the end, the list of marks", marks(&memory)?, vec![false; PAGES])?;
    eventually(|| same("(mappings, pinned bytes, registrations, marked bytes)", held()?, baseline))
}

pub fn reused_address(scene: &Scene) -> Checked {
    fork::set_policy(Policy::Hide)?;
    let mut link = if scene.simulated { scene.legacy()?.open()? } else { scene.open()? };
    let mut memory = Pages::private(LEN)?;
    let first = register(&link.pd, &mut memory)?;
    unmap_and_map(&mut memory, PRIVATE)?;
    let second = register(&link.pd, &mut memory)?;
    drop(first);
    ensure!(!marks(&memory)?.contains(&false), "the first release unmarked the new pages");
    let child = Child::asleep(|| Ok(()))?;
    link.carries_new_bytes(&second, &mut memory, 1)?;
    child.finish()?;
    drop(second);
    ensure!(!marks(&memory)?.contains(&true), "the second release left a mark");
    Ok(())
}
