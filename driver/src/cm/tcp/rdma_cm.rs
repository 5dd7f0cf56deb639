//! How rdma_cm puts a message in an endpoint frame's payload: `CM`, a kind, the port space (16 bits), six bytes of
//! parameters, a reason, and then the program's private data.

use crate::cm::endpoint::Endpoint;
use crate::cm::message::{ConnParams, ConnectInfo, Message, Reject};

const MAGIC: [u8; 2] = *b"CM";

/// What a listener tells a client that it cannot serve.
pub const WRONG_CLIENT: &str =
    "this is an rdma_cm listener, for clients of its own port space and link layer";

/// The kinds of message, in the order of their codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the InfiniBand CM's own names")]
pub enum Kind {
    Request,
    Reply,
    ReadyToUse,
    Reject,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Request, Self::Reply, Self::ReadyToUse, Self::Reject];

    /// How much private data InfiniBand's message of this kind has room for.
    pub fn capacity(self, datagram: bool) -> usize {
        match (self, datagram) {
            (Self::ReadyToUse, _) => 0,
            (Self::Request, false) => 56,
            (Self::Reply, false) => 196,
            (Self::Reject, false) => 148,
            (Self::Request, true) => 180,
            (Self::Reply | Self::Reject, true) => 136,
        }
    }
}

/// In the order in which they are sent.
fn fields(params: &mut ConnParams) -> [&mut u8; 6] {
    let ConnParams { responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, srq } =
        params;
    [responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, srq]
}

/// The frame's endpoint and payload. `port` is the endpoint for a message that has none.
pub(super) fn encode(message: Message, space: u16, port: Endpoint) -> (Endpoint, Vec<u8>) {
    let bare = |private| ConnectInfo { endpoint: port, params: ConnParams::default(), private };
    let (kind, reason, mut info) = match message {
        Message::Request(info) => (Kind::Request, 0, info),
        Message::Reply(info) => (Kind::Reply, 0, info),
        Message::ReadyToUse => (Kind::ReadyToUse, 0, bare(Vec::new())),
        Message::Reject(Reject { reason, private }) => (Kind::Reject, reason, bare(private)),
    };
    let numbers = fields(&mut info.params).map(|field| *field);
    let payload = [&MAGIC[..], &[kind as u8], &space.to_be_bytes(), &numbers, &[reason], &info.private];
    (info.endpoint, payload.concat())
}

/// It trusts nothing in `payload`. A request must be for `space`.
pub(super) fn decode(endpoint: Endpoint, payload: &[u8], space: u16, datagram: bool) -> Option<Message> {
    let (&[kind, ref named_space @ ..], rest) = payload.strip_prefix(&MAGIC)?.split_first_chunk::<3>()?;
    let (&[numbers @ .., reason], private) = rest.split_first_chunk::<7>()?;
    let mut params = ConnParams::default();
    fields(&mut params).into_iter().zip(numbers).for_each(|(field, number)| *field = number);
    let (kind, private) = (*Kind::ALL.get(usize::from(kind))?, private.to_vec());
    let is_valid = private.len() <= kind.capacity(datagram)
        && params.retry_count.max(params.rnr_retry_count) <= 7
        && (reason != 0) == (kind == Kind::Reject)
        && (kind != Kind::Request || *named_space == space.to_be_bytes());
    is_valid.then_some(match kind {
        Kind::Request => Message::Request(ConnectInfo { endpoint, params, private }),
        Kind::Reply => Message::Reply(ConnectInfo { endpoint, params, private }),
        Kind::ReadyToUse => Message::ReadyToUse,
        Kind::Reject => Message::Reject(Reject { reason, private }),
    })
}

#[test]
fn damage_is_refused_or_kept_exactly() {
    let endpoint = crate::cm::endpoint::SAMPLE;
    let params =
        ConnParams { responder_resources: 1, initiator_depth: 2, retry_count: 7, ..Default::default() };
    let message = Message::Request(ConnectInfo { endpoint, params, private: vec![9; 56] });
    let (_, bytes) = encode(message.clone(), 0x106, endpoint);
    let decode = |bytes: &[u8]| decode(endpoint, bytes, 0x106, false);
    assert_eq!(decode(&bytes), Some(message));
    assert_eq!(decode(&[&bytes[..], &[9]].concat()), None);
    for place in 0..12 {
        assert_eq!(decode(&bytes[..place]), None);
        for byte in 0..=u8::MAX {
            let mut damaged = bytes.clone();
            damaged[place] = byte;
            let Some(read) = decode(&damaged) else { continue };
            assert!(matches!(&read, Message::Request(it) | Message::Reply(it) if it.params.retry_count <= 7));
            assert_eq!(encode(read, 0x106, endpoint).1, damaged);
        }
    }
}
