//! The parts of the connection manager on which the C library builds rdma_cm. They may change in any release.

pub use hwmodel::cm::RejectReason;

use crate::cm::Endpoint;
pub use crate::cm::ib::{
    Capacity, Connection, Id, ListenOptions, Manager, Notice, PortSpace, Route, Sharing, host_source,
    source_for,
};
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

/// The way from a device to itself.
pub fn own_path(device: &Device) -> Result<PathParams> {
    let own = endpoint(device, Transport::Ud, 0, 0, 0);
    own.path_params(device, &own)
}
