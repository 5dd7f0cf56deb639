//! nicsim's table: `bareverbs bench` against UCX over shared memory, and each of nicsim's costlier set-ups against
//! its plainest. The sides run by turns.
//!
//!     cargo bench -p bareverbs-benches --bench ucx [-- [SECONDS] [ROW]...]
//!
//! A row is named as in the table, such as `send-lat/8`, or by its first part. `BAREVERBS_COMMAND` names the build to
//! measure, and the first `ucx_perftest` on the path is the peer.

use std::process::{Command, ExitCode};

use bareverbs_benches::command::{Bareverbs, Result, main_of, stdout_of};
use bareverbs_benches::pair::{free_port, run_pair};
use bareverbs_benches::turns::Figure::{Bandwidth, Latency, MessageRate};
use bareverbs_benches::turns::{BENCH, Case, Figure, Program, Side, compare};

const UCX: Program = Program {
    tool: Some(("ucx_perftest", "ucx-utils")),
    run: |_, case, options, cpus| {
        run_ucx(case, options, cpus, || {
            let mut command = Command::new("ucx_perftest");
            command.env("UCX_TLS", "posix,cma,self");
            command
        })
    },
};
const UCX_UNDER_RUN: Program = Program {
    run: |bareverbs, case, options, cpus| {
        run_ucx(case, options, cpus, || {
            let mut command = Command::new(bareverbs.path());
            command.env_remove("UCX_TLS").args(["run", "--device", "sim", "--", "ucx_perftest"]);
            command
        })
    },
    ..UCX
};
const LIBFABRIC: Program = Program { tool: Some(("fi_pingpong", "libfabric-bin")), run: run_libfabric };

const fn bench(name: &'static str, options: &'static str, work: &'static str) -> Side {
    Side { name, program: BENCH, options, work }
}

const fn ucx(name: &'static str, options: &'static str, work: &'static str) -> Side {
    Side { name, program: UCX, options, work }
}

const fn case(
    name: &'static str,
    (size, iters, figure): (u32, u32, Figure),
    ours: Side,
    peers: &'static [Side],
) -> Case {
    Case { name, size, iters, figure, ours, peers }
}

const TAG_LAT: Side = ucx(
    "UCX tag_lat",
    "-t tag_lat",
    "ping-pong of tagged sends, copied into shared memory and out; no acknowledgement",
);
const TAG_BW: Side = ucx(
    "UCX tag_bw",
    "-t tag_bw",
    "tagged sends one at a time, copied into shared memory and out; one buffer a side",
);
const TAG_BW_LARGE: Side =
    Side { work: "two-sided: a rendezvous, then one copy by the receiver with process_vm_readv", ..TAG_BW };
const PUT_BW: Side = ucx(
    "UCX ucp_put_bw",
    "-t ucp_put_bw",
    "one memcpy by the client into memory that both map; the server does nothing",
);
const GET: Side = ucx(
    "UCX ucp_get",
    "-t ucp_get",
    "one memcpy by the client out of memory that both map; the server does nothing",
);
const FI_PINGPONG: Side = Side {
    name: "libfabric shm",
    program: LIBFABRIC,
    options: "-p shm -e rdm",
    work: "ping-pong; the mean, not the median",
};
const ONE_PAIR: Side =
    bench("one queue pair", "send-bw --depth 16", "inline sends, 4 to a doorbell, 16 in flight");

