//! Builds the `bareverbs` command and runs its `bench`, for the benchmarks that need two processes.

use std::env;
use std::error::Error;
use std::io::Write;
use std::process::{Command, ExitCode, Stdio};

use serde_json::Value;
use tempfile::NamedTempFile;

/// A benchmark's errors are only printed.
pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Runs `benchmark` under `cargo bench`. `cargo test --all-targets` starts the program too, but without --bench.
pub fn main_of(benchmark: fn() -> Result<()>) -> ExitCode {
    let result = if env::args().any(|argument| argument == "--bench") { benchmark() } else { Ok(()) };
    result.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// What a command printed, if it succeeded.
pub fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// The command's path.
pub struct Bareverbs(String);

impl Bareverbs {
    /// Builds it for release, unless `BAREVERBS_COMMAND` names a build to measure.
    pub fn build() -> Result<Self> {
        if let Ok(path) = env::var("BAREVERBS_COMMAND") {
            return Ok(Self(path));
        }
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--release", "-p", "bareverbs-cli", "--message-format=json-render-diagnostics"]);
        let messages = stdout_of(cargo.stderr(Stdio::inherit()))?;
        let executable =
            |line| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.to_owned());
        Ok(Self(messages.lines().find_map(executable).ok_or("cargo built no executable")?))
    }

    /// Where it is.
    pub fn path(&self) -> &str {
        &self.0
    }

    /// Runs one test, on `sim` unless the arguments name a device, and under a fault plan if its text is given.
    pub fn bench(&self, arguments: &str, faults: Option<&str>) -> Result<Report> {
        let (mut command, mut plan) = (Command::new(&self.0), NamedTempFile::new()?);
        command.env("BAREVERBS_DEVICE", "sim").args(["bench", "--json"]).args(arguments.split_whitespace());
        if let Some(text) = faults {
            plan.write_all(text.as_bytes())?;
            command.arg("--faults").arg(plan.path());
        }
        Ok(Report(serde_json::from_str(&stdout_of(&mut command)?)?))
    }
}

/// One line of `bench --json`.
pub struct Report(Value);

impl Report {
    /// The number under `key`, which may be a path such as `rails/0/share`.
    pub fn number(&self, key: &str) -> Result<f64> {
        let value = self.0.pointer(&format!("/{key}")).and_then(Value::as_f64);
        Ok(value.ok_or_else(|| format!("no {key} in {}", self.0))?)
    }
}
