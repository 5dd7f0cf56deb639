//! Finds the headers of any Ethernet frame, and computes its checksums. Nothing in a frame is trusted.

use std::ops::Range;

use hwmodel::roce::{
    EtherType, EthernetHeader, Ipv4Header, Ipv6Header, PROTOCOL_TCP, PROTOCOL_UDP, TcpHeader, UdpHeader,
    VlanHeader,
};
use hwmodel::{Layout, Mac};

use crate::port::frame::{header, take};

const MAX_TAGS: usize = 2;
/// The bits of `frag_off` that only a fragment has.
const IPV4_FRAGMENT: u16 = 0x3fff;
const IPV6_FRAGMENT: u8 = 44;
/// Hop-by-hop options, routing and destination options, whose second byte is a length.
const IPV6_EXTENSIONS: [u8; 3] = [0, 43, 60];

pub(super) fn destination(frame: &[u8]) -> Mac {
    EthernetHeader::from_prefix(frame).destination()
}

/// The ones' complement sum of 16-bit words, begun with `start`.
pub(super) fn sum(start: u32, bytes: &[u8]) -> u16 {
    let (words, odd) = bytes.as_chunks();
    let words = words.iter().map(|&word| u64::from(u16::from_be_bytes(word))).sum::<u64>();
    let total = u64::from(start) + words + odd.first().map_or(0, |&byte| u64::from(byte) << 8);
    // Adding the carries back in is a division by 0xffff, which leaves zero only for zero.
    total.checked_sub(1).map_or(0, |less| (less % 0xffff + 1) as u16)
}

#[derive(Clone, Copy)]
pub(super) enum Ip {
    V4(Ipv4Header),
    V6(Ipv6Header),
}

#[derive(Clone)]
pub(super) struct Network {
    pub(super) ip: Ip,
    /// Where the header lies in the frame, with its options or extensions.
    pub(super) at: Range<usize>,
    pub(super) protocol: u8,
    pub(super) fragment: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Transport {
    Tcp(TcpHeader),
    Udp(UdpHeader),
}

impl Transport {
    pub(super) fn ports(self) -> (u16, u16) {
        match self {
            Self::Tcp(tcp) => (tcp.source(), tcp.dest()),
            Self::Udp(udp) => (udp.source(), udp.dest()),
        }
    }

    pub(super) fn len(self) -> usize {
        match self {
            Self::Tcp(tcp) => usize::from(tcp.doff()) * 4,
            Self::Udp(_) => UdpHeader::SIZE,
        }
    }
}

pub(super) struct Headers<'a> {
    pub(super) frame: &'a [u8],
    pub(super) ethernet: EthernetHeader,
    /// The outer one, whose kind is the Ethernet header's type.
    pub(super) tag: Option<VlanHeader>,
    /// The type after the tags.
    pub(super) ether_type: EtherType,
    pub(super) network: Option<Network>,
    /// It follows the network header. A fragment has none.
    pub(super) transport: Option<Transport>,
}

impl<'a> Headers<'a> {
    /// It does not look at IP's lengths, which mean nothing in a message that is still to be segmented.
    pub(super) fn parse(frame: &'a [u8]) -> Self {
        let rest = &mut &*frame;
        let ethernet: EthernetHeader = take(rest).unwrap_or_default();
        let (mut ether_type, mut tag) = (ethernet.ether_type(), None);
        for _ in 0..MAX_TAGS {
            if matches!(ether_type, EtherType::VLAN | EtherType::SERVICE_VLAN)
                && let Some(next) = take::<VlanHeader>(rest)
            {
                (ether_type, tag) = (next.ether_type(), tag.or(Some(next)));
            }
        }
        let network = Network::parse(frame, ether_type, frame.len() - rest.len());
        let transport = network.as_ref().filter(|network| !network.fragment).and_then(|network| {
            let at = network.at.end;
            match network.protocol {
                PROTOCOL_TCP => {
                    header(frame, at).map(Transport::Tcp).filter(|tcp| tcp.len() >= TcpHeader::SIZE)
                }
                PROTOCOL_UDP => header(frame, at).map(Transport::Udp),
                _ => None,
            }
        });
        Self { frame, ethernet, tag, ether_type, network, transport }
    }

    /// The source and the destination address.
    pub(super) fn addresses(&self) -> Option<(&'a [u8], &'a [u8])> {
        let Network { ip, at, .. } = self.network.as_ref()?;
        let (end, len) = match ip {
            Ip::V4(_) => (Ipv4Header::SIZE, 4),
            Ip::V6(_) => (Ipv6Header::SIZE, 16),
        };
        Some(self.frame[at.start + end - 2 * len..at.start + end].split_at(len))
    }

    /// The transport header and its payload, without Ethernet's padding. `None` if IP's length is impossible.
    pub(super) fn segment(&self) -> Option<&'a [u8]> {
        let Network { ip, at, .. } = self.network.as_ref()?;
        let len = match ip {
            Ip::V4(ip) => ip.tot_len().into(),
            Ip::V6(ip) => Ipv6Header::SIZE + usize::from(ip.payload_len()),
        };
        self.frame
            .get(at.end..at.start + len)
            .filter(|segment| self.transport.is_some_and(|t| t.len() <= segment.len()))
    }

    /// The sum of a TCP or UDP segment and its pseudo-header, which is 0xffff if its checksum is right.
    pub(super) fn transport_sum(&self) -> Option<u16> {
        let ((source, destination), segment) = (self.addresses()?, self.segment()?);
        let start = u32::from(self.network.as_ref()?.protocol) + segment.len() as u32;
        Some([source, destination, segment].into_iter().fold(start, |total, part| sum(total, part).into())
            as u16)
    }
}

impl Network {
    fn parse(frame: &[u8], ether_type: EtherType, start: usize) -> Option<Self> {
        let network = match ether_type {
            EtherType::IPV4 => {
                let ip = header(frame, start).filter(|ip: &Ipv4Header| ip.version() == 4 && ip.ihl() >= 5)?;
                let (at, fragment) =
                    (start..start + usize::from(ip.ihl()) * 4, ip.frag_off() & IPV4_FRAGMENT != 0);
                Self { ip: Ip::V4(ip), at, protocol: ip.protocol(), fragment }
            }
            EtherType::IPV6 => {
                let ip = header(frame, start).filter(|ip: &Ipv6Header| ip.version() == 6)?;
                let (mut end, mut protocol) = (start + Ipv6Header::SIZE, ip.next_header());
                while IPV6_EXTENSIONS.contains(&protocol) {
                    let &[next, len] = frame.get(end..)?.first_chunk()?;
                    (end, protocol) = (end + (usize::from(len) + 1) * 8, next);
                }
                let fragment = protocol == IPV6_FRAGMENT;
                let protocol = if fragment { *frame.get(end)? } else { protocol };
                Self { ip: Ip::V6(ip), at: start..end, protocol, fragment }
            }
            _ => return None,
        };
        (network.at.end <= frame.len()).then_some(network)
    }
}
