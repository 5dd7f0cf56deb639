//! The messages of a handshake, whatever carries them. They are those of the InfiniBand CM.

use super::endpoint::Endpoint;
use crate::error::Result;
use crate::verbs::within;

/// The most private data that a side can send. Both may send before they read, so it must fit a socket's buffers.
pub const MAX_PRIVATE_DATA: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    Request(ConnectInfo),
    Reply(ConnectInfo),
    /// The sender's queue pair is ready to receive.
    ReadyToUse,
    Reject(Reject),
}

/// What a request or a reply says of its sender.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectInfo {
    /// Its queue pair.
    pub endpoint: Endpoint,
    /// Only rdma_cm sends these.
    pub params: ConnParams,
    /// The program's own data.
    pub private: Vec<u8>,
}

impl ConnectInfo {
    pub(crate) fn new(endpoint: Endpoint, private: &[u8]) -> Result<Self> {
        check_private_data(private)?;
        Ok(Self { endpoint, params: ConnParams::default(), private: private.to_vec() })
    }
}

pub(crate) fn check_private_data(private: &[u8]) -> Result<()> {
    within("private data length", private.len(), MAX_PRIVATE_DATA)
}

/// The numbers of an `rdma_conn_param`, as its sender gave them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "librdmacm's own names")]
pub struct ConnParams {
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    /// For the queue pair of the side that receives it.
    pub rnr_retry_count: u8,
    pub srq: u8,
}

/// A refusal to connect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reject {
    /// The InfiniBand CM's code for it.
    pub reason: u8,
    /// The program's own data, or a text.
    pub private: Vec<u8>,
}

impl Reject {
    /// The peer gave up waiting.
    pub const TIMEOUT: u8 = 4;
    /// Nobody listens on the port.
    pub const NO_LISTENER: u8 = 8;
    /// The program refused.
    pub const CONSUMER: u8 = 28;
    /// The program refused a vendor's option.
    pub const VENDOR_OPTION: u8 = 35;

    /// One that explains itself in words, which are cut short if there are too many.
    pub fn text(text: &str) -> Self {
        Self { reason: Self::CONSUMER, private: text[..text.floor_char_boundary(MAX_PRIVATE_DATA)].into() }
    }
}
