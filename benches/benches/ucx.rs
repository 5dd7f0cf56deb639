//! Runs `bareverbs bench` and Debian's `ucx_perftest` and `fi_pingpong` by turns, and prints medians and ratios.
//!
//!     cargo bench -p bareverbs-benches --bench ucx [-- [SECONDS] [TEST]...]

use std::process::{Command, ExitCode};

use bareverbs_benches::command::{Bareverbs, Result, main_of};
use bareverbs_benches::pair::{free_port, run_pair};
use bareverbs_benches::turns::{Case, Figure, Peer, compare};

const UCX: Peer = Peer { name: "UCX", tool: ("ucx_perftest", "ucx-utils"), run: run_ucx };
const LIBFABRIC: Peer =
    Peer { name: "libfabric shm", tool: ("fi_pingpong", "libfabric-bin"), run: run_libfabric };

const CASES: [Case; 3] = [
    Case { test: "send-lat", size: 8, iters: 100_000, figure: Figure::Latency, peers: &[UCX, LIBFABRIC] },
    Case { test: "send-bw", size: 8, iters: 1_000_000, figure: Figure::MessageRate, peers: &[UCX] },
    Case { test: "write-bw", size: 1 << 20, iters: 1000, figure: Figure::Bandwidth, peers: &[UCX] },
];

fn main() -> ExitCode {
    main_of(|| {
        compare(&CASES)?;
        println!("A libfabric run gives its mean latency, and the others their median.");
        Ok(())
    })
}

fn run_ucx(_: &Bareverbs, case: &Case, [client_cpu, server_cpu]: [usize; 2]) -> Result<f64> {
    let port = free_port()?;
    let perftest = |arguments: String| {
        let mut command = Command::new("ucx_perftest");
        command.env("UCX_TLS", "posix,cma,self").args(format!("-p {port} {arguments}").split(' '));
        command
    };
    let Case { size, iters, .. } = case;
    let ucx_test = if case.figure == Figure::Latency { "tag_lat" } else { "tag_bw" };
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
fn run_libfabric(
    _: &Bareverbs,
    Case { size, iters, .. }: &Case,
    [client_cpu, server_cpu]: [usize; 2],
) -> Result<f64> {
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
