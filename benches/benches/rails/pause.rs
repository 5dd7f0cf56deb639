//! The longest time between two messages at the receiver, in a stream during which one of four rails is cut.

use bareverbs_benches::command::Result;
use bareverbs_benches::statistics::quantile;

use crate::{Rig, median, rate_limit, verdict};

/// A bond's default.
const TIMEOUT_MS: f64 = 250.0;
const ALLOWANCE_MS: f64 = 10.0;
/// Counted from the function's start, so that it falls early in the stream.
const CUT_AT: &str = "300ms";
const SECONDS_A_RUN: f64 = 0.7;

const SIZES: [&str; 2] = ["8", "1M"];
/// An action, the function that it strikes, and the time that a bond may take to notice.
/// The run with none shows the pauses that the machine itself makes.
const CUTS: [Option<(&str, &str, f64)>; 4] = [
    None,
    Some(("link-down", "rail1", 0.0)),
    Some(("link-down", "peer1", 0.0)),
    Some(("black-hole", "rail1", TIMEOUT_MS)),
];

pub fn measure(rig: &Rig) -> Result<bool> {
    let cases = Vec::from_iter(SIZES.iter().flat_map(|size| CUTS.map(|cut| (size, cut))));
    let runs = rig.alternate(&cases, |(size, cut)| {
        let rule = cut.map(|(action, function, _)| {
            format!("[[rule]]\naction = '{action}'\nfunction = '{function}'\nstart = '{CUT_AT}'\n")
        });
        let plan = rule.unwrap_or_default() + &rate_limit(None, 500);
        let arguments = format!("send-bw --rails 4 --size {size} --duration {SECONDS_A_RUN}");
        let report = rig.bareverbs.bench(&arguments, Some(&plan))?;
        let was_cut = report.number("rails/1/share")? > 0.0 && report.number("rails/1/failures")? > 0.0;
        if was_cut != cut.is_some() {
            return Err(format!("the rail did not fail in mid-stream as {cut:?} says").into());
        }
        Ok(report.number("longest_pause_ns")? / 1e6)
    })?;

    println!("size  cut                 runs      median       worst");
    let mut all_met = true;
    for ((size, cut), pauses) in cases.iter().zip(&runs) {
        let (name, worst) =
            (cut.map(|(action, function, _)| format!("{action} {function}")), quantile(pauses.clone(), 1.0));
        let target = cut.map(|(.., notice_ms)| notice_ms + ALLOWANCE_MS);
        all_met &= target.is_none_or(|target| worst <= target);
        println!(
            "{size:>4}  {:<18} {:>5} {:>8.1} ms {worst:>8.1} ms  {}",
            name.as_deref().unwrap_or("none"),
            pauses.len(),
            median(pauses),
            target
                .map(|target| format!("{target} or less: {}", verdict(worst <= target)))
                .unwrap_or_default()
        );
    }
    println!(
        "The longest pause of each run. The sender's functions are rail0 to rail3, and the receiver's peer0 to peer3."
    );
    Ok(all_met)
}
