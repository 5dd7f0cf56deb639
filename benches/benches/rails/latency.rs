//! Half a round trip through a bond, against a bare queue pair at the same placement of the two CPUs.

use bareverbs_benches::cache_line::{allowed_cpus, crossing_ns};
use bareverbs_benches::command::Result;
use bareverbs_benches::statistics::placements;

use crate::{Rig, median, verdict};

const ITERS: u32 = 100_000;
const MOST_RATIO: f64 = 1.3;

/// The size and the rails, of which none means a bare queue pair.
type Case = (u32, u32);

/// The one that has a target.
const JUDGED: Case = (8, 1);
const CASES: [Case; 5] = [(8, 0), JUDGED, (8, 2), (1024, 0), (1024, 1)];

struct Run {
    p50_ns: f64,
    /// Before and after.
    crossing_ns: [f64; 2],
}

pub fn measure(rig: &Rig) -> Result<bool> {
    let cpus @ [client, server] = *allowed_cpus()?.first_chunk().ok_or("the comparison needs two CPUs")?;
    let runs = rig.alternate(&CASES, |&(size, rails)| {
        let bond = if rails == 0 { String::new() } else { format!("--rails {rails}") };
        let arguments = format!("send-lat --size {size} --iters {ITERS} --cpus {client},{server} {bond}");
        let before = crossing_ns(cpus);
        let p50_ns = rig.bareverbs.bench(&arguments, None)?.number("p50_ns")?;
        Ok(Run { p50_ns, crossing_ns: [before, crossing_ns(cpus)] })
    })?;

    println!("send-lat  rails  placement  cache line     runs       bond       bare  ratio");
    let (crossings, mut verdicts) = (runs.iter().flatten().flat_map(|run| run.crossing_ns), Vec::new());
    for (placement, range) in placements(crossings.clone()) {
        let crossing = median(&Vec::from_iter(crossings.clone().filter(|ns| range.contains(ns))));
        let figures = |case: Case| -> Vec<_> {
            let all = CASES.iter().zip(&runs).filter(|(other, _)| **other == case).flat_map(|(_, runs)| runs);
            all.filter(|run| run.crossing_ns.iter().all(|ns| range.contains(ns)))
                .map(|run| run.p50_ns)
                .collect()
        };
        for case @ (size, rails) in CASES {
            let (bond, bare) = (figures(case), figures((size, 0)));
            if rails == 0 || bond.is_empty() || bare.is_empty() {
                continue;
            }
            let (counts, bond, bare) =
                (format!("{}/{}", bond.len(), bare.len()), median(&bond), median(&bare));
            let met = (case == JUDGED).then_some(bond / bare <= MOST_RATIO);
            println!(
                "{size:>6} B  {rails:>5}  {placement:<9} {crossing:>8.0} ns {counts:>8} {bond:>7.0} ns {bare:>7.0} ns \
                 {:>6.2}  {}",
                bond / bare,
                met.map(|met| format!("{MOST_RATIO} or less: {}", verdict(met))).unwrap_or_default()
            );
            verdicts.extend(met);
        }
    }
    println!("Medians. A run during which the placement changed is set aside.");
    Ok(!verdicts.is_empty() && !verdicts.contains(&false))
}
