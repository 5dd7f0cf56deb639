//! Recognising a connected peer's frames by comparison, without parsing them.

use hwmodel::Layout;
use hwmodel::roce::{
    Bth, EthernetHeader, ICRC_BYTES, Ipv4Header, Operation, PROTOCOL_UDP, UDP_PORT, UdpHeader,
};

use super::headers::{BEFORE_PSN, PLAIN_HEADERS, PLAIN_UDP};
use super::packet::Packet;

/// Where the words of a plain frame start that hold what a connection fixes, and which of their bits it does: the MACs,
/// type and IP version; the IP addresses; and the transport, its version, the partition but for its membership bit, and
/// the queue pair.
const PREDICTED: [(usize, u64); 4] = [(0, !0), (7, !0), (26, !0), (PLAIN_HEADERS, 0xe00f_7fff_00ff_ffff)];

#[inline(always)]
fn predicted_word(headers: &[u8; PLAIN_HEADERS + Bth::SIZE], word: usize) -> u64 {
    let (at, mask) = PREDICTED[word];
    u64::from_ne_bytes(headers[at..].as_chunks().0[0]) & mask.to_be()
}

/// The [`PREDICTED`] words of a peer's frames.
pub(super) struct Prediction([u64; 4]);

impl Prediction {
    /// It has bits that no frame's words do.
    pub(super) const NONE: Self = Self([!0; 4]);

    /// For the answers to frames with these headers. `bth` names the queue pair that they are for.
    pub(super) fn answering(sent: &[u8; PLAIN_HEADERS], bth: Bth) -> Self {
        let mut reply = [0; PLAIN_HEADERS + Bth::SIZE];
        reply[..PLAIN_HEADERS].copy_from_slice(sent);
        reply[PLAIN_HEADERS..].copy_from_slice(&bth.0);
        reply[..12].rotate_left(6);
        reply[PLAIN_UDP - 8..PLAIN_UDP].rotate_left(4);
        Self(std::array::from_fn(|word| predicted_word(&reply, word)))
    }

    /// Takes the packet from a plain frame that fits, faster than the parser does. That may accept a frame which this
    /// does not.
    #[inline(always)]
    pub(super) fn recognise<'a>(&self, frame: &'a [u8]) -> Option<Packet<'a>> {
        let headers = frame.first_chunk()?;
        let differs = |word: usize| predicted_word(headers, word) != self.0[word];
        if differs(0) || differs(1) || differs(2) || differs(3) {
            return None;
        }
        let ip = || Ipv4Header::from_prefix(&headers[EthernetHeader::SIZE..]);
        let udp = || UdpHeader::from_prefix(&headers[PLAIN_UDP..]);
        // A frame that has its invariant CRC goes the long way, where that is checked.
        let udp_len = (frame.len() - PLAIN_UDP + ICRC_BYTES) as u16;
        let same = ip().protocol() == PROTOCOL_UDP
            && udp().dest() == UDP_PORT
            && udp().length() == udp_len
            && ip().tot_len() == udp_len.wrapping_add(Ipv4Header::SIZE as u16);
        same.then(|| Packet::new(&frame[PLAIN_HEADERS..]))?
    }
}

/// What makes a frame the same as a plain one that has been checked, but for its sequence number and its body.
pub(super) struct Repeat {
    headers: [u8; BEFORE_PSN],
    pub(super) frame_len: usize,
    packet_len: usize,
}

impl Repeat {
    #[inline(always)]
    pub(super) fn of(frame: &[u8], packet: Packet<'_>) -> Option<Self> {
        Some(Self { headers: *frame.first_chunk()?, frame_len: frame.len(), packet_len: packet.len() })
    }

    #[inline(always)]
    pub(super) fn operation(&self) -> Operation {
        Bth::from_prefix(&self.headers[PLAIN_HEADERS..]).operation()
    }

    /// `frame` must have the same length.
    #[inline(always)]
    pub(super) fn recognise<'a>(&self, frame: &'a [u8]) -> Option<Packet<'a>> {
        let packet = Packet::unpadded(frame.get(PLAIN_HEADERS..)?.get(..self.packet_len)?)?;
        let headers: &[u8; BEFORE_PSN] = frame.first_chunk()?;
        // In pieces, or the compiler makes a call.
        (headers[..48] == self.headers[..48] && headers[48..] == self.headers[48..]).then_some(packet)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_may_differ_only_from_its_sequence_number_on() {
        let frame = [0; 62];
        let last = Repeat::of(&frame, Packet::new(&frame[PLAIN_HEADERS..]).unwrap()).unwrap();
        for at in 0..frame.len() {
            let mut other = frame;
            other[at] = 1;
            assert_eq!(last.recognise(&other).is_some(), at >= 50, "byte {at}");
        }
    }
}
