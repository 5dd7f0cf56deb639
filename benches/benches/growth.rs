//! Whether making, using and destroying objects on nicsim takes processor time in proportion to their number.
//!
//! Arguments choose the kinds whose names contain one of them. `limits` also makes as many of each as the device has.

use std::process::ExitCode;
use std::time::Duration;

use bareverbs::testing::Fabric;
use bareverbs::{CompletionQueue, ProtectionDomain, QpOptions, QueuePair, Result};

const COUNTS: [usize; 3] = [1_000, 10_000, 30_000];
/// Of the time for each object, at the largest count to that at the smallest. A quadratic cost gives 30.
const MAX_RATIO: f64 = 3.0;

/// Makes, uses and destroys so many objects, and calls back between those three stages.
type Life = fn(&ProtectionDomain, usize, &mut dyn FnMut()) -> Result<()>;

const KINDS: &[(&str, Life, u32)] = &[
    ("queue pairs, reset", |pd, count, lap| queue_pairs(pd, count, lap, QueuePair::reset), 1 << 17),
    ("queue pairs, failed", |pd, count, lap| queue_pairs(pd, count, lap, QueuePair::fail), 1 << 17),
    ("pairs on their own CQs", pairs_with_queues, 1 << 17),
    ("completion queues", completion_queues, 1 << 17),
    ("shared receive queues", shared_queues, 1 << 15),
    ("protection domains", domains, 1 << 17),
];

fn small() -> QpOptions {
    QpOptions::default().send_depth(1).receive_depth(1)
}

fn complete(cq: &mut CompletionQueue, count: usize) -> Result<()> {
    (0..count).try_for_each(|_| cq.wait(Duration::from_secs(60))?.expect("a completion is missing").check())
}

fn queue_pairs(
    pd: &ProtectionDomain,
    count: usize,
    lap: &mut dyn FnMut(),
    end: fn(&mut QueuePair) -> Result<()>,
) -> Result<()> {
    let mut cq = pd.device().completion_queue(2 * count as u32)?;
    let mut pairs = (0..count).map(|_| pd.queue_pair(&cq, &small())).collect::<Result<Vec<_>>>()?;
    pairs.iter_mut().try_for_each(|pair| pair.connect(&pair.endpoint()))?;
    lap();
    for (pair, buffer) in pairs.iter_mut().zip(pd.buffers(count, 8)?) {
        pair.receive(buffer)?;
        pair.send(&[0; 8])?;
    }
    complete(&mut cq, 2 * count)?;
    lap();
    pairs.iter_mut().try_for_each(end)
}

fn pairs_with_queues(pd: &ProtectionDomain, count: usize, lap: &mut dyn FnMut()) -> Result<()> {
    let make = |_| pd.device().completion_queue(2).and_then(|cq| Ok((pd.queue_pair(&cq, &small())?, cq)));
    let mut both = (0..count).map(make).collect::<Result<Vec<_>>>()?;
    both.iter_mut().try_for_each(|(pair, _)| pair.connect(&pair.endpoint()))?;
    lap();
    both.iter_mut().try_for_each(|(pair, _)| pair.ping()).expect("a connected pair takes a ping");
    lap();
    both.iter_mut().try_for_each(|(pair, _)| pair.fail())
}

fn completion_queues(pd: &ProtectionDomain, count: usize, lap: &mut dyn FnMut()) -> Result<()> {
    let mut cqs = (0..count).map(|_| pd.device().completion_queue(2)).collect::<Result<Vec<_>>>()?;
    lap();
    for cq in &mut cqs {
        cq.arm()?;
        assert!(cq.poll().is_none());
    }
    lap();
    Ok(())
}

fn shared_queues(pd: &ProtectionDomain, count: usize, lap: &mut dyn FnMut()) -> Result<()> {
    let mut queues = (0..count).map(|_| pd.shared_receive_queue(1, 1)).collect::<Result<Vec<_>>>()?;
    lap();
    for (queue, buffer) in queues.iter_mut().zip(pd.buffers(count, 8)?) {
        queue.receive(buffer)?;
        queue.arm_limit(1)?;
    }
    lap();
    Ok(())
}

fn domains(pd: &ProtectionDomain, count: usize, lap: &mut dyn FnMut()) -> Result<()> {
    let domains = (1..count).map(|_| pd.device().protection_domain()).collect::<Result<Vec<_>>>()?;
    lap();
    domains.iter().try_for_each(|domain| domain.buffer(8).map(drop))?;
    lap();
    Ok(())
}

/// That of all threads, in microseconds.
fn processor_time() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

/// Microseconds for each object, in each stage.
fn measure(options: &str, life: Life, count: usize) -> Result<[f64; 3]> {
    let pd = Fabric::new().options(options).domain()?;
    let mut times = vec![processor_time()];
    life(&pd, count, &mut || times.push(processor_time()))?;
    times.push(processor_time());
    Ok(std::array::from_fn(|stage| (times[stage + 1] - times[stage]) / count as f64))
}

fn main() -> ExitCode {
    bareverbs_benches::command::main_of(|| {
        if grows_linearly()? { Ok(()) } else { Err("a cost is not linear".into()) }
    })
}

fn grows_linearly() -> Result<bool> {
    let mut words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let to_limits = words.extract_if(.., |word| word == "limits").count() > 0;
    let mut linear = true;
    println!("{:32}{:>8}{:>8}{:>8}{:>8}", "microseconds each", "count", "make", "use", "destroy");
    for &(kind, life, limit) in KINDS {
        if !words.is_empty() && !words.iter().any(|word| kind.contains(word)) {
            continue;
        }
        for options in ["", "strict"] {
            let mut totals = Vec::new();
            for count in COUNTS.into_iter().chain(to_limits.then_some(limit as usize)) {
                let [make, work, destroy] = measure(options, life, count)?;
                println!("{kind:24}{options:8}{count:8}{make:8.1}{work:8.1}{destroy:8.1}");
                totals.push(make + work + destroy);
            }
            linear &= totals.iter().all(|total| total / totals[0] <= MAX_RATIO);
        }
    }
    Ok(linear)
}
