//! The arguments of `bench`, and the tests that they ask for.

use std::time::Duration;

use bareverbs::DeviceSpec;
use clap::{ValueEnum, value_parser};

use super::plan::{Limit, MAX_DEPTH, MAX_QPS, MAX_THREADS, Plan, Test, depth_within, window};
use super::sweep::{self, Values};
use super::units;
use crate::support::failure::{Failure, Outcome};
use crate::support::fault_args::FaultArgs;
use crate::support::tcp;

const ATOMIC_SIZE: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The test to run [default: all of them]
    pub test: Option<Test>,
    /// `sim`, `sim:` with options, or a PCI address [default: $BAREVERBS_DEVICE, or sim]
    #[arg(long, short, value_name = "D")]
    pub device: Option<DeviceSpec>,
    /// Bytes in a message, such as 4096 or 4k; several, as 8,1k or 8..1M [default: 8 for latency, 64KiB for bandwidth]
    #[arg(long, short, value_name = "N", value_parser = Values::sizes)]
    size: Option<Values>,
    /// Run at ten sizes from 8 bytes to 2MiB
    #[arg(long, conflicts_with = "size")]
    sweep: bool,
    /// Stop after this many messages
    #[arg(long, short = 'n', value_name = "N", value_parser = value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// Stop after this long [default: 1 for one test, 0.5 for each of all, 0.2 in a sweep, no limit with --iters]
    #[arg(long, value_name = "SECS", value_parser = units::parse_seconds)]
    duration: Option<Duration>,
    /// Check every byte of every message
    #[arg(long)]
    verify: bool,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
    /// Serve one client, whose options rule, on this TCP address
    #[arg(long, value_name = "ADDR", value_parser = tcp::parse_address, conflicts_with = "connect")]
    pub listen: Option<String>,
    /// Run against the `bench --listen` at this TCP address
    #[arg(long, value_name = "ADDR", value_parser = tcp::parse_address)]
    pub connect: Option<String>,
    /// Messages in flight on each queue pair in a bandwidth test; several, as 1,16 or 1..64 [default: 256, fewer for large messages]
    #[arg(long, value_name = "N", value_parser = Values::counts::<MAX_DEPTH>)]
    depth: Option<Values>,
    /// Messages to a doorbell in a bandwidth test; several, as 1,16 or 1..64 [default: a quarter of the depth]
    #[arg(long, value_name = "N", value_parser = Values::counts::<MAX_DEPTH>)]
    batch: Option<Values>,
    /// Queue pairs on each thread; several likewise [default: 1]
    #[arg(long, value_name = "N", value_parser = Values::counts::<MAX_QPS>)]
    qps: Option<Values>,
    /// Give all the queue pairs of a thread one completion queue, not one each
    #[arg(long)]
    shared_cq: bool,
    /// With --shared-cq, in place of --depth: messages in flight on all the queue pairs of a thread; several likewise
    #[arg(long, value_name = "N", value_parser = Values::counts::<MAX_DEPTH>)]
    #[arg(requires = "shared_cq", conflicts_with = "depth")]
    total_depth: Option<Values>,
    /// Threads on each side; several likewise [default: 1]
    #[arg(long, value_name = "N", value_parser = Values::counts::<MAX_THREADS>)]
    threads: Option<Values>,
    /// Pin the client to CPU A and the server to CPU B; further threads take the CPUs that follow
    #[arg(long, value_name = "A,B", value_parser = units::parse_cpus)]
    cpus: Option<[usize; 2]>,
    /// Run the send tests through a bond: of N rails on `sim`, or of the rails in a TOML file
    #[arg(long, value_name = "N|FILE")]
    #[arg(conflicts_with_all = ["depth", "batch", "qps", "shared_cq", "total_depth", "threads"])]
    pub rails: Option<String>,
    #[command(flatten)]
    pub fault_args: FaultArgs,
    /// Give this message the wrong contents, to show that --verify notices
    #[arg(long, hide = true, requires = "verify", value_parser = value_parser!(u64).range(1..))]
    corrupt: Option<u64>,
    /// Be the peer of the `bench` at the other end of stdin
    #[arg(long, hide = true)]
    pub own_peer: bool,
}

