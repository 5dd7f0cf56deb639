//! What each side says of its queue pair, and does with the other's words.

use std::net::SocketAddr;
use std::time::Duration;

use super::service::{CmId, Sink};
use crate::cm::ib::Capacity;
use crate::cm::{Config, ConnParams, ConnectInfo, Failure, Mode, State};
use crate::error::{ConnectError, Error, Result};
use crate::verbs::{Device, QueuePair, within};

pub(in crate::connect) const CAPACITY: Capacity = Capacity::of(Mode::Connected);

/// `peer` is the request, if this is the reply to one.
fn introduce(pair: &QueuePair, private: &[u8], peer: Option<ConnParams>) -> Result<ConnectInfo> {
    within(
        "private data length",
        private.len(),
        if peer.is_some() { CAPACITY.reply } else { CAPACITY.request },
    )?;
    let (device, options) = (pair.domain().device(), pair.options());
    let reads = device.info().max_reads as u8;
    let params = ConnParams {
        responder_resources: peer.map_or(reads, |peer| peer.initiator_depth.min(reads)),
        initiator_depth: peer.map_or(reads, |peer| peer.responder_resources.min(reads)),
        flow_control: true,
        retry_count: options.retries,
        rnr_retry_count: options.rnr_retries,
        srq: options.has_shared_receives(),
        ack_timeout: options.timeout,
        traffic_class: device.hca().port().traffic_class(),
        flow_label: 0,
    };
    Ok(ConnectInfo { endpoint: pair.endpoint(), params, private: private.into() })
}

/// Makes the queue pair ready, for the peer that sent `info`.
pub(in crate::connect) fn join(pair: &mut QueuePair, info: &ConnectInfo) -> Result<()> {
    let params = info.path_params(pair.domain().device(), &pair.endpoint())?;
    // The device would round up, past what the peer has room for.
    let reads = 1 << info.params.responder_resources.clamp(1, params.max_reads).ilog2();
    pair.connect_by(&info.endpoint, params, reads)
}

/// Makes the queue pair ready, and sends the reply.
pub(in crate::connect) fn accept(
    id: &CmId,
    client: SocketAddr,
    pair: &mut QueuePair,
    request: &ConnectInfo,
    private: &[u8],
) -> Result<()> {
    let reply = introduce(pair, private, Some(request.params))?;
    join(pair, request)?;
    let is_waiting = id.input(&[State::RequestReceived], |handshake, now| handshake.accept(reply, now));
    if is_waiting { Ok(()) } else { Err(ConnectError::Closed.with(client)) }
}

impl CmId {
    /// Sends the request for `pair`.
    pub(in crate::connect) fn request(
        pair: &QueuePair,
        server: SocketAddr,
        private: &[u8],
        timeout: Duration,
        sink: Sink,
    ) -> Result<Self> {
        let config = Config::lossy(Mode::Connected, timeout, Duration::MAX);
        Self::connect(pair.domain().device(), server, config, introduce(pair, private, None)?, sink)
    }

    /// Tells the server that this side's queue pair is ready.
    pub(in crate::connect) fn establish(&self, server: SocketAddr) -> Result<()> {
        let is_waiting = self.input(&[State::ReplyReceived], |handshake, now| handshake.establish(now));
        if is_waiting { Ok(()) } else { Err(ConnectError::Closed.with(server)) }
    }
}

/// The error for a request that failed.
pub(in crate::connect) fn explain(failure: Failure, device: &Device, server: SocketAddr) -> Error {
    match (device.check(), failure) {
        (Err(error), _) => error,
        (_, Failure::Rejected(reject)) => {
            ConnectError::CmRejected { reason: reject.reason.0, private_data: reject.private }.with(server)
        }
        (_, failure) => failure.with(server),
    }
}
