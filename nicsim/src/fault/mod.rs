//! Faults on demand.

mod device;
mod file;
mod frames;
mod holding;
mod injector;
mod rule;
mod running;
mod value;

pub use device::{DeviceFault, FaultKind, FaultTrigger, ParseFaultError};
pub use file::FaultFileError;
pub use frames::Faults;
pub(crate) use injector::{Halt, Injector, Occasion, Task};
pub use rule::{Action, Direction, FaultPlan, Rule};
pub(crate) use value::station;
