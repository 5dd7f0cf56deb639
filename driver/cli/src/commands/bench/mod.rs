//! `bareverbs bench`: its arguments, and which part this process plays.

mod client;
mod control;
mod crew;
mod idle;
mod loops;
mod meter;
mod pattern;
mod peer;
mod plan;
pub mod profile;
mod progress;
mod rails;
mod report;
mod server;
mod side;
mod sweep;
mod units;

use std::time::Duration;

use bareverbs::{Device, DeviceSpec};
use clap::value_parser;

use self::client::Client;
use self::control::Control;
use self::peer::OwnPeer;
use self::plan::{MAX_DEPTH, MAX_QPS, MAX_THREADS, Plan, Test};
use self::report::Printer;
use self::sweep::Values;
use crate::support::distinct::Distinct;
use crate::support::failure::{Failure, Outcome};
use crate::support::tcp;
use crate::support::wire::WireArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The test to run [default: all of them]
    test: Option<Test>,
    /// `sim`, `sim:` with options, or a PCI address [default: $BAREVERBS_DEVICE, or sim]
    #[arg(long, short, value_name = "D")]
    device: Option<DeviceSpec>,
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
    json: bool,
    /// Serve one client, whose options rule, on this TCP address
    #[arg(long, value_name = "ADDR", value_parser = tcp::parse_address, conflicts_with = "connect")]
    listen: Option<String>,
    /// Run against the `bench --listen` at this TCP address
    #[arg(long, value_name = "ADDR", value_parser = tcp::parse_address)]
    connect: Option<String>,
    /// Messages in flight in a bandwidth test; several, as 1,16 or 1..64 [default: 256, fewer for large messages]
    #[arg(long, value_name = "N", value_parser = Values::counts::<MAX_DEPTH>)]
    depth: Option<Values>,
    /// Messages to a doorbell in a bandwidth test; several, as 1,16 or 1..64 [default: a quarter of the depth]
    #[arg(long, value_name = "N", value_parser = Values::counts::<MAX_DEPTH>)]
    batch: Option<Values>,
    /// Queue pairs on each thread; several likewise [default: 1]
    #[arg(long, value_name = "N", value_parser = Values::counts::<MAX_QPS>)]
    qps: Option<Values>,
    /// Threads on each side; several likewise [default: 1]
    #[arg(long, value_name = "N", value_parser = Values::counts::<MAX_THREADS>)]
    threads: Option<Values>,
    /// Pin the client to CPU A and the server to CPU B; further threads take the CPUs that follow
    #[arg(long, value_name = "A,B", value_parser = units::parse_cpus)]
    cpus: Option<[usize; 2]>,
    /// Run the send tests through a bond: of N rails on `sim`, or of the rails in a TOML file
    #[arg(long, value_name = "N|FILE", conflicts_with_all = ["depth", "batch", "qps", "threads"])]
    rails: Option<String>,
    #[command(flatten)]
    wire: WireArgs,
    /// Give this message the wrong contents, to show that --verify notices
    #[arg(long, hide = true, requires = "verify", value_parser = value_parser!(u64).range(1..))]
    corrupt: Option<u64>,
    /// Be the peer of the `bench` at the other end of stdin
    #[arg(long, hide = true)]
    own_peer: bool,
}

impl Args {
    fn device(&self) -> Outcome<DeviceSpec> {
        self.device
            .clone()
            .map_or_else(DeviceSpec::from_env, Ok)
            .map_err(Failure::usage)
            .and_then(on_real_time)
    }
}

fn on_real_time(spec: DeviceSpec) -> Outcome<DeviceSpec> {
    if spec.has_option("virtual") {
        return Err(Failure::usage(
            "a `virtual` function reaches no other process, and cannot be timed; leave it out",
        ));
    }
    Ok(spec)
}

pub fn run(args: &Args) -> Outcome {
    if let Some(rails) = &args.rails {
        return rails::run(args, rails, &args.device()?);
    }
    with_peer(args, Distinct::new(), |client, plans, printer| {
        plans.iter().try_for_each(|plan| printer.print(plan, &client.run(plan, &())?.0))
    })
}

/// Plays the part that `args` gives this process. If that is the client's, `tests` runs them.
fn with_peer(
    args: &Args,
    mut files: Distinct,
    tests: impl FnOnce(&mut Client<'_>, &[Plan], &mut Printer) -> Outcome,
) -> Outcome {
    if args.rails.is_some() {
        return Err(Failure::usage("only `bench` takes --rails"));
    }
    let spec = args.device()?;
    if args.own_peer {
        return peer::serve_parent(&spec);
    }
    let spec = args.wire.apply(spec)?;
    files.add_device(&spec.to_string())?;
    if args.wire.is_given()
        && args.listen.is_none()
        && args.connect.is_none()
        && peer::names_one_function(&spec)
    {
        return Err(Failure::usage(
            "a function with a fixed address is its own peer, so no frame would meet --faults or --pcap; use --listen and --connect",
        ));
    }
    let plans = plan::from_args(args)?;
    let domain = Device::open(&spec)?.protection_domain()?;
    let mut printer = Printer::new(&spec, args.json);

    if let Some(address) = &args.listen {
        server::serve(&domain, Control::listen(address)?, |plan, report| printer.print(plan, report))?;
    } else if let Some(address) = &args.connect {
        Client::drive(&domain, Control::connect(address)?, |client| tests(client, &plans, &mut printer))?;
    } else {
        let (peer, control) = OwnPeer::start(&domain, &spec)?;
        peer.finish(Client::drive(&domain, control, |client| tests(client, &plans, &mut printer)))?;
    }
    printer.verdict()
}
