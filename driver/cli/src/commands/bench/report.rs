//! The result of one test, and its two printed forms.

use bareverbs::rails::RailStatus;
use serde::{Deserialize, Serialize};

use super::meter::Timing;
use super::plan::{Plan, Test};
use super::units;
use crate::support::failure::{Failure, Outcome};
use crate::support::output;

/// What one side found in the payloads that came to it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    pub checked: u64,
    pub wrong: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    test: Test,
    pub size: usize,
    iters: u64,
    pub p50_ns: u64,
    p99_ns: u64,
    min_ns: u64,
    max_ns: u64,
    msgs_per_s: f64,
    pub bytes_per_s: f64,
    seconds: f64,
    depth: u32,
    batch: u32,
    qps: u32,
    threads: u32,
    total_depth: u32,
    shared_cq: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    verified: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mismatches: Option<u64>,
    /// The longest time between two messages of a stream through a bond, as the server received them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest_pause_ns: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rails: Vec<RailReport>,
}

impl Report {
    pub fn new(plan: &Plan, timing: &Timing, [client, server]: [Tally; 2]) -> Self {
        let legs = if plan.test.is_ping_pong() { 2 } else { 1 };
        let (iters, seconds) = (timing.iters, (timing.span.end - timing.span.start).as_secs_f64());
        let msgs_per_s = iters as f64 / seconds;
        // A round trip is verified if both its legs are.
        let checked =
            if legs == 2 { client.checked.min(server.checked) } else { client.checked.max(server.checked) };
        let wrong = client.wrong.saturating_add(server.wrong);
        Self {
            test: plan.test,
            size: plan.size,
            iters,
            p50_ns: timing.samples.value_at_quantile(0.5) / legs,
            p99_ns: timing.samples.value_at_quantile(0.99) / legs,
            min_ns: timing.samples.min() / legs,
            max_ns: timing.samples.max() / legs,
            msgs_per_s,
            bytes_per_s: msgs_per_s * plan.size as f64,
            seconds,
            depth: plan.depth,
            batch: plan.batch,
            qps: plan.qps,
            threads: plan.threads,
            total_depth: match plan.test.is_bandwidth() {
                true => plan.total_depth.unwrap_or(plan.depth * plan.qps),
                false => 1,
            },
            shared_cq: plan.shared_cq,
            verified: plan.verify.then_some(checked.saturating_sub(wrong)),
            mismatches: plan.verify.then_some(wrong),
            longest_pause_ns: None,
            rails: Vec::new(),
        }
    }

    pub fn summary(&self) -> String {
        let [p50, p99] = [self.p50_ns, self.p99_ns].map(units::time);
        let (messages, bytes) = (units::message_rate(self.msgs_per_s), units::byte_rate(self.bytes_per_s));
        format!("p50 {p50}, p99 {p99}, {messages}, {bytes}")
    }

    fn complaint(&self) -> Option<String> {
        let (Self { test, iters, .. }, verified, mismatches) = (self, self.verified?, self.mismatches?);
        (verified != *iters || mismatches > 0).then(|| {
            format!(
                "{test}: {verified} of {iters} messages were verified, and {mismatches} had wrong contents"
            )
        })
    }
}

/// One rail at the end of a test. Its share is as the server counts it, and its resends are those of both ends.
#[derive(Serialize, Deserialize)]
pub struct RailReport {
    pub name: String,
    state: String,
    health: u8,
    share: f64,
    pub resends: u64,
    failures: u64,
    joins: u64,
}

impl From<RailStatus> for RailReport {
    fn from(RailStatus { name, state, health, share, resends, failures, joins, .. }: RailStatus) -> Self {
        Self { name, state: state.to_string(), health, share, resends, failures, joins }
    }
}

impl std::fmt::Display for RailReport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, state, health, resends, failures, joins, .. } = self;
        let (name, state, share) = (name.escape_debug(), state.escape_debug(), 100.0 * self.share);
        write!(f, "  rail {name}: {state}, health {health}, share {share:.1}%, ")?;
        write!(f, "{resends} resends, {failures} failures, {joins} joins")
    }
}

/// Prints reports as they come, and remembers those that failed verification.
pub struct Printer {
    device: String,
    json: bool,
    has_header: bool,
    complaints: Vec<String>,
}

#[derive(Serialize)]
struct JsonLine<'a> {
    device: &'a str,
    #[serde(flatten)]
    report: &'a Report,
}

impl Printer {
    pub fn new(device: &impl ToString, json: bool) -> Self {
        Self { device: device.to_string(), json, has_header: false, complaints: Vec::new() }
    }

    /// Remembers it for the verdict.
    pub fn judge(&mut self, report: &Report) {
        self.complaints.extend(report.complaint());
    }

    pub fn print(&mut self, plan: &Plan, report: &Report) -> Outcome {
        self.judge(report);
        if self.json {
            return output::json(&JsonLine { device: &self.device, report });
        }
        let mut cells = vec![("SIZE", units::size(report.size))];
        let shape = [
            ("DEPTH", report.depth),
            ("BATCH", report.batch),
            ("QPS", report.qps),
            ("THREADS", report.threads),
            ("TOTAL-DEPTH", report.total_depth),
        ];
        let chosen = shape.into_iter().zip(plan.chosen).filter(|(_, chosen)| *chosen);
        cells.extend(chosen.map(|((title, value), _)| (title, value.to_string())));
        cells.extend([
            ("ITERS", report.iters.to_string()),
            ("P50", units::time(report.p50_ns)),
            ("P99", units::time(report.p99_ns)),
            ("MESSAGES", units::message_rate(report.msgs_per_s)),
            ("BANDWIDTH", units::byte_rate(report.bytes_per_s)),
        ]);
        cells.extend(report.verified.map(|count| ("VERIFIED", count.to_string())));
        cells.extend(report.mismatches.map(|count| ("MISMATCHES", count.to_string())));
        if !std::mem::replace(&mut self.has_header, true) {
            output::line(format_args!("device {}", self.device))?;
            row("TEST", cells.iter().map(|(title, _)| *title))?;
        }
        row(&report.test.to_string(), cells.iter().map(|(_, value)| value.as_str()))?;
        if let Some(pause) = report.longest_pause_ns {
            output::line(format_args!("  longest pause in delivery: {}", units::time(pause)))?;
        }
        report.rails.iter().try_for_each(output::line)
    }

    /// Fails if any report did.
    pub fn verdict(self) -> Outcome {
        if self.complaints.is_empty() { Ok(()) } else { Err(Failure::new(self.complaints.join("\n"))) }
    }
}

/// Rows come one at a time, so the columns have a fixed width.
fn row<'a>(name: &str, cells: impl Iterator<Item = &'a str>) -> Outcome {
    output::line(cells.fold(format!("{name:<10}"), |line, cell| format!("{line} {cell:>11}")))
}
