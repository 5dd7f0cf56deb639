//! `bareverbs selftest`: the conformance checks on one device, or the path between two hosts.

use std::net::TcpStream;

use bareverbs::{Device, DeviceSpec};
use bareverbs_conformance::{CASE_GROUPS, GROUPS, Group, Rig, Verdict, await_link, path};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
use serde_json::json;

use crate::support::distinct::Distinct;
use crate::support::failure::{Failure, Outcome};
use crate::support::{output, tcp};

#[derive(clap::Args)]
pub struct Args {
    /// The groups of checks to run [default: all but fork and cache]
    #[arg(
        value_name = "GROUP",
        value_parser = PossibleValuesParser::new(group_names()),
        ignore_case = true,
        conflicts_with_all = ["listen", "connect"],
    )]
    groups: Vec<String>,
    /// `sim`, `sim:` with options, or a PCI address [default: $BAREVERBS_DEVICE, or sim]
    #[arg(long, short, value_name = "D")]
    device: Option<DeviceSpec>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Of fork and cache, run only the cases that have these numbers
    #[arg(long = "case", value_name = "N", value_delimiter = ',', value_parser = value_parser!(u8).range(1..=19), requires = "groups")]
    cases: Vec<u8>,
    /// Divide the repeat counts of fork and cache by this, for a slow machine
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    divide_repeats: u32,
    /// Wait at this TCP address for `selftest --connect`, and check the path between the two
    #[arg(long, value_name = "ADDR", value_parser = tcp::parse_address, conflicts_with = "connect")]
    listen: Option<String>,
    /// Check the path to the `selftest --listen` at this TCP address
    #[arg(long, value_name = "ADDR", value_parser = tcp::parse_address)]
    connect: Option<String>,
}

fn group_names() -> impl Iterator<Item = &'static str> {
    GROUPS.iter().map(|group| group.name).chain(CASE_GROUPS.iter().map(|group| group.name))
}

impl Args {
    fn names<C>(&self, group: &Group<C>) -> bool {
        self.groups.iter().any(|name| name.eq_ignore_ascii_case(group.name))
    }

    /// The checks make the device refuse requests on purpose; the steps along a path do not.
    pub fn provokes_errors(&self) -> bool {
        self.listen.is_none() && self.connect.is_none()
    }
}

pub fn run(args: &Args) -> Outcome {
    let spec = args.device.clone().map_or_else(DeviceSpec::from_env, Ok).map_err(Failure::usage)?;
    Distinct::new().add_device(&spec.to_string())?;
    let mut report = Report { json: args.json, ..Report::default() };
    report.facts(&host_facts(&spec))?;
    if let Some(device) = report.attempt("open", "bring-up", open(&spec).map_err(Failure::from))? {
        report.facts(&device_facts(&device)?)?;
        let stream = match (&args.listen, &args.connect) {
            (Some(address), _) => Some(tcp::listen(address).and_then(|listener| Ok(listener.accept()?.0))),
            (_, Some(address)) => Some(tcp::connect(address, "selftest")),
            _ => None,
        };
        match stream {
            Some(stream) => check_path(&device, stream, &mut report)?,
            None => check_device(&device, args, &mut report)?,
        }
        drop(device);
        run_cases(&spec, args, &mut report)?;
    }
    report.finish()
}

fn open(spec: &DeviceSpec) -> bareverbs::Result<Device> {
    let device = Device::open(spec)?;
    await_link(&device).map(|()| device)
}

fn host_facts(spec: &DeviceSpec) -> Vec<(&'static str, String)> {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_else(|_| "unknown".into());
    vec![
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("kernel", format!("{} {}", kernel.trim(), std::env::consts::ARCH)),
        ("device", spec.to_string()),
    ]
}

fn device_facts(device: &Device) -> Outcome<Vec<(&'static str, String)>> {
    let port = device.port()?;
    let state = if port.active { "active" } else { "down" };
    Ok(vec![
        ("model", device.info().model.name().into()),
        ("firmware", device.info().firmware.to_string()),
        (
            "port",
            format!("{}, {state}, MTU {}, GID {}, LID {}", port.link_layer, port.mtu, port.gid, port.lid),
        ),
    ])
}

