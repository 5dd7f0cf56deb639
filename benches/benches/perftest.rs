//! Runs Debian's perftest under `bareverbs run`, and `bareverbs bench`, by turns.
//!
//!     cargo bench -p bareverbs-benches --bench perftest [-- [SECONDS] [ROW]...]

use std::process::{Command, ExitCode};

use bareverbs_benches::command::{Bareverbs, Result, main_of};
use bareverbs_benches::pair::{free_port, run_pair};
use bareverbs_benches::turns::{BENCH, Case, Figure, Program, Side, compare};

const PERFTEST: Program = Program { tool: Some(("ib_send_lat", "perftest")), run: run_perftest };

const fn perftest(options: &'static str, work: &'static str) -> Side {
    Side { name: "perftest", program: PERFTEST, options, work }
}

const fn bench(options: &'static str, work: &'static str) -> Side {
    Side { name: "bench", program: BENCH, options, work }
}

const LATENCY: Case = Case {
    name: "send-lat/alike",
    size: 8,
    iters: 100_000,
    figure: Figure::Latency,
    ours: perftest("ib_send_lat -t 128 -Q 64", "ping-pong of sends; 1 in 64 is signalled"),
    peers: &[bench("send-lat", "ping-pong of inline sends; 1 in 16 is signalled")],
};
const CASES: [Case; 4] = [
    LATENCY,
    Case {
        name: "send-lat/plain",
        ours: perftest("ib_send_lat", "ping-pong of sends; it waits for each acknowledgement"),
        ..LATENCY
    },
    Case {
        name: "write-bw/8",
        size: 8,
        iters: 1_024_000,
        figure: Figure::MessageRate,
        ours: perftest("ib_write_bw --noPeak -t 256 -l 64 -Q 64 -I 8", "inline writes, 64 to a doorbell"),
        peers: &[bench("write-bw", "the same")],
    },
    Case {
        name: "write-bw/64k",
        size: 1 << 16,
        iters: 16_000,
        figure: Figure::Bandwidth,
        ours: perftest("ib_write_bw --noPeak", "writes from one buffer, a doorbell each"),
        peers: &[bench("write-bw", "writes from 8 buffers, 2 to a doorbell")],
    },
];

fn main() -> ExitCode {
    main_of(|| compare(&CASES))
}

fn run_perftest(
    bareverbs: &Bareverbs,
    case: &Case,
    options: &str,
    [client_cpu, server_cpu]: [usize; 2],
) -> Result<f64> {
    let (Case { size, iters, .. }, port) = (case, free_port()?);
    let perftest = |cpu: usize| {
        let mut command = Command::new(bareverbs.path());
        let arguments =
            format!("run --device sim -- taskset -c {cpu} {options} -F -s {size} -n {iters} -p {port}");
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
