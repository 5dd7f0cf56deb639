//! Taking a received frame apart. Nothing in a frame is trusted.

use hwmodel::roce::{
    Bth, EtherType, EthernetHeader, ICRC_BYTES, Ipv4Header, Ipv6Header, Operation, PROTOCOL_UDP, UDP_PORT,
    UdpHeader, VlanHeader,
};
use hwmodel::{Layout, Mac};

/// Takes a header off the front of `bytes`.
#[inline(always)]
pub(super) fn take<H: Layout>(bytes: &mut &[u8]) -> Option<H> {
    bytes.split_off(..H::SIZE).map(H::from_prefix)
}

/// Takes immediate data off the front of `bytes`.
#[inline(always)]
pub(super) fn take_immediate(bytes: &mut &[u8]) -> Option<u32> {
    let (immediate, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u32::from_be_bytes(*immediate))
}

/// The transport's part of a frame.
#[derive(Clone, Copy, Debug)]
pub(super) struct Packet<'a> {
    bth: &'a [u8; Bth::SIZE],
    /// The extended headers and the payload.
    pub(super) body: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Takes what follows a UDP header with this length. The invariant CRC may be absent.
    #[inline(always)]
    pub(super) fn new(datagram: &'a [u8], udp_len: u16) -> Option<Self> {
        let (bth, rest) = datagram.split_first_chunk()?;
        let overhead = UdpHeader::SIZE + Bth::SIZE + usize::from(Bth(*bth).pad()) + ICRC_BYTES;
        Some(Self { bth, body: rest.get(..usize::from(udp_len).checked_sub(overhead)?)? })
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

/// The network's part of a frame.
#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope<'a> {
    pub(super) ethernet: EthernetHeader,
    /// Zero when the frame has no tag.
    pub(super) vlan: u16,
    /// The whole IPv4 or IPv6 header.
    pub(super) ip: &'a [u8],
}

impl<'a> Envelope<'a> {
    /// `None` for anything but a whole, well-formed RoCE v2 frame.
    #[inline(always)]
    pub(super) fn open(frame: &'a [u8]) -> Option<(Self, Packet<'a>)> {
        let rest = &mut &*frame;
        let ethernet: EthernetHeader = take(rest)?;
        let (ether_type, vlan) = match ethernet.ether_type() {
            EtherType::VLAN => take::<VlanHeader>(rest).map(|tag| (tag.ether_type(), tag.id()))?,
            other => (other, 0),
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
        take::<UdpHeader>(rest).filter(|udp| udp.dest() == UDP_PORT && udp.length() == udp_len)?;
        Some((Self { ethernet, vlan, ip }, Packet::new(rest, udp_len)?))
    }

    pub(super) fn is_ipv6(&self) -> bool {
        self.ip.len() == Ipv6Header::SIZE
    }

    pub(super) fn source(&self) -> Mac {
        self.ethernet.source()
    }
}
