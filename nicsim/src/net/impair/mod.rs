//! Fault plans, and the wrapper that applies one to a port.

mod delay_queue;
mod file;
mod frames;
mod rule;
mod rule_state;
mod value;

pub(crate) use frames::{Faults, Impaired};
pub use rule::{Action, Direction, FaultPlan, Rule};
pub(crate) use rule_state::FaultTarget;
pub(crate) use value::station;
