//! `bareverbs bench`: its arguments, and which part this process plays.

mod client;
mod control;
mod idle;
mod loops;
mod meter;
mod pattern;
mod peer;
mod plan;
mod progress;
mod report;
mod server;
mod side;
mod units;

use std::time::Duration;

use bareverbs::{Device, DeviceSpec};
use clap::value_parser;

use self::control::Control;
use self::peer::OwnPeer;
use self::plan::{MAX_DEPTH, Test};
use self::report::Printer;
use crate::failure::{Failure, Outcome};
use crate::tcp;

#[derive(clap::Args)]
pub struct Args {
    /// The test to run [default: all of them]
    test: Option<Test>,
    /// `sim`, `sim:` with options, or a PCI address [default: $BAREVERBS_DEVICE, or sim]
    #[arg(long, short, value_name = "D")]
    device: Option<DeviceSpec>,
    /// Bytes in a message, such as 4096, 4k or 1MiB [default: 8 for latency, 64KiB for bandwidth]
    #[arg(long, short, value_name = "N", value_parser = units::parse_size)]
    size: Option<usize>,
    /// Stop after this many messages
    #[arg(long, short = 'n', value_name = "N", value_parser = value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// Stop after this long [default: 1 for one test, 0.5 for each of all, no limit with --iters]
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
    /// Messages in flight in a bandwidth test [default: 256, fewer for large messages]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_DEPTH)))]
    depth: Option<u32>,
    /// Messages to a doorbell in a bandwidth test [default: a quarter of the depth]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_DEPTH)))]
    batch: Option<u32>,
    /// Pin the client to CPU A and the server to CPU B
    #[arg(long, value_name = "A,B", value_parser = units::parse_cpus)]
    cpus: Option<[usize; 2]>,
    /// Give this message the wrong contents, to show that --verify notices
    #[arg(long, hide = true, requires = "verify", value_parser = value_parser!(u64).range(1..))]
    corrupt: Option<u64>,
    /// Be the peer of the `bench` at the other end of stdin
    #[arg(long, hide = true)]
    own_peer: bool,
}

pub fn run(args: &Args) -> Outcome {
    let spec = match &args.device {
        Some(spec) => spec.clone(),
        None => DeviceSpec::from_env().map_err(Failure::usage)?,
    };
    if args.own_peer {
        return peer::serve_parent(&spec);
    }
    let plans = plan::from_args(args)?;
    let domain = Device::open(&spec)?.protection_domain()?;
    let mut printer = Printer::new(&spec, args.json);

    if let Some(address) = &args.listen {
        server::serve(&domain, Control::listen(address)?, |report| printer.print(report))?;
    } else if let Some(address) = &args.connect {
        client::drive(&domain, Control::connect(address)?, &plans, &mut printer)?;
    } else {
        let (peer, control) = OwnPeer::start(&domain, &spec)?;
        peer.finish(client::drive(&domain, control, &plans, &mut printer))?;
    }
    printer.verdict()
}
