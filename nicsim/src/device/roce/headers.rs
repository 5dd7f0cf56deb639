//! Ready-made headers for a frame, up to the end of its base transport header.

use hwmodel::roce::{Bth, EthernetHeader, Ipv4Header, Ipv6Header, UdpHeader, VlanHeader};
use hwmodel::{Layout, Psn};

pub(super) const MAX_HEADERS: usize =
    EthernetHeader::SIZE + VlanHeader::SIZE + Ipv6Header::SIZE + UdpHeader::SIZE;
/// Untagged IPv4, which nearly all traffic is.
pub(super) const PLAIN_HEADERS: usize = EthernetHeader::SIZE + Ipv4Header::SIZE + UdpHeader::SIZE;
/// Plain headers, up to the word that has the sequence number.
pub(super) const BEFORE_PSN: usize = PLAIN_HEADERS + Bth::SIZE - 4;
pub(super) const PLAIN_UDP: usize = PLAIN_HEADERS - UdpHeader::SIZE;

#[derive(Clone, Copy, Debug)]
pub(super) struct Headers {
    pub(super) bytes: [u8; MAX_HEADERS + Bth::SIZE],
    /// How much longer they are than plain ones.
    pub(super) extra: u8,
}

impl Default for Headers {
    fn default() -> Self {
        Self { bytes: [0; _], extra: 0 }
    }
}

impl Headers {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        PLAIN_HEADERS + usize::from(self.extra) + Bth::SIZE
    }

    /// Writes them at the start of `frame`.
    #[inline(always)]
    pub(super) fn write(&self, frame: &mut [u8], psn: Psn, ack_request: bool) {
        let (fixed, last) = frame[..self.len()].split_at_mut(self.len() - 4);
        last.copy_from_slice(&Bth::new().set_psn(psn).set_ack_request(ack_request).0[Bth::SIZE - 4..]);
        match self.extra {
            0 => fixed[..BEFORE_PSN].copy_from_slice(&self.bytes[..BEFORE_PSN]),
            _ => copy_longer(&self.bytes, fixed),
        }
    }
}

#[inline(never)]
fn copy_longer(from: &[u8], into: &mut [u8]) {
    into.copy_from_slice(&from[..into.len()]);
}