impl Args {
    pub fn device(&self) -> Outcome<DeviceSpec> {
        self.device
            .clone()
            .map_or_else(DeviceSpec::from_env, Ok)
            .map_err(Failure::usage)
            .and_then(on_real_time)
    }

    /// The plan for each test that was asked for, at each combination of its values.
    pub fn plans(&self) -> Outcome<Vec<Plan>> {
        let given = sweep::each(&self.size);
        if self.test == Some(Test::AtomicLat) && given.iter().flatten().any(|&size| size != ATOMIC_SIZE) {
            return Err(Failure::usage(format!(
                "an atomic operation is always {ATOMIC_SIZE} bytes; leave --size out"
            )));
        }
        if let Some(test) = self.test.filter(|test| !test.is_bandwidth() && self.total_depth.is_some()) {
            return Err(Failure::usage(format!("{test} has one message in flight; leave --total-depth out")));
        }
        let sizes = if self.sweep { sweep::SIZES.map(Some).to_vec() } else { given };
        let tests = if self.test.is_some() { self.test.as_slice() } else { Test::value_variants() };
        let depths = if self.total_depth.is_some() { &self.total_depth } else { &self.depth };
        let (windows, shapes) = (pairs(depths, &self.batch), pairs(&self.qps, &self.threads));
        // A sweep passes over the batches that are longer than a depth, unless all are.
        let fits = |[depth, batch]: &[Option<u32>; 2]| depth.is_none() || batch <= depth;
        let windows: Vec<_> =
            windows.iter().copied().filter(|it| fits(it) || !windows.iter().any(fits)).collect();

        let mut plans = Vec::new();
        for &test in tests {
            for size in if test == Test::AtomicLat { &[Some(ATOMIC_SIZE)] } else { &sizes[..] } {
                let size = size.unwrap_or(if test.is_bandwidth() { 64 << 10 } else { 8 });
                for &window in if test.is_bandwidth() { &windows[..] } else { &[[None; 2]] } {
                    plans.extend(shapes.iter().map(|&shape| self.plan(test, size, window, shape)));
                }
            }
        }
        let usual_duration = Duration::from_millis(match plans.len() {
            1 => 1000,
            count if count == tests.len() => 500,
            _ => 200,
        });
        for plan in &mut plans {
            plan.limit.duration = self.duration.or(self.iters.is_none().then_some(usual_duration));
            plan.check().map_err(Failure::usage)?;
        }
        Ok(plans)
    }

    fn plan(
        &self,
        test: Test,
        size: usize,
        asked: [Option<u32>; 2],
        [qps, threads]: [Option<u32>; 2],
    ) -> Plan {
        let (depth, batch) = window(test, size, asked);
        let qps = qps.unwrap_or(1);
        let total_depth = (self.total_depth.is_some() && test.is_bandwidth()).then_some(depth);
        Plan {
            test,
            size,
            limit: Limit { iters: self.iters, duration: None },
            depth: total_depth.map_or(depth, |total| depth_within(total, batch, qps)),
            batch,
            qps,
            threads: threads.unwrap_or(1),
            total_depth,
            chosen: [&self.depth, &self.batch, &self.qps, &self.threads, &self.total_depth]
                .map(Option::is_some),
            shared_cq: self.shared_cq,
            verify: self.verify,
            corrupt: self.corrupt,
            cpus: self.cpus,
            one_core: self.connect.is_none() && self.cpus.is_some_and(|[client, server]| client == server),
        }
    }
}

pub fn on_real_time(spec: DeviceSpec) -> Outcome<DeviceSpec> {
    if spec.has_option("virtual") {
        return Err(Failure::usage(
            "a `virtual` function reaches no other process, and cannot be timed; leave it out",
        ));
    }
    Ok(spec)
}

/// Every value of one option with every value of another.
fn pairs(first: &Option<Values>, second: &Option<Values>) -> Vec<[Option<u32>; 2]> {
    let with_each = |first| sweep::each(second).into_iter().map(move |second| [first, second]);
    let narrow = |pair: [Option<usize>; 2]| pair.map(|count| count.map(|count| count as u32));
    sweep::each(first).into_iter().flat_map(with_each).map(narrow).collect()
}
