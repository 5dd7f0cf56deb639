//! Runs `bareverbs bench` and Debian's `ucx_perftest` and `fi_pingpong` by turns, and prints medians and ratios.
//!
//!     cargo bench -p bareverbs-benches --bench ucx [-- [SECONDS] [TEST]...]
//!
//! The cache-line time is taken before and after every run. Runs are compared only with runs at the same
//! placement of the two CPUs, and one during which the placement changed is set aside.

use std::net::TcpListener;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use bareverbs_benches::cache_line::{allowed_cpus, crossing_ns};
use bareverbs_benches::command::{Bareverbs, Result, main_of, stdout_of};
use bareverbs_benches::statistics::{placements, quantile};

const DEFAULT_SECONDS: u64 = 60;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Figure {
    Latency,
    MessageRate,
    Bandwidth,
}

#[derive(Clone, Copy, PartialEq)]
enum Program {
    Bareverbs,
    Ucx,
    Libfabric,
}

struct Case {
    test: &'static str,
    ucx_test: &'static str,
    size: u32,
    /// All programs send this many messages, which take about a tenth of a second.
    iters: u32,
    figure: Figure,
}

const CASES: [Case; 3] = [
    Case { test: "send-lat", ucx_test: "tag_lat", size: 8, iters: 100_000, figure: Figure::Latency },
    Case { test: "send-bw", ucx_test: "tag_bw", size: 8, iters: 1_000_000, figure: Figure::MessageRate },
    Case { test: "write-bw", ucx_test: "tag_bw", size: 1 << 20, iters: 1000, figure: Figure::Bandwidth },
];

impl Case {
    /// The peers that have such a test, and their names.
    fn peers(&self) -> &'static [(Program, &'static str)] {
        match self.figure {
            Figure::Latency => &[(Program::Ucx, "UCX"), (Program::Libfabric, "libfabric shm")],
            _ => &[(Program::Ucx, "UCX")],
        }
    }

    /// The figure to compare, in `unit`.
    fn figure(&self, p50_ns: f64, messages_per_s: f64) -> f64 {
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
    test: &'static str,
    program: Program,
    figure: f64,
    /// Before and after.
    crossing_ns: [f64; 2],
}

fn main() -> ExitCode {
    main_of(compare)
}

