//! `bareverbs doctor`: runs the checks and prints each problem with its remedy.

mod card;
mod machine;

use std::path::PathBuf;

use bareverbs::host::{Host, PciAddress, PciFunction};
use serde::Serialize;

use crate::support::failure::{Failure, Outcome};
use crate::support::output;

#[derive(clap::Args)]
pub struct Args {
    /// Check only this function, and fail unless it is ready to open
    #[arg(value_name = "ADDR")]
    address: Option<PciAddress>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Look at the /sys, /proc and /dev under this directory in place of the machine's own
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = crate::commands::devices::sysroot)]
    sysroot: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// It works, but not as well as it could; or it concerns a function that nobody has asked for.
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    device: Option<String>,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, device: None, status: Status::Ok, detail: detail.into(), remedy: None }
    }

    fn problem(
        check: &'static str,
        status: Status,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { status, remedy: Some(remedy.into()), ..Self::ok(check, detail) }
    }

    fn print(&self) -> Outcome {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Warn => "warn",
            Status::Fail => "FAIL",
        };
        let device = self.device.as_ref().map_or_else(String::new, |device| format!("{device}: "));
        output::line(format_args!("{status:<5} {:<12} {device}{}", self.check, self.detail))?;
        self.remedy.iter().try_for_each(|remedy| output::line(format_args!("{:<18} remedy: {remedy}", "")))
    }
}

pub fn run(args: &Args) -> Outcome {
    let host = Host::at(&args.sysroot);
    let functions = match args.address {
        Some(address) => vec![host.connectx(address)?],
        None => host.connectx_functions()?,
    };
    // A function that stays with the kernel, as the PF of a bound VF does, is nobody's problem.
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
    }
    for function in &functions {
        let device = Some(function.address().to_string());
        let checks = card::check(&host, function, severity(is_wanted(function)))?;
        findings.extend(checks.into_iter().map(|finding| Finding { device: device.clone(), ..finding }));
    }

    findings
        .iter()
        .try_for_each(|finding| if args.json { output::json(finding) } else { finding.print() })?;
    match findings.iter().filter(|finding| finding.status == Status::Fail).count() {
        0 => Ok(()),
        failed => Err(Failure::new(format!("{failed} of {} checks failed", findings.len()))),
    }
}
