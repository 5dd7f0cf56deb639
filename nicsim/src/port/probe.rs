//! A question between two simulated functions: do you still owe this queue pair's peer a reply?
//!
//! A card answers within microseconds, so a timeout means a loss. A model answers when its process runs. So before a
//! requester counts a timeout it sends a probe, which queues behind its packets as the answer queues behind the replies.
//! Probes are no part of the modelled network: no fault, capture, counter or link sees them.

use hwmodel::roce::{EtherType, EthernetHeader};
use hwmodel::{Layout, Mac, Psn, Qpn};

/// IEEE 802's first type for local experiments.
const ETHER_TYPE: EtherType = EtherType(0x88b5);
const FRAME_BYTES: usize = EthernetHeader::SIZE + 4 * size_of::<u32>() + size_of::<u64>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Question,
    /// Replies are still to be sent.
    Busy,
    /// All that the responder had to say is ahead of this frame.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Probe {
    pub(crate) kind: Kind,
    pub(crate) requester: Qpn,
    pub(crate) responder: Qpn,
    /// The requester's oldest packet, and its clock, by which it knows an answer that is out of date.
    pub(crate) unacked: Psn,
    pub(crate) asked_at: u64,
}

impl Probe {
    pub(crate) fn frame(self, from: Mac, to: Mac) -> [u8; FRAME_BYTES] {
        let ethernet = *EthernetHeader::new().set_source(from).set_destination(to).set_ether_type(ETHER_TYPE);
        let words = [self.kind as u32, self.requester.0, self.responder.0, self.unacked.value()]
            .map(u32::to_le_bytes);
        let parts = [ethernet.as_bytes(), words.as_flattened(), &self.asked_at.to_le_bytes()];
        let mut bytes = parts.into_iter().flatten();
        std::array::from_fn(|_| *bytes.next().expect("the parts fill the frame"))
    }

    pub(crate) fn parse(frame: &[u8]) -> Option<Self> {
        if frame.len() != FRAME_BYTES || EthernetHeader::from_prefix(frame).ether_type() != ETHER_TYPE {
            return None;
        }
        let (words, asked_at) = frame[EthernetHeader::SIZE..].split_last_chunk()?;
        let word = |index: usize| u32::from_le_bytes(words.as_chunks().0[index]);
        Some(Self {
            kind: *[Kind::Question, Kind::Busy, Kind::Idle].get(word(0) as usize)?,
            requester: Qpn(word(1)),
            responder: Qpn(word(2)),
            unacked: Psn::new(word(3)),
            asked_at: u64::from_le_bytes(*asked_at),
        })
    }
}