const CASES: [Case; 13] = [
    case(
        "send-lat/8",
        (8, 100_000, Latency),
        bench("bench", "send-lat", "ping-pong of inline RC sends into posted receives; 1 in 16 is signalled"),
        &[TAG_LAT, FI_PINGPONG],
    ),
    case(
        "send-lat/256",
        (256, 100_000, Latency),
        bench(
            "bench",
            "send-lat",
            "ping-pong of RC sends, copied into the ring and out; 1 in 16 is signalled",
        ),
        &[TAG_LAT],
    ),
    case(
        "send-lat/4k",
        (4096, 40_000, Latency),
        bench(
            "bench",
            "send-lat",
            "ping-pong of RC sends, copied into the ring and out; 1 in 4 is signalled",
        ),
        &[TAG_LAT],
    ),
    case(
        "send-bw/8",
        (8, 1_000_000, MessageRate),
        bench(
            "bench",
            "send-bw --batch 1",
            "inline RC sends, a doorbell each; 256 in flight, 1 in 64 signalled",
        ),
        &[TAG_BW],
    ),
    case(
        "send-bw/4k",
        (4096, 200_000, Bandwidth),
        bench(
            "bench",
            "send-bw --batch 1",
            "RC sends, a doorbell each, copied into the ring and out; 128 buffers in flight, 1 in 32 signalled",
        ),
        &[TAG_BW],
    ),
    case(
        "write-bw/1M",
        (1 << 20, 1000, Bandwidth),
        bench(
            "bench",
            "write-bw",
            "RDMA writes in 4 KiB packets: the client copies into the ring, the server out",
        ),
        &[TAG_BW_LARGE, PUT_BW],
    ),
    case(
        "read-bw/1M",
        (1 << 20, 1000, Bandwidth),
        bench(
            "bench",
            "read-bw",
            "RDMA reads in 4 KiB packets: the server copies into the ring, the client out",
        ),
        &[TAG_BW_LARGE, GET],
    ),
    case(
        "run/lat",
        (8, 100_000, Latency),
        Side {
            name: "under run",
            program: UCX_UNDER_RUN,
            work: "the same program, on rc_verbs and nicsim",
            ..TAG_LAT
        },
        &[TAG_LAT],
    ),
    case(
        "run/rate",
        (8, 500_000, MessageRate),
        Side {
            name: "under run",
            program: UCX_UNDER_RUN,
            work: "the same program, on rc_verbs and nicsim",
            ..TAG_BW
        },
        &[TAG_BW],
    ),
    case(
        "qps/own-cq",
        (8, 1_000_000, MessageRate),
        bench(
            "1,024 queue pairs",
            "send-bw --depth 16 --qps 1024",
            "the same on each in turn, with 16 in flight on each; each side polls 1,024 completion queues",
        ),
        &[ONE_PAIR],
    ),
    case(
        "qps/shared-cq",
        (8, 1_000_000, MessageRate),
        bench(
            "1,024 queue pairs",
            "send-bw --total-depth 16 --qps 1024 --shared-cq",
            "the same on each in turn, with 16 in flight in all; each side polls one completion queue",
        ),
        &[ONE_PAIR],
    ),
    case(
        "bond/1M",
        (1 << 20, 1000, Bandwidth),
        bench(
            "two rails",
            "send-bw --rails 2",
            "one buffer, posted 64 deep and so registered once, that the receiver pulls by RDMA reads on two devices",
        ),
        &[bench("one queue pair", "send-bw", "RC sends from registered buffers into posted receives")],
    ),
    case(
        "strict/64k",
        (1 << 16, 16_000, Bandwidth),
        bench(
            "sim:strict",
            "write-bw --device sim:strict",
            "RDMA writes, moved by each device's own thread after delays",
        ),
        &[bench("sim", "write-bw", "the same writes, moved inside the program's posts and polls")],
    ),
];

fn main() -> ExitCode {
    main_of(|| {
        let compared = compare(&CASES);
        if let Ok(version) = stdout_of(Command::new("ucx_info").arg("-v")) {
            println!("\nUCX: {}", version.lines().next().unwrap_or_default().trim_start_matches("# "));
        }
        compared
    })
}

fn run_ucx(
    case: &Case,
    options: &str,
    [client_cpu, server_cpu]: [usize; 2],
    command: impl Fn() -> Command,
) -> Result<f64> {
    let port = free_port()?;
    let perftest = |arguments: String| {
        let mut command = command();
        command.args(format!("-p {port} {arguments}").split(' '));
        command
    };
    let Case { size, iters, .. } = case;
    let warm_up = iters / 10;
    let mut client =
        perftest(format!("-c {client_cpu} {options} -s {size} -n {iters} -w {warm_up} -f -v 127.0.0.1"));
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
    options: &str,
    [client_cpu, server_cpu]: [usize; 2],
) -> Result<f64> {
    let port = free_port()?;
    let pingpong = |cpu: usize, role: String| {
        let mut command = Command::new("taskset");
        command.args(format!("-c {cpu} fi_pingpong {options} -S {size} -I {iters} {role}").split(' '));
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
