//! What two ids say to each other. Each message is a greeting of the driver's address exchange, whose private data is
//! `CM`, a kind, the port space (16 bits), six bytes of parameters, a reason, and then the program's own private data.
//!
//! The client sends a request and the server a reply. On RC the client then sends that it is ready. Either may send a
//! rejection in place of its next message.

use std::ffi::c_int;

use super::abi::{rdma_conn_param, rdma_ud_param};

const MAGIC: [u8; 2] = *b"CM";

/// The reasons of InfiniBand's own connection manager, which programs compare an event's status with.
pub mod reason {
    pub const TIMEOUT: u8 = 4;
    pub const NO_LISTENER: u8 = 8;
    pub const CONSUMER: u8 = 28;
    pub const VENDOR_OPTION: u8 = 35;
    pub const DATAGRAM_NO_LISTENER: u8 = 1;
    pub const DATAGRAM_REJECTED: u8 = 2;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request,
    Reply,
    Ready,
    Rejection,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Request, Self::Reply, Self::Ready, Self::Rejection];

    /// How much private data InfiniBand's message of this kind has room for.
    pub fn capacity(self, datagram: bool) -> usize {
        match (self, datagram) {
            (Self::Ready, _) => 0,
            (Self::Request, false) => 56,
            (Self::Reply, false) => 196,
            (Self::Rejection, false) => 148,
            (Self::Request, true) => 180,
            (Self::Reply | Self::Rejection, true) => 136,
        }
    }
}

/// The numbers of an `rdma_conn_param`, as its sender gave them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    /// For the queue pair of the side that receives it.
    pub rnr_retry_count: u8,
    pub srq: u8,
}

impl Offer {
    /// In the order in which they are sent.
    fn fields(&mut self) -> [&mut u8; 6] {
        let Self { responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, srq } =
            self;
        [responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, srq]
    }

    /// As the receiver's event shows it: what one side initiates, the other responds to.
    pub fn received(self, qp_num: u32) -> rdma_conn_param {
        rdma_conn_param {
            responder_resources: self.initiator_depth,
            initiator_depth: self.responder_resources,
            flow_control: self.flow_control,
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            srq: self.srq,
            qp_num,
            ..Default::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub kind: Kind,
    pub space: c_int,
    pub offer: Offer,
    pub reason: u8,
    pub private: Vec<u8>,
}

// Events set the private data through `conn`, whichever member they use.
const _: () = assert!(
    std::mem::offset_of!(rdma_conn_param, private_data_len)
        == std::mem::offset_of!(rdma_ud_param, private_data_len)
);

impl Message {
    pub fn to_bytes(&self) -> Vec<u8> {
        let (space, numbers) =
            ((self.space as u16).to_be_bytes(), { self.offer }.fields().map(|field| *field));
        [&MAGIC[..], &[self.kind as u8], &space, &numbers, &[self.reason], &self.private].concat()
    }

    /// It trusts nothing in `bytes`.
    pub fn from_bytes(bytes: &[u8], datagram: bool) -> Option<Self> {
        let (&[kind, high, low], rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (&[numbers @ .., reason], private) = rest.split_first_chunk::<7>()?;
        let mut offer = Offer::default();
        offer.fields().into_iter().zip(numbers).for_each(|(field, number)| *field = number);
        let kind = *Kind::ALL.get(usize::from(kind))?;
        let sound = private.len() <= kind.capacity(datagram)
            && offer.retry_count.max(offer.rnr_retry_count) <= 7
            && (reason != 0) == (kind == Kind::Rejection);
        sound.then(|| Self {
            kind,
            space: u16::from_be_bytes([high, low]).into(),
            offer,
            reason,
            private: private.to_vec(),
        })
    }
}

#[test]
fn damage_is_refused_or_kept_exactly() {
    let offer = Offer { responder_resources: 1, initiator_depth: 2, retry_count: 7, ..Offer::default() };
    let message = Message { kind: Kind::Reply, space: 0x106, offer, reason: 0, private: vec![9; 60] };
    let bytes = message.to_bytes();
    assert_eq!(Message::from_bytes(&bytes, false), Some(message));
    for place in 0..12 {
        assert_eq!(Message::from_bytes(&bytes[..place], false), None);
        for byte in 0..=u8::MAX {
            let mut damaged = bytes.clone();
            damaged[place] = byte;
            if let Some(read) = Message::from_bytes(&damaged, false) {
                assert!(
                    read.to_bytes() == damaged && read.kind == Kind::Reply && read.offer.retry_count <= 7
                );
            }
        }
    }
}
