//! The transport's part of a received frame. Nothing in it is trusted.

use hwmodel::Layout;
use hwmodel::roce::{Bth, Operation};

pub(super) use crate::port::frame::take;

/// Takes immediate data off the front of `bytes`.
#[inline(always)]
pub(super) fn take_immediate(bytes: &mut &[u8]) -> Option<u32> {
    let (immediate, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u32::from_be_bytes(*immediate))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Packet<'a> {
    /// From the base transport header to the end of the payload. As one slice it is passed in registers.
    bytes: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Takes the bytes from the base transport header up to the invariant CRC.
    #[inline(always)]
    pub(super) fn new(transport: &'a [u8]) -> Option<Self> {
        let pad = Bth(*transport.first_chunk()?).pad();
        Self::unpadded(&transport[..transport.len() - usize::from(pad)])
    }

    #[inline(always)]
    pub(super) fn unpadded(bytes: &'a [u8]) -> Option<Self> {
        (bytes.len() >= Bth::SIZE).then_some(Self { bytes })
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline(always)]
    pub(super) fn bth(&self) -> Bth {
        Bth::from_prefix(&self.bytes[..Bth::SIZE])
    }

    /// A copy in `room`, with another body.
    pub(super) fn with_body<'b>(self, body: &[u8], room: &'b mut Vec<u8>) -> Packet<'b> {
        self.bytes[..Bth::SIZE].clone_into(room);
        room.extend_from_slice(body);
        Packet { bytes: room }
    }

    /// The extended headers and the payload.
    #[inline(always)]
    pub(super) fn body(&self) -> &'a [u8] {
        &self.bytes[Bth::SIZE..]
    }

    #[inline(always)]
    pub(super) fn is_response(&self) -> bool {
        (Operation::RDMA_READ_RESPONSE_FIRST.0..=Operation::ATOMIC_ACKNOWLEDGE.0)
            .contains(&self.bth().operation().0)
    }
}
