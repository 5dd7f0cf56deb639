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
    bth: &'a [u8; Bth::SIZE],
    /// The extended headers and the payload.
    pub(super) body: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Takes the bytes from the base transport header up to the invariant CRC.
    #[inline(always)]
    pub(super) fn new(transport: &'a [u8]) -> Option<Self> {
        let (bth, rest) = transport.split_first_chunk()?;
        Some(Self { bth, body: &rest[..rest.len().checked_sub(Bth(*bth).pad().into())?] })
    }

    #[inline(always)]
    pub(super) fn bth(&self) -> Bth {
        Bth(*self.bth)
    }

    #[inline(always)]
    pub(super) fn is_response(&self) -> bool {
        (Operation::RDMA_READ_RESPONSE_FIRST.0..=Operation::ATOMIC_ACKNOWLEDGE.0)
            .contains(&self.bth().operation().0)
    }
}
