//! TCP and UDP packets as the RFCs lay them out.

use std::net::{IpAddr, SocketAddr};

use super::mac;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const CUSTOMER: u16 = 0x8100;
pub const SERVICE: u16 = 0x88a8;
pub const FIN: u8 = 0x01;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
pub const CWR: u8 = 0x80;

#[derive(Clone, Debug)]
pub struct Packet {
    pub to: [u8; 6],
    /// Its type and its control information.
    pub tag: Option<(u16, u16)>,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// It has IPv4 options or an IPv6 extension header, and TCP options.
    pub options: bool,
    pub id: u16,
    pub protocol: u8,
    pub sequence: u32,
    pub flags: u8,
    pub payload: Vec<u8>,
}

/// RFC 1071's sum, with the carry brought round at each step.
pub fn sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([word[0], *word.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    })
}

#[test]
fn the_sum_is_that_of_the_rfc() {
    assert_eq!(sum(&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]), 0xddf2);
}

fn octets(address: SocketAddr) -> Vec<u8> {
    match address.ip() {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

pub fn padded(mut frame: Vec<u8>) -> Vec<u8> {
    frame.resize(frame.len().max(60), 0);
    frame
}

impl Packet {
    /// For the function with this number.
    pub fn to(function: u8, protocol: u8, len: usize) -> Self {
        Self {
            to: mac(function),
            tag: None,
            source: "192.0.2.1:1000".parse().unwrap(),
            destination: "198.51.100.2:2000".parse().unwrap(),
            options: false,
            id: 0xfffe,
            protocol,
            sequence: 0xffff_ff00,
            flags: ACK,
            payload: (0..len).map(|at| (at % 251 + 1) as u8).collect(),
        }
    }

    pub fn between(self, source: &str, destination: &str) -> Self {
        Self { source: source.parse().unwrap(), destination: destination.parse().unwrap(), ..self }
    }

    /// Both protocols over both versions of IP, with and without options.
    pub fn kinds(function: u8, len: usize) -> impl Iterator<Item = Self> {
        (0..8).map(move |kind| {
            let packet = Self { options: kind & 2 != 0, ..Self::to(function, [TCP, UDP][kind & 1], len) };
            if kind < 4 { packet } else { packet.between("[2001:db8::1]:1000", "[2001:db8:f::2]:2000") }
        })
    }

    pub fn frame(&self) -> Vec<u8> {
        self.with_checksums(None, None)
    }

    /// With these in place of the right checksums of IPv4 and of the transport.
    pub fn with_checksums(&self, ip: Option<u16>, transport: Option<u16>) -> Vec<u8> {
        let (segment, addresses) = (self.segment(transport), self.addresses());
        let mut frame = [self.to, mac(9)].concat();
        frame.extend(self.tag.iter().flat_map(|&(kind, tci)| [kind, tci]).flat_map(u16::to_be_bytes));
        if self.source.is_ipv4() {
            let options: &[u8] = if self.options { &[0x94, 4, 0, 0, 1, 1, 1, 0] } else { &[] };
            let len = ((20 + options.len() + segment.len()) as u16).to_be_bytes();
            let (start, rest) = ([0x45 + options.len() as u8 / 4, 0], [0x40, 0, 64, self.protocol, 0, 0]);
            let mut header = [&start[..], &len, &self.id.to_be_bytes(), &rest, &addresses, options].concat();
            let check = ip.unwrap_or(!sum(&header));
            header[10..12].copy_from_slice(&check.to_be_bytes());
            [frame, vec![0x08, 0x00], header, segment].concat()
        } else {
            let (next, extension) = if self.options {
                (60, vec![self.protocol, 0, 1, 4, 0, 0, 0, 0])
            } else {
                (self.protocol, vec![])
            };
            let [high, low] = ((extension.len() + segment.len()) as u16).to_be_bytes();
            [frame, vec![0x86, 0xdd, 0x60, 0, 0, 0, high, low, next, 64], addresses, extension, segment]
                .concat()
        }
    }

    fn addresses(&self) -> Vec<u8> {
        [octets(self.source), octets(self.destination)].concat()
    }

    fn segment(&self, check: Option<u16>) -> Vec<u8> {
        let mut segment = [self.source.port(), self.destination.port()].map(u16::to_be_bytes).concat();
        if self.protocol == TCP {
            segment.extend(self.sequence.to_be_bytes());
            segment.extend([
                0,
                0,
                0,
                7,
                if self.options { 0x60 } else { 0x50 },
                self.flags,
                1,
                0,
                0,
                0,
                0,
                0,
            ]);
            segment.extend(if self.options { &[1; 4][..] } else { &[] });
        } else {
            segment.extend([8 + self.payload.len() as u16, 0].map(u16::to_be_bytes).concat());
        }
        segment.extend(&self.payload);
        let [high, low] = (segment.len() as u16).to_be_bytes();
        let right = !sum(&[&self.addresses()[..], &[0, self.protocol, high, low], &segment].concat());
        let at = if self.protocol == TCP { 16 } else { 6 };
        segment[at..at + 2].copy_from_slice(&check.unwrap_or(right).to_be_bytes());
        segment
    }
}
