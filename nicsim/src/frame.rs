//! A frame as links and faults see it: where its RoCE v2 packet lies, and its invariant CRC.

use hwmodel::Layout;
use hwmodel::roce::{
    Bth, EtherType, EthernetHeader, ICRC_BYTES, Ipv4Header, Ipv6Header, PROTOCOL_UDP, UDP_PORT, UdpHeader,
    VlanHeader,
};

/// The byte of the base transport header that switches may change, and the CRC leaves out.
pub(crate) const CONGESTION_BYTE: usize = 4;

/// Offsets in a RoCE v2 frame that is whole, but for its invariant CRC perhaps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outline {
    ip: usize,
    pub(crate) bth: usize,
    pub(crate) icrc: usize,
}

pub(crate) fn header<H: Layout>(frame: &[u8], at: usize) -> Option<H> {
    frame.get(at..at + H::SIZE).map(H::from_prefix)
}

impl Outline {
    #[inline]
    pub(crate) fn of(frame: &[u8]) -> Option<Self> {
        let (ether_type, ip) = match header::<EthernetHeader>(frame, 0)?.ether_type() {
            EtherType::VLAN => (
                header::<VlanHeader>(frame, EthernetHeader::SIZE)?.ether_type(),
                EthernetHeader::SIZE + VlanHeader::SIZE,
            ),
            other => (other, EthernetHeader::SIZE),
        };
        let (protocol, udp) = match ether_type {
            EtherType::IPV4 => (header::<Ipv4Header>(frame, ip)?.protocol(), ip + Ipv4Header::SIZE),
            EtherType::IPV6 => (header::<Ipv6Header>(frame, ip)?.next_header(), ip + Ipv6Header::SIZE),
            _ => return None,
        };
        let datagram = header::<UdpHeader>(frame, udp)?;
        let (bth, icrc) = (udp + UdpHeader::SIZE, udp + usize::from(datagram.length()) - ICRC_BYTES);
        let is_roce = protocol == PROTOCOL_UDP && datagram.dest() == UDP_PORT;
        (is_roce && (bth + Bth::SIZE..=frame.len()).contains(&icrc)).then_some(Self { ip, bth, icrc })
    }

    /// Where the packet ends, with its CRC. Ethernet's padding may follow.
    pub(crate) fn end(self) -> usize {
        self.icrc + ICRC_BYTES
    }

    /// The CRC-32 of the packet, with ones in the fields that may change on the way, behind eight bytes of ones.
    fn crc(self, frame: &[u8]) -> [u8; ICRC_BYTES] {
        let mut crc = crc32fast::Hasher::new();
        crc.update(&[0xff; 8]);
        let (ip, udp) = (&frame[self.ip..], self.bth - UdpHeader::SIZE);
        if udp - self.ip == Ipv4Header::SIZE {
            crc.update(Ipv4Header::from_prefix(ip).set_tos(!0).set_ttl(!0).set_check(!0).as_bytes());
        } else {
            let mut ip = Ipv6Header::from_prefix(ip);
            crc.update(ip.set_traffic_class(!0).set_flow_label(0xf_ffff).set_hop_limit(!0).as_bytes());
        }
        crc.update(UdpHeader::from_prefix(&frame[udp..]).set_check(!0).as_bytes());
        crc.update(&frame[self.bth..][..CONGESTION_BYTE]);
        crc.update(&[0xff]);
        crc.update(&frame[self.bth + CONGESTION_BYTE + 1..self.icrc]);
        crc.finalize().to_le_bytes()
    }
}

/// Appends the invariant CRC to a frame that ends just before it.
pub fn seal(frame: &mut Vec<u8>) {
    if let Some(outline) = Outline::of(frame).filter(|outline| outline.icrc == frame.len()) {
        frame.extend(outline.crc(frame));
    }
}

/// Whether the frame goes on past its payload with anything but the right CRC. On a ring, most have none.
#[inline]
pub(crate) fn has_wrong_icrc(frame: &[u8]) -> bool {
    Outline::of(frame).is_some_and(|outline| {
        frame.len() > outline.icrc && !frame[outline.icrc..].starts_with(&outline.crc(frame))
    })
}
