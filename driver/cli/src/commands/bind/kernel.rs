//! The two ways in which `bind` changes a machine, behind a trait so that tests can stand in for Linux.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::process::Command;

use crate::support::failure::{Failure, Outcome};

pub trait Kernel {
    /// Writes to a sysfs attribute.
    fn store(&self, attribute: &Path, value: &str) -> io::Result<()>;

    /// Runs a system tool, with no shell, and returns what it printed.
    fn run(&self, program: &str, args: &[&str]) -> Outcome<String>;
}

pub struct Linux;

impl Kernel for Linux {
    fn store(&self, attribute: &Path, value: &str) -> io::Result<()> {
        // sysfs takes each write as a whole value.
        OpenOptions::new().write(true).open(attribute)?.write_all(format!("{value}\n").as_bytes())
    }

    fn run(&self, program: &str, args: &[&str]) -> Outcome<String> {
        let output = Command::new(program).args(args).output().map_err(|error| match error.kind() {
            ErrorKind::NotFound => Failure::new(format!("`{program}` is not on the PATH; install it")),
            _ => Failure::new(format!("cannot run `{program}`: {error}")),
        })?;
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            return Err(Failure::new(format!("`{program} {}` failed: {}", args.join(" "), complaint.trim())));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
