//! Runs `bareverbs bench` and Debian's `ucx_perftest` by turns, and prints medians and ratios.
//!
//!     cargo bench -p bareverbs-benches --bench ucx [-- [SECONDS] [TEST]...]
//!
//! The cache-line time is taken before and after every run. Runs are compared only with runs at the same
//! placement of the two CPUs, and one during which the placement changed is set aside.

use std::error::Error;
use std::net::TcpListener;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use bareverbs_benches::cache_line::{allowed_cpus, crossing_ns};
use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const DEFAULT_SECONDS: u64 = 60;
/// Cache-line times that spread less than this are all one placement.
const PLACEMENT_SPREAD: f64 = 1.7;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Figure {
    Latency,
    MessageRate,
    Bandwidth,
}

struct Case {
    test: &'static str,
    ucx_test: &'static str,
    size: u32,
    /// Both programs send this many messages, which take about a tenth of a second.
    iters: u32,
    figure: Figure,
}

const CASES: [Case; 3] = [
    Case { test: "send-lat", ucx_test: "tag_lat", size: 8, iters: 100_000, figure: Figure::Latency },
    Case { test: "send-bw", ucx_test: "tag_bw", size: 8, iters: 1_000_000, figure: Figure::MessageRate },
    Case { test: "write-bw", ucx_test: "tag_bw", size: 1 << 20, iters: 1000, figure: Figure::Bandwidth },
];

impl Case {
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
    ours: bool,
    figure: f64,
    /// Before and after.
    crossing_ns: [f64; 2],
}

fn main() -> ExitCode {
    // `cargo test --all-targets` runs this too, but only `cargo bench` passes --bench.
    if !env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    compare()
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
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
    Command::new("ucx_perftest")
        .arg("-h")
        .output()
        .map_err(|_| "ucx_perftest is missing; install ucx-utils")?;
    let bareverbs = build_command()?;

    let (started, mut runs) = (Instant::now(), Vec::new());
    for round in 0.. {
        for case in &cases {
            // Neither program always runs second.
            for ours in [round % 2 == 0, round % 2 != 0] {
                let before = crossing_ns(cpus);
                let figure = if ours { run_bareverbs(&bareverbs, case, cpus)? } else { run_ucx(case, cpus)? };
                runs.push(Run { test: case.test, ours, figure, crossing_ns: [before, crossing_ns(cpus)] });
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

/// Builds the command for release, and returns its path.
fn build_command() -> Result<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "-p", "bareverbs-cli", "--message-format=json-render-diagnostics"]);
    let messages = stdout_of(cargo.stderr(Stdio::inherit()))?;
    let executable =
        |line| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.to_owned());
    Ok(messages.lines().find_map(executable).ok_or("cargo built no executable")?)
}

fn run_bareverbs(program: &str, case: &Case, [client, server]: [usize; 2]) -> Result<f64> {
    let Case { test, size, iters, .. } = case;
    let arguments =
        format!("bench {test} --device sim --size {size} --iters {iters} --cpus {client},{server} --json");
    let report: Value = serde_json::from_str(&stdout_of(Command::new(program).args(arguments.split(' ')))?)?;
    let number = |key| report[key].as_f64().ok_or_else(|| format!("no {key} in {report}"));
    Ok(case.figure(number("p50_ns")?, number("msgs_per_s")?))
}

fn run_ucx(case: &Case, [client_cpu, server_cpu]: [usize; 2]) -> Result<f64> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let perftest = |arguments: String| {
        let mut command = Command::new("ucx_perftest");
        command.env("UCX_TLS", "posix,cma,self").args(format!("-p {port} {arguments}").split(' '));
        command
    };
    let Case { ucx_test, size, iters, .. } = case;
    let warm_up = iters / 10;
    let mut client =
        perftest(format!("-c {client_cpu} -t {ucx_test} -s {size} -n {iters} -w {warm_up} -f -v 127.0.0.1"));
    let mut server = perftest(format!("-c {server_cpu}")).stdout(Stdio::null()).spawn()?;
    let table = await_listener(port).and_then(|()| stdout_of(&mut client));
    if table.is_err() {
        server.kill()?;
    }
    server.wait()?;

    let table = table?;
    let mut rows = table.lines().skip_while(|line| !line.starts_with("iterations,"));
    let (names, values) = (rows.next().unwrap_or_default(), rows.last().unwrap_or_default());
    let number = |column| {
        let cell = names.split(',').zip(values.split(',')).find(|(name, _)| *name == column);
        cell.and_then(|(_, value)| value.parse::<f64>().ok()).ok_or_else(|| format!("no {column} in {table}"))
    };
    Ok(case.figure(1000.0 * number("50.0_percentile_lat")?, number("overall_mr")?))
}

/// Looks in the kernel's table, since the server would take a trial connection for its client.
fn await_listener(port: u16) -> Result<()> {
    let (started, listening) = (Instant::now(), format!(":{port:04X} 00000000:0000 0A"));
    while !fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
        if started.elapsed() > PATIENCE {
            return Err("the ucx_perftest server did not start".into());
        }
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

fn print_table(cases: &[&Case], runs: &[Run]) {
    let crossings = || runs.iter().flat_map(|run| run.crossing_ns);
    let (low, high) = (quantile(crossings(), 0.02), quantile(crossings(), 0.98));
    let boundary = (low * high).sqrt();
    let placements = if high / low < PLACEMENT_SPREAD {
        vec![("all", 0.0..f64::INFINITY)]
    } else {
        vec![("near", 0.0..boundary), ("far", boundary..f64::INFINITY)]
    };

    println!("test         size  placement  cache line     runs        bareverbs              UCX  ratio");
    let mut compared = 0;
    for case in cases {
        for (placement, range) in &placements {
            let here = || {
                runs.iter().filter(|run| {
                    run.test == case.test && run.crossing_ns.iter().all(|ns| range.contains(ns))
                })
            };
            let figures = |ours| here().filter(move |run| run.ours == ours).map(|run| run.figure);
            let counts = [true, false].map(|ours| figures(ours).count());
            if counts.contains(&0) {
                continue;
            }
            compared += here().count();
            let [ours, theirs] = [true, false].map(|ours| quantile(figures(ours), 0.5));
            let crossing = quantile(here().flat_map(|run| run.crossing_ns), 0.5);
            let (Case { test, size, .. }, unit, [our_runs, their_runs]) = (case, case.unit(), counts);
            println!(
                "{test:<9} {size:>7}  {placement:<9} {crossing:>8.0} ns  {our_runs:>3}/{their_runs:<3} \
                 {ours:>11.2} {unit:<4} {theirs:>11.2} {unit:<4} {:>6.2}",
                ours / theirs
            );
        }
    }
    println!(
        "\nMedians. The ratio is bareverbs over UCX: lower is better for latency, higher for the rates."
    );
    println!(
        "{} of {} runs changed placement or had none to compare with.",
        runs.len() - compared,
        runs.len()
    );
}

fn quantile(values: impl Iterator<Item = f64>, fraction: f64) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let position = fraction * (values.len() - 1) as f64;
    values[position.floor() as usize].midpoint(values[position.ceil() as usize])
}
