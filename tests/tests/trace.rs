//! One seed gives one trace on virtual time. `--nocapture` prints a digest, by which to compare two versions of the code.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bareverbs::testing::{Action, Direction, Fabric, FaultPlan, Frame, Rule, connect};
use bareverbs::{Access, QpOptions, Request};

fn trace(options: &str, seed: u64) -> Vec<Frame> {
    let fabric = Fabric::virtual_time().options(options);
    let delay = Action::Delay { time: Duration::from_micros(30), jitter: Duration::from_micros(40) };
    let mut plan =
        FaultPlan::new(seed).rule(Rule::new(Action::Drop).direction(Direction::In).probability(0.02));
    for action in [Action::Drop, Action::Duplicate, Action::Reorder, Action::Corrupt, delay] {
        plan = plan.rule(Rule::new(action).probability(0.02));
    }
    plan = plan.rule(Rule::new(Action::RateLimit { bytes_per_second: 200_000_000, burst: Some(8192) }));
    fabric.set_faults(&plan);
    let trace = fabric.trace();
    let [ours, theirs] = fabric.domains().unwrap();
    let region = theirs.region(1 << 16).unwrap();
    let export = region.export(.., Access::all()).unwrap();
    // So many that a physical function's firmware needs more pages.
    let cq = ours.device().completion_queue(8).unwrap();
    let _idle: Vec<_> = (0..200).map(|_| ours.queue_pair(&cq, &QpOptions::default()).unwrap()).collect();
    for round in 1..=40 {
        let (mut near, mut far) = connect(&ours, &theirs, &QpOptions::default().timeout(10)).unwrap();
        let buffer = |len| ours.buffer(len).unwrap();
        let (len, word) = (round * 1500, export.remote().slice(..8).unwrap());
        near.send(buffer(len)).unwrap();
        near.write(buffer(len), export.remote()).unwrap();
        near.read(buffer(len), export.remote().slice(..len as u64).unwrap()).unwrap();
        near.post(Request::fetch_add(buffer(8), word, 3)).unwrap();
        far.receive(theirs.buffer(len).unwrap()).unwrap();
        (0..4).for_each(|_| drop(near.wait().unwrap()));
    }
    assert!(plan.rules().iter().all(|rule| rule.fired() > 0));
    trace.take()
}

#[test]
fn one_seed_gives_one_trace() {
    for options in ["eth", "ib", "pf"] {
        let first = trace(options, 7);
        assert!(first == trace(options, 7), "{options}");
        assert!(first != trace(options, 8), "{options}");
        let mut digest = DefaultHasher::new();
        first.hash(&mut digest);
        println!("{options}: {} frames, digest {:016x}", first.len(), digest.finish());
    }
}
