//! The messages of a handshake, whatever carries them. They are those of the InfiniBand CM.

use std::time::Duration;

use hwmodel::cm::RejectReason;

use super::endpoint::{Endpoint, PathParams};
use crate::error::Result;
use crate::verbs::{Device, within};

/// The most private data that a side can send over TCP. Both may send before they read, so it must fit a socket's
/// buffers.
pub const MAX_PRIVATE_DATA: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    Request(ConnectInfo),
    Reply(ConnectInfo),
    /// The sender's queue pair is ready to receive.
    ReadyToUse,
    Reject(Reject),
    /// A request or a reply has come, and its answer may take this long.
    Received(Duration),
    DisconnectRequest,
    DisconnectReply,
}

/// What a request or a reply says of its sender.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectInfo {
    /// Its queue pair.
    pub endpoint: Endpoint,
    /// TCP does not carry these.
    pub params: ConnParams,
    /// The program's own data.
    pub private: Vec<u8>,
}

impl ConnectInfo {
    pub(crate) fn new(endpoint: Endpoint, private: &[u8]) -> Result<Self> {
        check_private_data(private)?;
        Ok(Self { endpoint, params: ConnParams::default(), private: private.to_vec() })
    }

    /// What the queue pair at `own` must be told so that it reaches the sender, if the InfiniBand CM brought this.
    pub fn path_params(&self, device: &Device, own: &Endpoint) -> Result<PathParams> {
        let mut params = own.path_params(device, &self.endpoint)?;
        // There each side names the first sequence number that it expects, not the first that it sends.
        (params.send_psn, params.receive_psn) = (params.receive_psn, params.send_psn);
        params.path.flow_label = self.params.flow_label;
        if self.params.traffic_class != 0 {
            params.path.traffic_class = self.params.traffic_class;
        }
        Ok(params)
    }
}

pub(crate) fn check_private_data(private: &[u8]) -> Result<()> {
    within("private data length", private.len(), MAX_PRIVATE_DATA)
}

/// The numbers of an `rdma_conn_param`, as its sender gave them, and those of a request's path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "librdmacm's own names")]
pub struct ConnParams {
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: bool,
    pub retry_count: u8,
    /// For the queue pair of the side that receives it.
    pub rnr_retry_count: u8,
    pub srq: bool,
    pub ack_timeout: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

/// A refusal to connect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reject {
    /// The InfiniBand CM's code for it.
    pub reason: RejectReason,
    /// The program's own data, or a text.
    pub private: Vec<u8>,
    /// The largest that the sender takes, if that is the reason.
    pub mtu: Option<u16>,
}

impl Reject {
    /// The program's refusal.
    pub fn with_data(private: &[u8]) -> Self {
        Self { private: private.into(), ..RejectReason::CONSUMER_DEFINED.into() }
    }

    /// One that explains itself in words, which are cut short at `capacity` bytes.
    pub(crate) fn text(text: &str, capacity: usize) -> Self {
        Self::with_data(&text.as_bytes()[..text.floor_char_boundary(capacity)])
    }
}

impl From<RejectReason> for Reject {
    fn from(reason: RejectReason) -> Self {
        Self { reason, private: Vec::new(), mtu: None }
    }
}
