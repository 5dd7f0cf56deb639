//! The parts of the address exchange on which the C library builds rdma_cm. They may change in any release.

pub use super::endpoint::Terms;
pub use super::greeting::{Reader, greeting, rejection};
pub use super::hub::{ANONYMOUS, Arrival, Bell, Reception};
pub use crate::sys::CloseOnFork;
use crate::{Device, Endpoint, Result, Transport};

/// The endpoint of a queue pair that somebody else drives. Numbers are cut to their 24 bits.
pub fn endpoint(
    device: &Device,
    transport: Transport,
    queue_pair: u32,
    first_psn: u32,
    qkey: u32,
) -> Endpoint {
    Endpoint::on(device, transport, queue_pair, first_psn, qkey)
}

/// What a queue pair must be told so that it reaches `peer`. It fails if the two cannot be connected.
pub fn terms(device: &Device, own: &Endpoint, peer: &Endpoint) -> Result<Terms> {
    own.terms(device, peer)
}
