//! The InfiniBand CM with IP addressing, as Linux's rdma_cm speaks it: a handshake's messages as datagrams on QP1.
//!
//! [`wire`] and [`table`] are the protocol, and do no I/O. [`Manager`] joins them to each device's [`qp1`], and to the
//! [`lookup`] that finds the function behind a host's address.

mod lookup;
mod manager;
mod ports;
mod qp1;
#[cfg(test)]
mod simulation;
mod socket;
mod table;
mod wire;

pub use manager::{Manager, Notice, source_for};
pub use ports::PortSpace;
pub use socket::{Sharing, host_source};
pub use table::{Connection, Id, ListenOptions};
pub use wire::{Capacity, Route};
