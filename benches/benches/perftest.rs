//! Runs `bareverbs bench`, and Debian's perftest under `bareverbs run`, by turns. They should be within 1.3x.
//!
//!     cargo bench -p bareverbs-benches --bench perftest [-- [SECONDS] [TEST]...]

use std::process::{Command, ExitCode};

use bareverbs_benches::command::{Bareverbs, Result, main_of};
use bareverbs_benches::pair::{free_port, run_pair};
use bareverbs_benches::turns::{Case, Figure, Peer, compare};

const TOOL: (&str, &str) = ("ib_send_lat", "perftest");
/// With the depth, the batches, the inlining and the signalling that `bareverbs bench` has for small messages.
const ALIKE: Peer = Peer {
    name: "perftest, alike",
    tool: TOOL,
    run: |bareverbs, case, cpus| {
        let options = if case.figure == Figure::Latency { "-t 128 -Q 64" } else { "-t 256 -l 64 -Q 64 -I 8" };
        run_perftest(bareverbs, case, cpus, options)
    },
};
const DEFAULTS: Peer = Peer {
    name: "perftest",
    tool: TOOL,
    run: |bareverbs, case, cpus| run_perftest(bareverbs, case, cpus, ""),
};

const CASES: [Case; 3] = [
    Case { test: "send-lat", size: 8, iters: 100_000, figure: Figure::Latency, peers: &[DEFAULTS, ALIKE] },
    Case { test: "write-bw", size: 8, iters: 1_024_000, figure: Figure::MessageRate, peers: &[ALIKE] },
    Case { test: "write-bw", size: 1 << 16, iters: 16_000, figure: Figure::Bandwidth, peers: &[DEFAULTS] },
];

fn main() -> ExitCode {
    main_of(|| compare(&CASES))
}

fn run_perftest(
    bareverbs: &Bareverbs,
    case: &Case,
    [client_cpu, server_cpu]: [usize; 2],
    options: &str,
) -> Result<f64> {
    let (Case { size, iters, .. }, port) = (case, free_port()?);
    let test = if case.figure == Figure::Latency { "ib_send_lat" } else { "ib_write_bw --noPeak" };
    let perftest = |cpu: usize| {
        let mut command = Command::new(bareverbs.path());
        let arguments = format!(
            "run --device sim -- taskset -c {cpu} {test} {options} -F -s {size} -n {iters} -p {port}"
        );
        command.args(arguments.split_whitespace());
        command
    };
    let table = run_pair(&mut perftest(server_cpu), perftest(client_cpu).arg("127.0.0.1"), port)?;
    // The fifth column is the median in microseconds, or millions of messages a second.
    let row = table.lines().skip_while(|line| !line.contains("#bytes")).nth(1).unwrap_or_default();
    let number = row.split_whitespace().nth(4).and_then(|cell| cell.parse::<f64>().ok());
    let number = number.ok_or_else(|| format!("no result in {table}"))?;
    Ok(case.figure(number * 1e3, number * 1e6))
}
