//! Failures of the device itself, described as data.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use hwmodel::cmd::Opcode;

/// A failure of the device, and when it comes. It fires once.
///
/// As text it is `KIND[@WHEN]`:
///
/// ```
/// use nicsim::{DeviceFault, FaultKind, FaultTrigger};
///
/// let fault: DeviceFault = "removal@cqe:1000".parse()?;
/// assert_eq!(fault, DeviceFault::new(FaultKind::Removal, FaultTrigger::Completion(1000.try_into()?)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceFault {
    pub(super) kind: FaultKind,
    pub(super) trigger: FaultTrigger,
}

/// What goes wrong. A kind that spoils a command or a completion takes the one at which it fires, or else the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// A command is never answered.
    CommandTimeout,
    /// A command is refused with an internal error.
    BadStatus,
    /// A completion is noise, apart from what marks it as written.
    GarbageCqe,
    /// An event of noise is written, as soon as there is a queue for it.
    GarbageEqe,
    /// The function reads as all ones and does nothing more, even after a reset.
    Removal,
    /// Firmware reports a fatal syndrome and does nothing more until a reset.
    FatalSyndrome,
    /// From then on firmware takes this long over each command, and to start.
    SlowFirmware(Duration),
}

/// When a fault fires. Counts start at power-on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultTrigger {
    /// At power-on.
    Start,
    /// At the nth command.
    Command(NonZeroU64),
    /// At the nth command with this opcode.
    Opcode(Opcode, NonZeroU64),
    /// At the nth completion.
    Completion(NonZeroU64),
}

/// Text that describes no device fault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct ParseFaultError {
    text: String,
    pub(super) expected: &'static str,
}

const PLAIN_KINDS: [(&str, FaultKind); 6] = [
    ("command-timeout", FaultKind::CommandTimeout),
    ("bad-status", FaultKind::BadStatus),
    ("garbage-cqe", FaultKind::GarbageCqe),
    ("garbage-eqe", FaultKind::GarbageEqe),
    ("removal", FaultKind::Removal),
    ("fatal-syndrome", FaultKind::FatalSyndrome),
];
const SLOW_FIRMWARE: &str = "slow-firmware";
const A_KIND: &str = "a fault: use command-timeout, bad-status, garbage-cqe, garbage-eqe, removal, fatal-syndrome \
    or slow-firmware:DURATION";
const A_TRIGGER: &str = "a time for a fault: use start, command:N, cqe:N, or a command such as create_qp:N, \
    with N from 1";

impl DeviceFault {
    /// `kind`, when `trigger` is reached.
    pub fn new(kind: FaultKind, trigger: FaultTrigger) -> Self {
        Self { kind, trigger }
    }
}

impl FromStr for DeviceFault {
    type Err = ParseFaultError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, trigger) = text.split_once('@').unwrap_or((text, "start"));
        Ok(Self::new(kind.parse()?, trigger.parse()?))
    }
}

impl FromStr for FaultKind {
    type Err = ParseFaultError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let kind = match name_and_argument(text) {
            (name, Some(delay)) if name == SLOW_FIRMWARE => {
                hwmodel::parse_duration(delay).map(Self::SlowFirmware)
            }
            (name, None) => PLAIN_KINDS.iter().find(|(known, _)| *known == name).map(|&(_, kind)| kind),
            _ => None,
        };
        kind.ok_or_else(|| ParseFaultError { text: text.into(), expected: A_KIND })
    }
}

impl FromStr for FaultTrigger {
    type Err = ParseFaultError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, count) = name_and_argument(text);
        let nth = count.map_or(Some(NonZeroU64::MIN), |count| count.parse().ok());
        let trigger = match name.as_str() {
            "start" if count.is_none() => Some(Self::Start),
            "command" => nth.map(Self::Command),
            "cqe" => nth.map(Self::Completion),
            name => opcode_named(name).zip(nth).map(|(opcode, nth)| Self::Opcode(opcode, nth)),
        };
        trigger.ok_or_else(|| ParseFaultError { text: text.into(), expected: A_TRIGGER })
    }
}

/// Splits `NAME[:ARGUMENT]`, and spells the name in lower case with hyphens.
fn name_and_argument(text: &str) -> (String, Option<&str>) {
    let (name, argument) =
        text.split_once(':').map_or((text, None), |(name, rest)| (name, Some(rest.trim())));
    (name.trim().to_ascii_lowercase().replace('_', "-"), argument)
}

fn opcode_named(name: &str) -> Option<Opcode> {
    let name = name.to_ascii_uppercase().replace('-', "_");
    let known = <Opcode as hwmodel::OpenEnum>::VALUES.iter();
    known
        .map(|&(c_name, number)| (c_name, Opcode(number as u16)))
        .find_map(|(c_name, opcode)| (c_name == name || opcode.name() == Some(&name)).then_some(opcode))
}

impl fmt::Display for DeviceFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let FaultKind::SlowFirmware(delay) = self.kind {
            write!(f, "{SLOW_FIRMWARE}:{delay:?}")?;
        } else if let Some((name, _)) = PLAIN_KINDS.iter().find(|(_, kind)| *kind == self.kind) {
            f.write_str(name)?;
        }
        match self.trigger {
            FaultTrigger::Start => f.write_str("@start"),
            FaultTrigger::Command(nth) => write!(f, "@command:{nth}"),
            FaultTrigger::Opcode(opcode, nth) => {
                write!(f, "@{}:{nth}", opcode.to_string().to_ascii_lowercase())
            }
            FaultTrigger::Completion(nth) => write!(f, "@cqe:{nth}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_prints_in_one_form() {
        for (text, printed) in [
            ("removal", "removal@start"),
            (" Bad_Status @ CREATE_QP ", "bad-status@create_qp:1"),
            ("command-timeout@2err_qp:2", "command-timeout@to_err_qp:2"),
            ("garbage-cqe@cqe:7", "garbage-cqe@cqe:7"),
            ("slow-firmware:0.25s@command:3", "slow-firmware:250ms@command:3"),
        ] {
            let fault: DeviceFault = text.parse().unwrap();
            assert_eq!(fault.to_string(), printed);
            assert_eq!(printed.parse(), Ok(fault));
        }
    }

    #[test]
    fn a_typo_gets_the_valid_words() {
        for text in ["", "removed", "removal:1s", "slow-firmware", "slow-firmware:soon"] {
            assert_eq!(text.parse::<DeviceFault>().unwrap_err().expected, A_KIND, "{text}");
        }
        for text in ["removal@", "removal@cqe:0", "removal@start:1", "removal@make_qp"] {
            assert_eq!(text.parse::<DeviceFault>().unwrap_err().expected, A_TRIGGER, "{text}");
        }
    }
}
