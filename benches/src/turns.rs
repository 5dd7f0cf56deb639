//! Runs the sides of each comparison by turns, and prints medians and speed ratios.
//!
//! The cache-line time is taken before and after every run. Runs are compared only with runs at the same
//! placement of the two CPUs, and one during which the placement changed is set aside.

use std::env;
use std::ops::Range;
use std::process::Command;
use std::time::Instant;

use crate::cache_line::{allowed_cpus, crossing_ns};
use crate::command::{Bareverbs, Result};
use crate::statistics::{placements, quantile};

const DEFAULT_SECONDS: u64 = 60;
/// Cuts short a `bench` that is much slower than the other side.
const LONGEST_RUN_SECONDS: f64 = 0.4;

/// What a case compares.
#[derive(Clone, Copy, PartialEq)]
pub enum Figure {
    /// Half a round trip, in ns.
    Latency,
    /// Millions of messages a second.
    MessageRate,
    /// GB/s.
    Bandwidth,
}

/// A program that has tests.
#[derive(Clone, Copy)]
pub struct Program {
    /// An executable that it needs, and the Debian package that has it.
    pub tool: Option<(&'static str, &'static str)>,
    /// Gives the case's figure, under a side's options, with the client and the server on these CPUs.
    pub run: fn(&Bareverbs, &Case, &str, [usize; 2]) -> Result<f64>,
}

/// `bareverbs bench`.
pub const BENCH: Program = Program { tool: None, run: run_bench };

/// One side of a comparison.
#[derive(Clone, Copy)]
pub struct Side {
    /// Its name in the table.
    pub name: &'static str,
    /// What runs.
    pub program: Program,
    /// The test, and every option but the size, the count and the CPUs.
    pub options: &'static str,
    /// What it does for each message.
    pub work: &'static str,
}

/// One kind of work at one size.
#[derive(Clone, Copy)]
pub struct Case {
    /// `GROUP/VARIANT`. The command line may give the group alone.
    pub name: &'static str,
    /// Bytes in a message.
    pub size: u32,
    /// All sides send this many messages, which take about a tenth of a second.
    pub iters: u32,
    /// What is compared.
    pub figure: Figure,
    /// The side that is judged.
    pub ours: Side,
    /// Each gets a row.
    pub peers: &'static [Side],
}

impl Case {
    /// The figure to compare.
    pub fn figure(&self, p50_ns: f64, messages_per_s: f64) -> f64 {
        match self.figure {
            Figure::Latency => p50_ns,
            Figure::MessageRate => messages_per_s / 1e6,
            Figure::Bandwidth => messages_per_s * f64::from(self.size) / 1e9,
        }
    }

