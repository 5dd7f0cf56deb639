//! Starts the process that a case runs in, and brings its verdict back.
#![allow(unsafe_code, reason = "ties the process's life to its parent's")]

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio, exit};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use bareverbs::DeviceSpec;

use super::kit::log;
use super::kit::scene::Scene;
use super::{CASE_GROUPS, Case};
use crate::Verdict;
use crate::verdict::{Checked, guarded, present};

/// Holds the case's name, the divisor and the device, a line each.
const ORDER: &str = "BAREVERBS_SELFTEST_CASE";
/// A case that takes longer has hung.
const LONGEST_CASE: Duration = Duration::from_secs(600);

pub(super) fn launch(case: &Case, device: &DeviceSpec, divisor: u32) -> Checked<Verdict> {
    let mut command = Command::new(env::current_exe()?);
    command.env(ORDER, format!("{}\n{divisor}\n{device}", case.name()));
    let mut process = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let (output, (sender, answer)) = (present("the case's output", process.stdout.take())?, channel());
    std::thread::spawn(move || BufReader::new(output).lines().next().map(|line| sender.send(line)));
    let line = answer.recv_timeout(LONGEST_CASE);
    if let Err(RecvTimeoutError::Timeout) = line {
        process.kill()?;
        process.wait()?;
        return Ok(Verdict::Failed(format!("it was still running after {LONGEST_CASE:?}")));
    }
    let (status, line) = (process.wait()?, line.unwrap_or(Ok(String::new()))?);
    Ok(match line.split_once(' ').filter(|_| status.success()) {
        Some(("passed", _)) => Verdict::Passed,
        Some(("skipped", why)) => Verdict::Skipped(why.into()),
        Some(("failed", what)) => Verdict::Failed(what.into()),
        _ => Verdict::Failed(format!("its process ended with {status}")),
    })
}

/// If [`Case::run`] started this process, runs the case and exits. Call it first in `main`.
pub fn run_case_if_asked() {
    let Ok(order) = env::var(ORDER) else { return };
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    let line = match guarded(|| obey(&order)) {
        Verdict::Passed => "passed ".to_owned(),
        Verdict::Skipped(why) => format!("skipped {why}"),
        Verdict::Failed(what) => match log::lines().pop() {
            Some(last) => format!("failed {what}; last logged: {last}"),
            None => format!("failed {what}"),
        },
    };
    println!("{}", line.replace('\n', " "));
    exit(0)
}

fn obey(order: &str) -> Checked {
    let mut lines = order.lines();
    let mut next = || present(&format!("a line of {ORDER}"), lines.next());
    let (name, divisor, device) = (next()?, next()?.parse()?, next()?.parse()?);
    let case = CASE_GROUPS.iter().flat_map(|group| group.checks).find(|case| case.name() == name);
    log::start()?;
    present("the case", case)?.2(&Scene::new(&device, divisor))
}