fn compare() -> Result<()> {
    let (mut seconds, mut cases) = (DEFAULT_SECONDS, Vec::new());
    for argument in env::args().skip(1).filter(|argument| argument != "--bench") {
        match CASES.iter().find(|case| case.test == argument) {
            Some(case) => cases.push(case),
            None => {
                seconds = argument.parse().map_err(|_| "expected seconds, send-lat, send-bw or write-bw")?
            }
        }
    }
    if cases.is_empty() {
        cases.extend(&CASES);
    }
    let cpus = *allowed_cpus()?.first_chunk().ok_or("the comparison needs two CPUs")?;
    for (tool, package) in [("ucx_perftest", "ucx-utils"), ("fi_pingpong", "libfabric-bin")] {
        Command::new(tool).arg("-h").output().map_err(|_| format!("{tool} is missing; install {package}"))?;
    }
    let bareverbs = Bareverbs::build()?;

    let (started, mut runs) = (Instant::now(), Vec::new());
    for round in 0.. {
        for case in &cases {
            let mut programs = vec![Program::Bareverbs];
            programs.extend(case.peers().iter().map(|(program, _)| program));
            // No program always runs first.
            programs.rotate_left(round % (1 + case.peers().len()));
            for program in programs {
                let before = crossing_ns(cpus);
                let figure = match program {
                    Program::Bareverbs => run_bareverbs(&bareverbs, case, cpus)?,
                    Program::Ucx => run_ucx(case, cpus)?,
                    Program::Libfabric => run_libfabric(case, cpus)?,
                };
                runs.push(Run { test: case.test, program, figure, crossing_ns: [before, crossing_ns(cpus)] });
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

fn run_ucx(case: &Case, [client_cpu, server_cpu]: [usize; 2]) -> Result<f64> {
    let port = free_port()?;
    let perftest = |arguments: String| {
        let mut command = Command::new("ucx_perftest");
        command.env("UCX_TLS", "posix,cma,self").args(format!("-p {port} {arguments}").split(' '));
        command
    };
    let Case { ucx_test, size, iters, .. } = case;
    let warm_up = iters / 10;
    let mut client =
        perftest(format!("-c {client_cpu} -t {ucx_test} -s {size} -n {iters} -w {warm_up} -f -v 127.0.0.1"));
    let table = run_pair(&mut perftest(format!("-c {server_cpu}")), &mut client, port)?;
    let mut rows = table.lines().skip_while(|line| !line.starts_with("iterations,"));
    let (names, values) = (rows.next().unwrap_or_default(), rows.last().unwrap_or_default());
    let number = |column| {
        let cell = names.split(',').zip(values.split(',')).find(|(name, _)| *name == column);
        cell.and_then(|(_, value)| value.parse::<f64>().ok()).ok_or_else(|| format!("no {column} in {table}"))
    };
    Ok(case.figure(1000.0 * number("50.0_percentile_lat")?, number("overall_mr")?))
}

/// `fi_pingpong` gives only the mean of half a round trip, to 10 ns, and cannot pin itself.
fn run_libfabric(Case { size, iters, .. }: &Case, [client_cpu, server_cpu]: [usize; 2]) -> Result<f64> {
    let port = free_port()?;
    let pingpong = |cpu: usize, role: String| {
        let mut command = Command::new("taskset");
        command.args(format!("-c {cpu} fi_pingpong -p shm -e rdm -S {size} -I {iters} {role}").split(' '));
        command
    };
    let mut client = pingpong(client_cpu, format!("-P {port} 127.0.0.1"));
    let table = run_pair(&mut pingpong(server_cpu, format!("-B {port}")), &mut client, port)?;
    let mut rows = table.lines().map(str::split_whitespace);
    let mut cells = rows.next().into_iter().flatten().zip(rows.next_back().into_iter().flatten());
    let micros =
        cells.find(|(name, _)| *name == "usec/xfer").and_then(|(_, value)| value.parse::<f64>().ok());
    Ok(1000.0 * micros.ok_or_else(|| format!("no usec/xfer in {table}"))?)
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// Runs `client` once `server` listens on `port`, and returns what the client printed.
fn run_pair(server: &mut Command, client: &mut Command, port: u16) -> Result<String> {
    let mut server = server.stdout(Stdio::null()).spawn()?;
    let printed = await_listener(port).and_then(|()| stdout_of(client));
    if printed.is_err() {
        server.kill()?;
    }
    server.wait()?;
    printed
}

/// Looks in the kernel's table, since the server would take a trial connection for its client.
fn await_listener(port: u16) -> Result<()> {
    let (started, listening) = (Instant::now(), format!(":{port:04X} 00000000:0000 0A"));
    while !fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
        if started.elapsed() > PATIENCE {
            return Err("the peer's server did not start".into());
        }
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn print_table(cases: &[&Case], runs: &[Run]) {
    let placements = placements(runs.iter().flat_map(|run| run.crossing_ns));
    println!(
        "test         size  placement  cache line  peer              runs     bareverbs          peer  ratio"
    );
    let mut placed = 0;
    for case in cases {
        for (placement, range) in &placements {
            let is_here =
                |run: &&Run| run.test == case.test && run.crossing_ns.iter().all(|ns| range.contains(ns));
            let here = || runs.iter().filter(is_here);
            let figures = |program| -> Vec<_> {
                here().filter(|run| run.program == program).map(|run| run.figure).collect()
            };
            placed += here().count();
            let ours = figures(Program::Bareverbs);
            let crossings: Vec<_> = here().flat_map(|run| run.crossing_ns).collect();
            let mut peers: Vec<_> = case.peers().iter().map(|&(peer, name)| (name, figures(peer))).collect();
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
    println!("A libfabric run gives its mean latency, and the others their median.");
    println!("{} of {} runs changed placement and were set aside.", runs.len() - placed, runs.len());
}
