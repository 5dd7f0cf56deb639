//! How a check ends, and the assertions that end it.

use std::fmt::{Debug, Display};
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::thread::ScopedJoinHandle;

/// The result of a check, or of a step along a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The device behaved as it should.
    Passed,
    /// It did not: what was seen, and where in the check.
    Failed(String),
    /// The check does not apply to this device, for the reason given.
    Skipped(String),
}

/// A verdict that ends a check early. `?` makes one from any error.
pub(crate) struct Stop(Verdict);

pub(crate) type Checked<T = ()> = Result<T, Stop>;

impl Stop {
    #[track_caller]
    pub fn failed(what: impl Display) -> Self {
        let place = Location::caller();
        let file = place.file().rsplit('/').next().unwrap_or_default();
        Self(Verdict::Failed(format!("{what} ({file}:{})", place.line())))
    }
}

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::failed(error)
    }
}

impl From<Checked> for Verdict {
    fn from(checked: Checked) -> Self {
        checked.map_or_else(|stop| stop.0, |()| Self::Passed)
    }
}

const PANICKED: &str = "panicked; the message is on stderr";

/// Runs a check, which fails if it panics.
pub(crate) fn guarded(check: impl FnOnce() -> Checked) -> Verdict {
    catch_unwind(AssertUnwindSafe(check)).map_or_else(|_| Verdict::Failed(PANICKED.into()), Verdict::from)
}

/// Waits for a thread that runs part of a check.
pub(crate) fn joined(thread: ScopedJoinHandle<'_, Checked>) -> Checked {
    thread.join().unwrap_or_else(|_| Err(Stop::failed(PANICKED)))
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::verdict::Stop::failed(format_args!($($message)+)));
        }
    };
}

#[track_caller]
pub(crate) fn same<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Checked {
    ensure!(found == expected, "{what} is {found:?}, not {expected:?}");
    Ok(())
}

#[track_caller]
pub(crate) fn present<T>(what: &str, value: Option<T>) -> Checked<T> {
    match value {
        Some(value) => Ok(value),
        None => Err(Stop::failed(format_args!("{what} is missing"))),
    }
}

/// The error of a call that must fail.
#[track_caller]
pub(crate) fn refusal<T, E>(what: &str, result: Result<T, E>) -> Checked<E> {
    match result {
        Ok(_) => Err(Stop::failed(format_args!("{what} was accepted"))),
        Err(error) => Ok(error),
    }
}

pub(crate) fn skip_unless(condition: bool, reason: &str) -> Checked {
    if condition { Ok(()) } else { Err(Stop(Verdict::Skipped(reason.into()))) }
}

/// Checks each case, and names the one that fails.
pub(crate) fn for_each<T: Debug + Clone>(
    label: &str,
    cases: impl IntoIterator<Item = T>,
    mut check: impl FnMut(T) -> Checked,
) -> Checked {
    cases.into_iter().try_for_each(|case| match check(case.clone()) {
        Err(Stop(Verdict::Failed(what))) => Err(Stop(Verdict::Failed(format!("{label} {case:?}: {what}")))),
        other => other,
    })
}
