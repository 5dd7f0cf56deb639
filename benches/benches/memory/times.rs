//! The figures that are ratios: registration among many mappings, and of many regions.

#![allow(unsafe_code, reason = "registers by address, and asks the allocator")]

use std::time::Instant;

use bareverbs::ProtectionDomain;
use bareverbs::cache::{self, Limits};
use bareverbs::fork::{self, Policy};
use bareverbs::raw::{self, MemoryKey, Rights};
use memmap2::{Advice, MmapMut, MmapOptions};

use crate::{Outcome, Report, domain};

const HUGE_BYTES: usize = 4 << 20;
const OTHER_MAPPINGS: usize = 20_000;
const FEW_REGIONS: usize = 1_000;
/// The two sides of a ratio take turns this often.
const TURNS: usize = 9;

/// A title, the policy, and whether registrations go through the cache, where they miss.
const WAYS: [(&str, Policy, bool); 3] = [
    ("Auto", Policy::Auto, false),
    ("Hide", Policy::Hide, false),
    ("Auto, a cache miss", Policy::Auto, true),
];

fn register(domain: &ProtectionDomain, memory: &mut [u8], cached: bool) -> Outcome<MemoryKey> {
    let register = if cached { ProtectionDomain::register_cached } else { ProtectionDomain::register };
    // SAFETY: every caller drops the key before the memory, and no request names it.
    Ok(unsafe { register(domain, memory.as_mut_ptr(), memory.len(), Rights::LOCAL_WRITE) }?)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn among_many_mappings(report: &mut Report) -> Outcome {
    let (kind, mut huge) = match MmapOptions::new().len(HUGE_BYTES).huge(Some(21)).map_anon() {
        Ok(memory) => ("hugetlb", memory),
        Err(_) => ("transparent huge (no hugetlb page is free)", MmapMut::map_anon(HUGE_BYTES)?),
    };
    _ = huge.advise(Advice::HugePage);
    huge.fill(1);
    println!(
        "Time to register and release 3 MiB of {kind} pages: with {OTHER_MAPPINGS} other mappings, over without"
    );
    let (domain, page) = (domain()?, raw::page_size(c"".as_ptr().cast()));
    let others = MmapMut::map_anon(OTHER_MAPPINGS * page)?;
    for (title, policy, cached) in WAYS {
        fork::set_policy(policy)?;
        let mut once = || {
            let start = Instant::now();
            register(&domain, &mut huge[page..][..(3 << 20) + 17], cached)?;
            cache::flush();
            Ok(start.elapsed().as_secs_f64() * 1e6)
        };
        let mut time = || (0..101).map(|_| once()).collect::<Outcome<_>>().map(median);
        let (mut alone, mut ratios) = (Vec::new(), Vec::new());
        for turn in 0..TURNS {
            alone.push(time()?);
            // Different advice on every other page makes each a mapping of its own.
            (0..OTHER_MAPPINGS)
                .step_by(2)
                .try_for_each(|index| others.advise_range(Advice::Random, index * page, page))?;
            ratios.push(time()? / alone[turn]);
            if std::fs::read_to_string("/proc/self/maps")?.lines().count() < OTHER_MAPPINGS {
                return Err("the other mappings were merged".into());
            }
            others.advise(Advice::Normal)?;
        }
        report.row(&format!("{title} ({:.1} us without)", median(alone)), median(ratios), Some(1.2));
    }
    Ok(())
}

pub fn many_regions(report: &mut Report) -> Outcome {
    println!("Registering {} regions of a page, over {FEW_REGIONS}", 10 * FEW_REGIONS);
    let page = raw::page_size(c"".as_ptr().cast());
    cache::set_limits(Limits::default().entries(10 * FEW_REGIONS as u64));
    let mut memory = MmapMut::map_anon(20 * FEW_REGIONS * page)?;
    memory.fill(1);
    for (title, policy, cached) in WAYS {
        fork::set_policy(policy)?;
        let mut cost = |regions: usize| -> Outcome<[f64; 2]> {
            let (domain, mut keys) = (domain()?, Vec::with_capacity(regions));
            let (heap, start) = (heap_bytes(), Instant::now());
            // With a page between each two, so that neither marks nor watches merge.
            for pair in memory.chunks_mut(2 * page).take(regions) {
                keys.push(register(&domain, &mut pair[..page], cached)?);
            }
            Ok([start.elapsed().as_secs_f64() * 1e6, heap_bytes() - heap])
        };
        let turns = (0..TURNS)
            .map(|_| Ok((cost(FEW_REGIONS)?, cost(10 * FEW_REGIONS)?)))
            .collect::<Outcome<Vec<_>>>()?;
        for (index, (what, unit)) in [("time", "us"), ("heap", "bytes")].into_iter().enumerate() {
            let each = median(turns.iter().map(|(few, _)| few[index] / FEW_REGIONS as f64).collect());
            let ratio = median(turns.iter().map(|(few, many)| many[index] / few[index]).collect());
            report.row(&format!("{title}: {what} ({each:.1} {unit} a region)"), ratio, Some(12.));
        }
    }
    Ok(())
}

/// What the driver and the model have allocated.
fn heap_bytes() -> f64 {
    // SAFETY: the call takes nothing.
    let info = unsafe { libc::mallinfo2() };
    (info.uordblks + info.hblkhd) as f64
}
