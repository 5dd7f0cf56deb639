//! The result of one check.

use serde::Serialize;

use crate::support::failure::Outcome;
use crate::support::output;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It works, but not as well as it could; or it concerns a function that nobody has asked for.
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Finding {
    check: &'static str,
    pub device: Option<String>,
    pub status: Status,
    detail: String,
    remedy: Option<String>,
}

impl Finding {
    pub fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, device: None, status: Status::Ok, detail: detail.into(), remedy: None }
    }

    pub fn problem(
        check: &'static str,
        status: Status,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { status, remedy: Some(remedy.into()), ..Self::ok(check, detail) }
    }

    pub fn print(&self) -> Outcome {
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
