//! Connections with any rdma_cm peer: the thread that serves a device's QP1, and both sides' steps on a queue pair.

mod blocking;
mod service;
mod steps;

pub(super) use blocking::Link;
pub(super) use service::{CmId, Sink};
pub(super) use steps::{CAPACITY, accept};
#[cfg(feature = "tokio")]
pub(super) use steps::{explain, join};
