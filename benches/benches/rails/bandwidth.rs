//! 1 MiB messages over rails whose rates are limited. The bare queue pairs show that the limits hold.

use bareverbs_benches::command::Result;

use crate::{Rig, median, rate_limit, verdict};

/// A test, and the limit of each rail in MB/s.
const CASES: [(&str, &[u32]); 6] = [
    ("read-bw", &[500]),
    ("read-bw", &[100]),
    ("send-bw --rails 1", &[500]),
    ("send-bw --rails 1", &[100]),
    ("send-bw --rails 4", &[500; 4]),
    ("send-bw --rails 2", &[500, 100]),
];
/// Each run moves what its limits allow in this time.
const SECONDS_A_RUN: u32 = 1;
/// Headers take 1.4% of a limit.
const BARE_SHARE: std::ops::RangeInclusive<f64> = 0.97..=1.0;
const LEAST_SPEED_UP: f64 = 3.7;
const LEAST_SHARE_OF_SUM: f64 = 0.9;

fn plan(limits: &[u32]) -> String {
    if let [limit] = *limits {
        return rate_limit(None, limit);
    }
    let both_ends =
        |(index, &limit)| ["rail", "peer"].map(|side| rate_limit(Some(&format!("{side}{index}")), limit));
    limits.iter().enumerate().flat_map(both_ends).collect()
}

pub fn measure(rig: &Rig) -> Result<bool> {
    let sum = |limits: &[u32]| limits.iter().sum::<u32>();
    let runs = rig.alternate(&CASES, |(test, limits)| {
        let arguments = format!("{test} --size 1M --iters {}", SECONDS_A_RUN * sum(limits));
        Ok(rig.bareverbs.bench(&arguments, Some(&plan(limits)))?.number("bytes_per_s")? / 1e6)
    })?;

    println!("1 MiB              limits, MB/s          runs    MB/s  of the limits");
    let rates: [f64; CASES.len()] = std::array::from_fn(|index| median(&runs[index]));
    let shares: [f64; CASES.len()] =
        std::array::from_fn(|index| rates[index] / f64::from(sum(CASES[index].1)));
    for (index, (test, limits)) in CASES.iter().enumerate() {
        let (limits, count, percent) = (format!("{limits:?}"), runs[index].len(), 100.0 * shares[index]);
        println!("{test:<18} {limits:<21} {count:>4} {:>7.1} {percent:>13.1}%", rates[index]);
    }
    let ([_, _, one, _, four, _], [fast, slow, .., unequal]) = (rates, shares);
    let checks = [
        (
            "A bare queue pair keeps to its limit".into(),
            BARE_SHARE.contains(&fast) && BARE_SHARE.contains(&slow),
        ),
        (
            format!("Four rails give {:.2} times one; {LEAST_SPEED_UP} or more", four / one),
            four / one >= LEAST_SPEED_UP,
        ),
        (
            format!("Unequal rails give {unequal:.3} of their sum; {LEAST_SHARE_OF_SUM} or more"),
            unequal >= LEAST_SHARE_OF_SUM,
        ),
    ];
    checks.iter().for_each(|(claim, met)| println!("{claim}: {}", verdict(*met)));
    Ok(checks.iter().all(|(_, met)| *met))
}