    fn unit(&self) -> &'static str {
        match self.figure {
            Figure::Latency => "ns",
            Figure::MessageRate => "M/s",
            Figure::Bandwidth => "GB/s",
        }
    }

    /// How many times as fast as the peer we are.
    fn speed_ratio(&self, ours: f64, theirs: f64) -> f64 {
        if self.figure == Figure::Latency { theirs / ours } else { ours / theirs }
    }

    /// Ours comes first.
    fn sides(&self) -> impl Iterator<Item = &Side> {
        [&self.ours].into_iter().chain(self.peers)
    }

    fn is_called(&self, name: &str) -> bool {
        self.name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

struct Run {
    /// An index into the case's sides.
    side: usize,
    figure: f64,
    /// Before and after.
    crossing_ns: [f64; 2],
}

/// The seconds and the cases that `arguments` ask for.
fn select(all: &[Case], arguments: impl Iterator<Item = String>) -> Result<(u64, Vec<&Case>)> {
    let (mut seconds, mut names) = (DEFAULT_SECONDS, Vec::new());
    for argument in arguments {
        if all.iter().any(|case| case.is_called(&argument)) {
            names.push(argument);
        } else {
            let known = all.iter().map(|case| case.name).collect::<Vec<_>>().join(", ");
            seconds = argument.parse().map_err(|_| {
                format!("{argument} is not seconds, a row, or a row's first part; the rows are {known}")
            })?;
        }
    }
    let is_chosen = |case: &&Case| names.is_empty() || names.iter().any(|name| case.is_called(name));
    Ok((seconds, all.iter().filter(is_chosen).collect()))
}

/// Compares those of `all` that the command line names, for as many seconds as it says. A case that cannot run is
/// left out, and fails the benchmark once the others have been printed.
pub fn compare(all: &[Case]) -> Result<()> {
    let (seconds, cases) = select(all, env::args().skip(1).filter(|argument| argument != "--bench"))?;
    let cpus = *allowed_cpus()?.first_chunk().ok_or("the comparison needs two CPUs")?;
    for (tool, package) in cases.iter().flat_map(|case| case.sides()).filter_map(|side| side.program.tool) {
        Command::new(tool).arg("-h").output().map_err(|_| format!("{tool} is missing; install {package}"))?;
    }
    let bareverbs = Bareverbs::build()?;

    let mut results: Vec<_> = cases.into_iter().map(|case| (case, Vec::new())).collect();
    let (started, mut failures) = (Instant::now(), Vec::new());
    for round in 0.. {
        results.retain_mut(|(case, runs)| {
            let outcome = run_round(&bareverbs, case, round, cpus).map(|more| runs.extend(more));
            outcome.map_err(|error| failures.push(format!("{}: {error}", case.name))).is_ok()
        });
        eprint!(".");
        if started.elapsed().as_secs() >= seconds || results.is_empty() {
            break;
        }
    }
    eprintln!();
    print_table(&results);
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
}

/// Runs each side once. No side always runs first.
fn run_round(bareverbs: &Bareverbs, case: &Case, round: usize, cpus: [usize; 2]) -> Result<Vec<Run>> {
    let mut sides: Vec<_> = case.sides().enumerate().collect();
    sides.rotate_left(round % (1 + case.peers.len()));
    let run = |(side, Side { program, options, .. }): (usize, &Side)| {
        let before = crossing_ns(cpus);
        let figure = (program.run)(bareverbs, case, options, cpus)?;
        Ok(Run { side, figure, crossing_ns: [before, crossing_ns(cpus)] })
    };
    sides.into_iter().map(run).collect()
}

fn run_bench(bareverbs: &Bareverbs, case: &Case, options: &str, [client, server]: [usize; 2]) -> Result<f64> {
    let Case { size, iters, .. } = case;
    let limits = format!("--iters {iters} --duration {LONGEST_RUN_SECONDS}");
    let report =
        bareverbs.bench(&format!("{options} --size {size} {limits} --cpus {client},{server}"), None)?;
    Ok(case.figure(report.number("p50_ns")?, report.number("msgs_per_s")?))
}

fn print_table(results: &[(&Case, Vec<Run>)]) {
    let all = || results.iter().flat_map(|(_, runs)| runs);
    let placements = placements(all().flat_map(|run| run.crossing_ns));
    println!(
        "row            against           placement  cache line     runs          ours         theirs   ratio"
    );
    for (case, runs) in results {
        for (side, peer) in case.sides().enumerate().skip(1) {
            placements.iter().for_each(|placement| print_row(case, runs, (side, peer), placement));
        }
    }
    let placed = all().filter(|run| placements.iter().any(|(_, range)| run.is_within(range))).count();
    println!("\nMedians. The ratio is our speed over theirs: higher is better, for latency too.");
    println!("{} of {} runs changed placement and were set aside.", all().count() - placed, all().count());
    for (case, _) in results {
        println!("\n{}", case.name);
        for Side { name, options, work, .. } in case.sides() {
            println!("  {name} [{options}]: {work}");
        }
    }
}

fn print_row(
    case: &Case,
    runs: &[Run],
    (side, peer): (usize, &Side),
    (placement, range): &(&str, Range<f64>),
) {
    let here = || runs.iter().filter(|run| run.is_within(range));
    let figures = |side| Vec::from_iter(here().filter(|run| run.side == side).map(|run| run.figure));
    let (ours, theirs) = (figures(0), figures(side));
    if ours.is_empty() || theirs.is_empty() {
        return;
    }
    let (counts, unit) = (format!("{}/{}", ours.len(), theirs.len()), case.unit());
    let [crossing, ours, theirs] =
        [here().flat_map(|run| run.crossing_ns).collect(), ours, theirs].map(|values| quantile(values, 0.5));
    println!(
        "{:<14} {:<17} {placement:<9} {crossing:>8.0} ns {counts:>8} {ours:>8.2} {unit:<4}  {theirs:>8.2} {unit:<4} {:>7.2}",
        case.name,
        peer.name,
        case.speed_ratio(ours, theirs)
    );
}

impl Run {
    fn is_within(&self, placement: &Range<f64>) -> bool {
        self.crossing_ns.iter().all(|ns| placement.contains(ns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: Side = Side { name: "", program: BENCH, options: "", work: "" };
    const LATENCY: Case =
        Case { name: "lat/8", size: 8, iters: 1, figure: Figure::Latency, ours: SIDE, peers: &[] };
    const RATE: Case = Case { name: "rate/8", figure: Figure::MessageRate, ..LATENCY };

    #[test]
    fn the_faster_side_has_the_higher_ratio() {
        assert_eq!([LATENCY, RATE].map(|case| case.speed_ratio(100.0, 400.0)), [4.0, 0.25]);
    }

    #[test]
    fn rows_are_chosen_by_name_or_by_group() {
        let all = [LATENCY, Case { name: "lat/80", ..LATENCY }, RATE];
        let chosen = |line: &str| {
            let (seconds, cases) = select(&all, line.split_whitespace().map(String::from)).ok()?;
            Some((seconds, cases.iter().map(|case| case.name).collect::<Vec<_>>().join(" ")))
        };
        assert_eq!(chosen(""), Some((DEFAULT_SECONDS, "lat/8 lat/80 rate/8".into())));
        assert_eq!(chosen("lat 5 lat/8"), Some((5, "lat/8 lat/80".into())));
        assert_eq!(chosen("lat/8"), Some((DEFAULT_SECONDS, "lat/8".into())));
        assert_eq!(chosen("la"), None);
    }
}
