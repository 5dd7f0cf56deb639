//! Runs `bareverbs bench` and its peers by turns, and prints medians and ratios.
//!
//! The cache-line time is taken before and after every run. Runs are compared only with runs at the same
//! placement of the two CPUs, and one during which the placement changed is set aside.

use std::env;
use std::process::Command;
use std::time::Instant;

use crate::cache_line::{allowed_cpus, crossing_ns};
use crate::command::{Bareverbs, Result};
use crate::statistics::{placements, quantile};

const DEFAULT_SECONDS: u64 = 60;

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

/// Another program that has such a test.
pub struct Peer {
    /// Its name in the table.
    pub name: &'static str,
    /// Its executable, and the Debian package that has it.
    pub tool: (&'static str, &'static str),
    /// Gives the case's figure, with the client and the server on these CPUs.
    pub run: fn(&Bareverbs, &Case, [usize; 2]) -> Result<f64>,
}

/// One test at one size.
pub struct Case {
    /// As `bareverbs bench` names it.
    pub test: &'static str,
    /// Bytes in a message.
    pub size: u32,
    /// All programs send this many messages, which take about a tenth of a second.
    pub iters: u32,
    /// What is compared.
    pub figure: Figure,
    /// With whom.
    pub peers: &'static [Peer],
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
}

struct Run {
    case: usize,
    /// An index into the case's peers, or `None` for `bareverbs bench`.
    peer: Option<usize>,
    figure: f64,
    /// Before and after.
    crossing_ns: [f64; 2],
}

/// Compares those of `all` that the command line names, for as many seconds as it says.
pub fn compare(all: &[Case]) -> Result<()> {
    let (mut seconds, mut cases) = (DEFAULT_SECONDS, Vec::new());
    for argument in env::args().skip(1).filter(|argument| argument != "--bench") {
        if all.iter().any(|case| case.test == argument) {
            cases.extend(all.iter().filter(|case| case.test == argument));
        } else {
            let tests: Vec<_> = all.iter().map(|case| case.test).collect();
            seconds = argument.parse().map_err(|_| format!("expected seconds, or one of {tests:?}"))?;
        }
    }
    if cases.is_empty() {
        cases.extend(all);
    }
    let cpus = *allowed_cpus()?.first_chunk().ok_or("the comparison needs two CPUs")?;
    for &Peer { tool: (tool, package), .. } in cases.iter().flat_map(|case| case.peers) {
        Command::new(tool).arg("-h").output().map_err(|_| format!("{tool} is missing; install {package}"))?;
    }
    let bareverbs = Bareverbs::build()?;

    let (started, mut runs) = (Instant::now(), Vec::new());
    for round in 0.. {
        for (index, case) in cases.iter().enumerate() {
            let programs = 1 + case.peers.len();
            // No program always runs first.
            for peer in (round..round + programs).map(|turn| (turn % programs).checked_sub(1)) {
                let before = crossing_ns(cpus);
                let run = peer.map_or(run_bareverbs as fn(&_, &_, _) -> _, |peer| case.peers[peer].run);
                let figure = run(&bareverbs, case, cpus)?;
                runs.push(Run { case: index, peer, figure, crossing_ns: [before, crossing_ns(cpus)] });
            }
        }
        eprint!(".");
        if started.elapsed().as_secs() >= seconds {
            break;
        }
    }
    eprintln!();
    print_table(&cases, &runs);
    Ok(())
}

fn run_bareverbs(bareverbs: &Bareverbs, case: &Case, [client, server]: [usize; 2]) -> Result<f64> {
    let Case { test, size, iters, .. } = case;
    let report =
        bareverbs.bench(&format!("{test} --size {size} --iters {iters} --cpus {client},{server}"), None)?;
    Ok(case.figure(report.number("p50_ns")?, report.number("msgs_per_s")?))
}

fn print_table(cases: &[&Case], runs: &[Run]) {
    let placements = placements(runs.iter().flat_map(|run| run.crossing_ns));
    println!(
        "test         size  placement  cache line  peer              runs     bareverbs          peer  ratio"
    );
    let mut placed = 0;
    for (index, case) in cases.iter().enumerate() {
        for (placement, range) in &placements {
            let is_here =
                |run: &&Run| run.case == index && run.crossing_ns.iter().all(|ns| range.contains(ns));
            let here = || runs.iter().filter(is_here);
            let figures =
                |peer| -> Vec<_> { here().filter(|run| run.peer == peer).map(|run| run.figure).collect() };
            placed += here().count();
            let ours = figures(None);
            let crossings: Vec<_> = here().flat_map(|run| run.crossing_ns).collect();
            let mut peers: Vec<_> = case
                .peers
                .iter()
                .enumerate()
                .map(|(index, peer)| (peer.name, figures(Some(index))))
                .collect();
            if let Figure::Latency = case.figure {
                peers.push(("bare cache line", crossings.clone()));
            }
            for (peer, theirs) in peers.iter().filter(|(_, theirs)| !ours.is_empty() && !theirs.is_empty()) {
                let (Case { test, size, .. }, unit) = (case, case.unit());
                let counts = format!("{}/{}", ours.len(), theirs.len());
                let [crossing, ours, theirs] =
                    [&crossings, &ours, theirs].map(|values| quantile(values.iter().copied(), 0.5));
                println!(
                    "{test:<9} {size:>7}  {placement:<9} {crossing:>8.0} ns  {peer:<15}{counts:>7} \
                     {ours:>8.2} {unit:<4} {theirs:>8.2} {unit:<4} {:>6.2}",
                    ours / theirs
                );
            }
        }
    }
    println!(
        "\nMedians. The ratio is bareverbs over the peer: lower is better for latency, higher for the rates."
    );
    println!("{} of {} runs changed placement and were set aside.", runs.len() - placed, runs.len());
}
