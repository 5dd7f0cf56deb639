//! The parts of the connection manager on which the C library builds rdma_cm. They may change in any release.

use crate::cm::Endpoint;
pub use crate::cm::tcp::{Acceptor, Encoding, Kind, PendingConnection, Progress, Session, WRONG_CLIENT};
pub use crate::cm::{
    Config, ConnParams, ConnectInfo, Event, Failure, Handshake, Mode, PathParams, Reject, State,
};
use crate::error::Result;
use crate::verbs::{Device, Transport};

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
pub fn path_params(device: &Device, own: &Endpoint, peer: &Endpoint) -> Result<PathParams> {
    own.path_params(device, peer)
}
