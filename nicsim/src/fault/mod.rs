//! Faults on demand.

mod device;
mod injector;

pub use device::{DeviceFault, FaultKind, FaultTrigger, ParseFaultError};
pub(crate) use injector::{Halt, Injector, Occasion, Task};
