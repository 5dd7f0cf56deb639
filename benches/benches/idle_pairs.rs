//! What idle queue pairs cost a busy one, in latency and in memory, on nicsim.
//!
//! Two rigs, alike but for their number of idle pairs, take turns at short runs of a ping-pong. Each is two
//! functions that one thread drives, so that the time is the driver's and the model's and no cache line's.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use bareverbs::testing::Fabric;
use bareverbs::{Buffer, CompletionQueue, ProtectionDomain, QpOptions, QueuePair, Result};

const FEW: usize = 400;
const MANY: usize = 4000;
const RUNS: usize = 201;
const ROUND_TRIPS: u32 = 2000;
const MAX_LATENCY_RATIO: f64 = 1.2;
/// Tables that double are fuller at one count than at another.
const MAX_MEMORY_RATIO: f64 = 1.05;

/// One function. All its queue pairs complete on one queue, and the first is the busy one.
struct Side {
    pairs: Vec<QueuePair>,
    cq: CompletionQueue,
    buffer: Option<Buffer>,
    domain: ProtectionDomain,
}

struct Rig([Side; 2]);

impl Side {
    fn new(fabric: &Fabric) -> Result<Self> {
        let domain = fabric.domain()?;
        let (cq, buffer) = (domain.device().completion_queue(256)?, Some(domain.buffer(8)?));
        Ok(Self { pairs: Vec::new(), cq, buffer, domain })
    }

    fn add_pair(&mut self) -> Result<&mut QueuePair> {
        self.pairs.push(self.domain.queue_pair(&self.cq, &QpOptions::default())?);
        Ok(self.pairs.last_mut().expect("it was just pushed"))
    }

    fn next(&mut self) -> Result<Option<Buffer>> {
        let completion = self.cq.wait(Duration::from_secs(10))?.expect("a completion is missing");
        completion.check().map(|()| completion.into_buffer())
    }

    fn send_to(&mut self, other: &mut Self, index: usize) -> Result<()> {
        other.pairs[index].receive(other.buffer.take().expect("the last receive is over"))?;
        self.pairs[index].send(&[0; 8])?;
        other.buffer = other.next()?;
        self.next().map(drop)
    }
}

impl Rig {
    fn new() -> Result<Self> {
        let fabric = Fabric::new();
        let mut rig = Self([Side::new(&fabric)?, Side::new(&fabric)?]);
        rig.grow_to(0)?;
        // Touches all of the rings between the functions, so that they do not count as the idle pairs' memory.
        rig.latency_ns().map(|_| rig)
    }

    /// Each new pair carries a message both ways before it falls idle.
    fn grow_to(&mut self, idle: usize) -> Result<()> {
        for index in self.0[0].pairs.len()..=idle {
            let [near, far] = &mut self.0;
            let (near, far) = (near.add_pair()?, far.add_pair()?);
            near.connect(&far.endpoint())?;
            far.connect(&near.endpoint())?;
            self.round_trip(index)?;
        }
        Ok(())
    }

    fn round_trip(&mut self, index: usize) -> Result<()> {
        let [near, far] = &mut self.0;
        near.send_to(far, index)?;
        far.send_to(near, index)
    }

    /// From the post of a send to its completion at both ends.
    fn latency_ns(&mut self) -> Result<f64> {
        let start = Instant::now();
        (0..ROUND_TRIPS).try_for_each(|_| self.round_trip(0))?;
        Ok(start.elapsed().as_nanos() as f64 / f64::from(2 * ROUND_TRIPS))
    }
}

fn resident_kib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/smaps_rollup").expect("this is Linux");
    let resident = status.lines().find_map(|line| line.strip_prefix("Rss:")?.trim().strip_suffix(" kB"));
    resident.and_then(|number| number.parse().ok()).expect("it has a line for Rss")
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<ExitCode> {
    let (mut few, mut many) = (Rig::new()?, Rig::new()?);
    let empty = resident_kib();
    let mut kib_each = |count| many.grow_to(count).map(|()| (resident_kib() - empty) / (2 * count) as f64);
    let memory = [kib_each(FEW)?, kib_each(MANY)?];
    few.grow_to(FEW)?;

    let runs = (0..RUNS).map(|_| Ok((few.latency_ns()?, many.latency_ns()?)));
    let runs: (Vec<_>, Vec<_>) = runs.collect::<Result<_>>()?;
    let latency = [median(runs.0), median(runs.1)];

    println!("{:<24}{FEW:>8}{MANY:>8}{:>8}{:>8}", "idle queue pairs", "ratio", "limit");
    let rows = [("latency, ns", latency, MAX_LATENCY_RATIO), ("KiB for each pair", memory, MAX_MEMORY_RATIO)];
    let met = rows.map(|(what, [few, many], limit)| {
        println!("{what:<24}{few:>8.1}{many:>8.1}{:>8.2}{limit:>8.2}", many / few);
        many / few <= limit
    });
    Ok(if met == [true; 2] { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
