//! RDMA with no kernel RDMA stack: a ConnectX (mlx5) driver for VFIO and for a software device.

mod bus;
mod error;
mod hca;
pub mod host;
mod memory;
mod spec;

pub use error::{DeviceFailure, Error, Result};
pub use hca::{FirmwareVersion, Limits, LinkLayer, Port};
pub use spec::{DeviceSpec, NetworkOptions};