fn check_device(device: &Device, args: &Args, report: &mut Report) -> Outcome {
    let chosen = |group: &&Group| args.groups.is_empty() || args.names(group);
    if !GROUPS.iter().any(|group| chosen(&group)) {
        return Ok(());
    }
    let mut rigs = vec![("loopback", Rig::loopback(device)?)];
    // A card has one owner, but another simulated function is there for the asking.
    if device.spec().pci_address().is_none() {
        let second = open(device.spec()).and_then(|second| Rig::between(device, &second));
        match second {
            Ok(rig) => rigs.push(("two functions", rig)),
            // Options such as ip= fit only one function.
            Err(error) => {
                report.add("set-up", "open", "a second function", &Verdict::Skipped(error.to_string()))?
            }
        }
    }
    for (over, rig) in &rigs {
        for group in GROUPS.iter().filter(chosen) {
            let failed_before = report.failed;
            for check in group.checks {
                report.add(over, group.name, check.name(), &check.run(rig))?;
            }
            if report.failed > failed_before && (group.name == GROUPS[0].name || device.check().is_err()) {
                return report.note("stopping: the remaining checks would only repeat this failure");
            }
        }
    }
    Ok(())
}

fn run_cases(spec: &DeviceSpec, args: &Args, report: &mut Report) -> Outcome {
    let over = if spec.pci_address().is_some() { "a process each" } else { "a process each, on sim:strict" };
    for group in CASE_GROUPS.iter().filter(|group| args.names(group)) {
        let chosen = |number| args.cases.is_empty() || args.cases.contains(&number);
        let cases: Vec<_> = group.checks.iter().filter(|case| chosen(case.number())).collect();
        for case in &cases {
            report.add(over, group.name, &case.name(), &case.run(spec, args.divide_repeats))?;
        }
        if args.divide_repeats > 1 && !cases.is_empty() {
            report.note(&format!(
                "the repeat counts of {} were divided by {}",
                group.name, args.divide_repeats
            ))?;
        }
    }
    let asked_in_vain = !args.cases.is_empty() && report.heading != over;
    if asked_in_vain {
        Err(Failure::usage("the groups that were named have none of those cases"))
    } else {
        Ok(())
    }
}

fn check_path(device: &Device, stream: Outcome<TcpStream>, report: &mut Report) -> Outcome {
    let Some(stream) = report.attempt("path", "the peer answers over TCP", stream)? else { return Ok(()) };
    for (step, verdict) in path::check(device, &stream) {
        report.add("two hosts", "path", step.name, &verdict)?;
        if matches!(verdict, Verdict::Failed(_)) {
            report.note(step.hint)?;
        }
    }
    Ok(())
}

/// Prints each result as it comes, so that the report of a run that hangs ends at the cause.
#[derive(Default)]
struct Report {
    json: bool,
    passed: usize,
    failed: usize,
    skipped: usize,
    first_failure: Option<String>,
    heading: &'static str,
}

impl Report {
    fn facts(&self, facts: &[(&str, String)]) -> Outcome {
        if self.json {
            let fields = facts.iter().map(|(name, value)| (*name, value.as_str()));
            return output::json(&serde_json::Value::from_iter(fields.chain([("kind", "facts")])));
        }
        facts.iter().try_for_each(|(name, value)| output::line(format_args!("{name:9} {value}")))
    }

    fn note(&self, text: &str) -> Outcome {
        if self.json {
            output::json(&json!({"kind": "note", "text": text}))
        } else {
            output::line(format_args!("      {text}"))
        }
    }

    /// Reports a step that others need only if it fails.
    fn attempt<T>(&mut self, group: &str, check: &str, outcome: Outcome<T>) -> Outcome<Option<T>> {
        if let Err(failure) = &outcome {
            self.add("set-up", group, check, &Verdict::Failed(failure.to_string()))?;
        }
        Ok(outcome.ok())
    }

    fn add(&mut self, over: &'static str, group: &str, check: &str, verdict: &Verdict) -> Outcome {
        let (count, result, mark, detail) = match verdict {
            Verdict::Passed => (&mut self.passed, "passed", "ok", None),
            Verdict::Skipped(why) => (&mut self.skipped, "skipped", "skip", Some(why)),
            Verdict::Failed(what) => {
                self.first_failure.get_or_insert_with(|| format!("{group}: {check}: {what}"));
                (&mut self.failed, "failed", "FAIL", Some(what))
            }
        };
        *count += 1;
        let new_heading = std::mem::replace(&mut self.heading, over) != over;
        if self.json {
            return output::json(
                &json!({"kind": "check", "over": over, "group": group, "check": check, "result": result, "detail": detail}),
            );
        }
        if new_heading {
            output::line(format_args!("\n{over}"))?;
        }
        output::line(format_args!("{mark:5} {group}: {check}"))?;
        detail.map_or(Ok(()), |detail| self.note(detail))
    }

    fn finish(self) -> Outcome {
        let Self { passed, failed, skipped, .. } = self;
        if self.json {
            output::json(
                &json!({"kind": "summary", "passed": passed, "failed": failed, "skipped": skipped}),
            )?;
        } else {
            output::line(format_args!("\n{passed} passed, {failed} failed, {skipped} skipped"))?;
        }
        self.first_failure.map_or(Ok(()), |first| Err(Failure::new(format!("the first failure was {first}"))))
    }
}
