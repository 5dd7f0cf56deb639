//! A software model of an NVIDIA ConnectX (mlx5) PCI function.
//!
//! [`Function`] is the device: a state machine with no thread, clock or I/O of its own. It is handed register
//! writes, frames and the time, sends frames on a [`Wire`], and reaches host memory only by IOVA. [`Embedded`]
//! runs one inside the calling process, with a [`FabricPort`] to the functions of other processes. A
//! [`VirtualFabric`] runs several in one thread, on virtual time.
//!
//! The model is stricter than silicon. It gives the error that hardware gives, and also explains it in one line:
//! through `tracing` if the program has a subscriber, and otherwise on standard error.

mod bell;
mod config;
mod dma;
mod embedded;
mod error;
mod fabric;
mod fault;
mod firmware;
mod frame;
mod function;
mod host;
mod link;
mod nic;
mod outlet;
mod probe;
mod socket_file;
mod stats;
mod strict;
mod sync;
mod transport;
mod unmaps;
#[cfg(feature = "vfio-user")]
pub mod vfio_user;
mod virtual_time;
mod wire;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use self::{fabric::fuzzing::RingEnds, fault::Faults, frame::seal};
pub use config::{Config, LinkLayer};
pub use embedded::Embedded;
pub use error::Error;
pub use fabric::{FabricPort, RunningFunction};
pub use fault::{
    Action, DeviceFault, Direction, FaultFileError, FaultKind, FaultPlan, FaultTrigger, ParseFaultError, Rule,
};
pub use function::{BAR_BYTES, CONFIG_BYTES, Census, Function, INTERRUPT_VECTORS};
pub use host::Host;
pub use stats::Stats;
pub use strict::fault_in;
#[doc(hidden)]
pub use unmaps::calls as unmapping_calls;
pub use virtual_time::{VirtualFabric, VirtualFunction};
pub use wire::{FrameQueue, Presence, Wire};
