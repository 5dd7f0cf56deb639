//! `bareverbs doctor`: runs the checks and prints each problem with its remedy.

mod card;
mod finding;
mod machine;

use std::path::PathBuf;

use bareverbs::host::{Host, PciAddress, PciFunction};

use self::finding::{Finding, Status};
use crate::support::failure::{Failure, Outcome};
use crate::support::{host, output};

#[derive(clap::Args)]
pub struct Args {
    /// Check only this function, and fail unless it is ready to open
    #[arg(value_name = "ADDR")]
    address: Option<PciAddress>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Look at the /sys, /proc and /dev under this directory in place of the machine's own
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = host::parse_sysroot)]
    sysroot: PathBuf,
}

pub fn run(args: &Args) -> Outcome {
    let host = Host::at(&args.sysroot);
    let functions = match args.address {
        Some(address) => vec![host.connectx(address)?],
        None => host.connectx_functions()?,
    };
    // A function that stays with the kernel, as the PF of a bound VF does, only gets warnings.
    let is_wanted = |function: &PciFunction| args.address.is_some() || function.is_bound_to_vfio();
    let severity = |wanted| if wanted { Status::Fail } else { Status::Warn };

    let mut findings = vec![machine::sim(severity(functions.is_empty())), machine::fork(&host)];
    // It tries this process, and so says nothing about another root.
    if args.sysroot.as_os_str() == "/" {
        findings.push(machine::cache());
    }
    findings.extend(machine::default_device(&host));
    if functions.is_empty() {
        findings
            .push(Finding::ok("card", "no ConnectX here; `sim` needs no IOMMU, locked memory or huge pages"));
    } else {
        let severity = severity(functions.iter().any(is_wanted));
        findings.extend([
            machine::vfio(&host, severity),
            machine::memlock(&host, severity),
            machine::huge_pages(&host),
        ]);
        findings.extend(machine::interrupt_remapping(&host, severity));
    }
    for function in &functions {
        let checks = card::check(&host, function, severity(is_wanted(function)))?;
        for mut finding in checks {
            finding.device = Some(function.address().to_string());
            findings.push(finding);
        }
    }

    findings
        .iter()
        .try_for_each(|finding| if args.json { output::json(finding) } else { finding.print() })?;
    match findings.iter().filter(|finding| finding.status == Status::Fail).count() {
        0 => Ok(()),
        failed => Err(Failure::new(format!("{failed} of {} checks failed", findings.len()))),
    }
}
