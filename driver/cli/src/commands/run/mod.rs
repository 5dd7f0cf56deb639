//! `bareverbs run`: prepares the environment, and then becomes the program.
//!
//! No process stands between the caller and the program, so signals, the terminal and the exit code need no help.

mod devices;
mod files;
mod launch;
mod library;
mod middleware;
mod program;
mod store;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use bareverbs::DeviceSpec;
use clap::ValueHint;

use crate::support::distinct::{Distinct, Role};
use crate::support::failure::Outcome;
use crate::support::{logging, variables};

const AFTER_HELP: &str = "The program replaces this command, so its exit code is the command's. That is 126 if it \
    cannot be run, and 127 if it is not found. The options also reach the processes that it starts.";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// `sim`, `sim:` with options, or a PCI address; repeat it for bv1, bv2 and so on [default: $BAREVERBS_DEVICE, or sim]
    #[arg(long = "device", value_name = "D")]
    devices: Vec<DeviceSpec>,
    /// Inject the faults in this file, in every simulated device
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
    /// Capture the frames of every simulated device in this file
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Write a profile: a page if the name ends in .html, a table if in .txt, and otherwise JSON
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Fork as stock libibverbs does before Linux 5.9, to reproduce its bugs
    #[arg(long)]
    legacy_fork: bool,
    /// Let rdma_cm wait without limit for a peer's answer, as when that is at a breakpoint
    #[arg(long)]
    wait_for_stopped: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(args: &Args, verbosity: u8) -> Outcome {
    let (name, arguments) = args.command.split_first().expect("clap requires a program");
    let mut command = Command::new(name);
    command.args(arguments);

    // Files are emptied last, once nothing else can go wrong.
    let devices = devices::Devices::of(args)?;
    let program = program::find(name)?;
    library::preload(&mut command)?;
    let mut files = Distinct::new();
    files.add(Role::Input, "the program", &program)?;
    devices.add_files(&mut files)?;
    if let Some(profile) = args.profile.clone().or(env::var_os(variables::PROFILE).map(PathBuf::from)) {
        files.add(Role::Output, "the profile", &profile)?;
    }
    let profile = args.profile.as_deref().map(files::Profile::open).transpose()?;
    devices.check()?;
    devices.export(&mut command);
    if let Some(profile) = profile {
        command.env(variables::PROFILE, profile.start()?);
    }
    middleware::set_defaults(&mut command, devices.count());
    if verbosity > 0 {
        command.env(logging::VARIABLE, logging::level(verbosity).to_string());
    }
    if args.legacy_fork {
        command.env(variables::LEGACY_FORK, "1");
    }
    if let Some(reason) = program::escapes_preload(&program) {
        tracing::warn!(target: "bareverbs::run", "{} {reason}, so it will not see bareverbs' devices", program.display());
    }
    Err(program::failure(name, &launch::replace_this_process(command)))
}
