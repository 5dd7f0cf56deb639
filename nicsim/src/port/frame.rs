//! The one parser of RoCE v2 frames, and their invariant CRC. Nothing in a frame is trusted.

use std::net::IpAddr;

use hwmodel::roce::{
    Bth, EtherType, EthernetHeader, ICRC_BYTES, Ipv4Header, Ipv6Header, PROTOCOL_UDP, UDP_PORT, UdpHeader,
    VlanHeader,
};
use hwmodel::{Gid, Layout, Mac};

/// The byte of the base transport header that switches may change, and the CRC leaves out.
pub(crate) const CONGESTION_BYTE: usize = 4;

/// The header at an offset, if the frame is long enough.
#[inline(always)]
pub(crate) fn header<H: Layout>(frame: &[u8], at: usize) -> Option<H> {
    frame.get(at..at + H::SIZE).map(H::from_prefix)
}

/// Takes a header off the front of `bytes`.
#[inline(always)]
pub(crate) fn take<H: Layout>(bytes: &mut &[u8]) -> Option<H> {
    bytes.split_off(..H::SIZE).map(H::from_prefix)
}

/// Whether it is the broadcast address or a multicast one.
#[inline(always)]
pub(crate) fn is_group(mac: Mac) -> bool {
    mac.0[0] & 1 != 0
}

/// A RoCE v2 frame that is whole, but for its invariant CRC perhaps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoceFrame<'a> {
    pub(crate) ethernet: EthernetHeader,
    pub(crate) tag: Option<VlanHeader>,
    /// The whole IPv4 or IPv6 header.
    pub(crate) ip: &'a [u8],
    udp: UdpHeader,
    /// From the base transport header up to the CRC.
    pub(crate) transport: &'a [u8],
    /// Where `transport` starts in the frame.
    pub(crate) offset: usize,
    /// Empty, or the CRC and perhaps Ethernet's padding.
    trailer: &'a [u8],
}

impl<'a> RoceFrame<'a> {
    #[inline(always)]
    pub(crate) fn parse(frame: &'a [u8]) -> Option<Self> {
        let rest = &mut &*frame;
        let ethernet: EthernetHeader = take(rest)?;
        let (ether_type, tag) = match ethernet.ether_type() {
            EtherType::VLAN => take::<VlanHeader>(rest).map(|tag| (tag.ether_type(), Some(tag)))?,
            other => (other, None),
        };
        let network = *rest;
        let udp_len = match ether_type {
            EtherType::IPV4 => take::<Ipv4Header>(rest)
                .filter(|ip| ip.version() == 4 && ip.ihl() == 5 && ip.protocol() == PROTOCOL_UDP)?
                .tot_len()
                .checked_sub(Ipv4Header::SIZE as u16)?,
            EtherType::IPV6 => take::<Ipv6Header>(rest)
                .filter(|ip| ip.version() == 6 && ip.next_header() == PROTOCOL_UDP)?
                .payload_len(),
            _ => return None,
        };
        let ip = &network[..network.len() - rest.len()];
        let udp = take::<UdpHeader>(rest).filter(|udp| udp.dest() == UDP_PORT && udp.length() == udp_len)?;
        let len =
            usize::from(udp_len).checked_sub(UdpHeader::SIZE + ICRC_BYTES).filter(|&len| len >= Bth::SIZE)?;
        let (transport, trailer) = rest.split_at_checked(len)?;
        Some(Self { ethernet, tag, ip, udp, transport, offset: frame.len() - rest.len(), trailer })
    }

    pub(crate) fn is_ipv6(&self) -> bool {
        self.ip.len() == Ipv6Header::SIZE
    }

    pub(crate) fn source(&self) -> Mac {
        self.ethernet.source()
    }

    /// Zero when the frame has no tag.
    pub(crate) fn vlan(&self) -> u16 {
        self.tag.map_or(0, |tag| tag.id())
    }

    pub(crate) fn destination(&self) -> Gid {
        if self.is_ipv6() {
            Ipv6Header::from_prefix(self.ip).destination()
        } else {
            IpAddr::from(Ipv4Header::from_prefix(self.ip).daddr()).into()
        }
    }

    pub(crate) fn bth(&self) -> Bth {
        Bth::from_prefix(self.transport)
    }

    /// Where the packet ends, with its CRC.
    pub(crate) fn end(&self) -> usize {
        self.offset + self.transport.len() + ICRC_BYTES
    }

    /// Whether anything but the right CRC follows the payload. On a ring, most frames have none.
    #[inline]
    pub(crate) fn has_wrong_icrc(&self) -> bool {
        !self.trailer.is_empty() && !self.trailer.starts_with(&self.icrc())
    }

    /// The CRC-32 of the packet, with ones in the fields that may change on the way, behind eight bytes of ones.
    fn icrc(&self) -> [u8; ICRC_BYTES] {
        let mut crc = crc32fast::Hasher::new();
        crc.update(&[0xff; 8]);
        if self.is_ipv6() {
            let mut ip = Ipv6Header::from_prefix(self.ip);
            crc.update(ip.set_traffic_class(!0).set_flow_label(0xf_ffff).set_hop_limit(!0).as_bytes());
        } else {
            crc.update(Ipv4Header::from_prefix(self.ip).set_tos(!0).set_ttl(!0).set_check(!0).as_bytes());
        }
        crc.update({ self.udp }.set_check(!0).as_bytes());
        crc.update(&self.transport[..CONGESTION_BYTE]);
        crc.update(&[0xff]);
        crc.update(&self.transport[CONGESTION_BYTE + 1..]);
        crc.finalize().to_le_bytes()
    }
}

/// Appends the invariant CRC to a RoCE frame that ends just before it. Other frames stay as they are.
pub fn seal(frame: &mut Vec<u8>) {
    if let Some(icrc) = RoceFrame::parse(frame).filter(|roce| roce.trailer.is_empty()).map(|roce| roce.icrc())
    {
        frame.extend(icrc);
    }
}
