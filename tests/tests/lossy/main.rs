//! RC on a fabric that loses, repeats, reorders and corrupts frames. It runs on virtual time, so a seed is a whole run.

mod side;

use std::ops::Range;
use std::time::Duration;

use bareverbs::testing::{Action, Fabric, FaultPlan, Frame, Rule};
use bareverbs::{Counters, QpOptions};
use fastrand::Rng;
use hwmodel::Layout;
use hwmodel::roce::{Bth, EthernetHeader, Ipv4Header, UdpHeader};

use self::side::{REQUESTS, Side};

const FAULTS: [(Action, f64); 4] =
    [(Action::Drop, 0.10), (Action::Duplicate, 0.05), (Action::Reorder, 0.05), (Action::Corrupt, 0.02)];
/// In virtual time.
const PATIENCE: Duration = Duration::from_secs(60);
const PSNS: u32 = 1 << 24;

/// Names the seed of a run that panics.
struct Blame(u64);

impl Drop for Blame {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {0} failed; SEED={0} runs it alone", self.0);
        }
    }
}

struct Run {
    trace: Vec<Frame>,
    plan: FaultPlan,
    counters: [Counters; 2],
}

fn options(random: &mut Rng) -> QpOptions {
    // Every request takes a number at least, so the sequence wraps. With a timeout of 17 ms or more, nicsim does not
    // ask for an acknowledgement of every message.
    QpOptions::default()
        .first_psn(PSNS - random.u32(1..REQUESTS / 2))
        .mtu(256 << random.u32(0..4))
        .timeout([8, 12][random.usize(0..2)])
        .rnr_delay(random.u8(1..12))
}

fn run(seed: u64) -> Run {
    let (_blame, fabric, mut random) = (Blame(seed), Fabric::virtual_time(), Rng::with_seed(seed));
    let [mut a, mut b] = [(); 2].map(|()| Side::new(&fabric, &options(&mut random), random.fork()));
    a.meet(&b);
    b.meet(&a);
    let rules = FAULTS.map(|(action, probability)| Rule::new(action).probability(probability));
    let plan = rules.into_iter().fold(FaultPlan::new(seed), FaultPlan::rule);
    fabric.set_faults(&plan);
    let trace = fabric.trace();

    let mut pause = Duration::ZERO;
    while !(a.is_done() && b.is_done()) {
        assert!(fabric.now() < PATIENCE, "it is stuck");
        let moved = a.step(&mut b) | b.step(&mut a);
        pause = if moved { Duration::ZERO } else { pause * 2 + Duration::from_micros(20) };
        fabric.advance(pause);
    }
    // Frames that are still held back, and timers that still run, must change nothing.
    fabric.advance(Duration::from_secs(1));
    Run { counters: [a.finish(), b.finish()], trace: trace.take(), plan }
}

fn psn(frame: &Frame) -> u32 {
    Bth::from_prefix(&frame.bytes[EthernetHeader::SIZE + Ipv4Header::SIZE + UdpHeader::SIZE..]).psn().value()
}

fn survives(seeds: Range<u64>) {
    if let Ok(seed) = std::env::var("SEED") {
        run(seed.parse().expect("SEED must be a number"));
        return;
    }
    let (mut frames, mut fired, mut recoveries) = (0, [0; FAULTS.len()], [0; 5]);
    for seed in seeds {
        let Run { trace, plan, counters } = run(seed);
        let has = |wanted| trace.iter().any(|frame| psn(frame) == wanted);
        assert!(trace.iter().any(|frame| psn(frame) > PSNS / 2), "seed {seed} began after the wrap");
        assert!((0..REQUESTS).any(has), "seed {seed} ended before the wrap");
        assert!(plan.rules()[0].fired() > 0, "seed {seed} lost nothing");
        frames += trace.len();
        fired.iter_mut().zip(plan.rules()).for_each(|(sum, rule)| *sum += rule.fired());
        for Counters { duplicates, sequence_naks, implied_naks, timeouts, rnr_naks, .. } in counters {
            let counts = [duplicates, sequence_naks, implied_naks, timeouts, rnr_naks];
            recoveries.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
        }
    }
    println!("{frames} frames; lost, repeated, reordered, corrupted: {fired:?}");
    println!("duplicates, sequence NAKs, implied NAKs, timeouts, RNR NAKs: {recoveries:?}");
    for ((action, probability), fired) in FAULTS.into_iter().zip(fired) {
        assert!(fired as f64 > 0.7 * probability * frames as f64, "{action:?} fired too seldom");
    }
    assert!(!recoveries.contains(&0), "a way of recovering was never needed");
}

#[test]
fn every_request_is_carried_out_once_and_in_order() {
    survives(0..32);
}

#[test]
#[ignore = "takes long; .ci/suites/30-lossy runs it"]
fn for_a_thousand_seeds() {
    survives(0..1000);
}

#[test]
fn a_seed_gives_one_trace() {
    let traces = [1, 2, 1, 2].map(|seed| run(seed).trace);
    assert!(traces[..2] == traces[2..], "one seed gave two traces");
    assert!(traces[0] != traces[1], "two seeds gave one trace");
}
