//! What the device does to a message that it sends: it inserts a VLAN tag, segments, fills in checksums and pads.

use hwmodel::Layout;
use hwmodel::roce::{EtherType, EthernetHeader};
use hwmodel::wqe::EthernetSegment;

use super::headers::{Headers, Ip, Network, Transport, sum};
use crate::device::queues::WqeError;

/// Ethernet's shortest frame, without its check sequence.
const MIN_FRAME_BYTES: usize = 60;
/// Where a VLAN tag goes: after the two addresses.
pub(super) const TAG_AT: usize = 12;

/// The bytes of one WQE, and the frames that they become.
pub(super) struct Message {
    bytes: Vec<u8>,
    options: EthernetSegment,
    /// The length of the headers that each frame repeats, if it is segmented.
    repeated: Option<usize>,
}

impl Message {
    pub(super) fn whole(mut bytes: Vec<u8>, options: EthernetSegment) -> Result<Self, WqeError> {
        if bytes.len() < EthernetHeader::SIZE {
            return Err(WqeError::TooShort(bytes.len()));
        }
        if options.insert_vlan() {
            let kind = if options.service_tag() { EtherType::SERVICE_VLAN } else { EtherType::VLAN };
            bytes.splice(TAG_AT..TAG_AT, [kind.0, options.vlan_tci()].into_iter().flat_map(u16::to_be_bytes));
        }
        Ok(Self { bytes, options, repeated: None })
    }

    /// The first `inline` bytes were in the WQE.
    pub(super) fn segmented(
        bytes: Vec<u8>,
        options: EthernetSegment,
        inline: usize,
    ) -> Result<Self, WqeError> {
        let Headers { network, transport, .. } = Headers::parse(&bytes[..inline]);
        if network
            .zip(transport)
            .is_none_or(|(network, transport)| network.at.end + transport.len() != inline)
        {
            return Err(WqeError::Malformed("an LSO must inline exactly its headers, up to TCP's or UDP's"));
        }
        if options.mss() == 0 {
            return Err(WqeError::Malformed("an LSO needs an MSS"));
        }
        Ok(Self { bytes, options, repeated: Some(inline) })
    }

    pub(super) fn frames(&self) -> usize {
        self.repeated.map_or(1, |len| (self.bytes.len() - len).div_ceil(self.options.mss().into()).max(1))
    }

    pub(super) fn frame(&self, index: usize) -> Vec<u8> {
        let mut frame = self.repeated.map_or_else(|| self.bytes.clone(), |len| self.segment(len, index));
        fill_checksums(&mut frame, self.options);
        frame.resize(frame.len().max(MIN_FRAME_BYTES), 0);
        frame
    }

    fn segment(&self, headers_len: usize, index: usize) -> Vec<u8> {
        let ((headers, payload), mss) = (self.bytes.split_at(headers_len), usize::from(self.options.mss()));
        let mut frame = [headers, payload.chunks(mss).nth(index).unwrap_or_default()].concat();
        let Headers { network: Some(Network { ip, at, .. }), transport: Some(transport), .. } =
            Headers::parse(headers)
        else {
            return frame;
        };
        let len_from = |start: usize| (frame.len() - start) as u16;
        let (ip_len, transport_len) = (len_from(at.start), len_from(at.end));
        match ip {
            Ip::V4(mut ip) => {
                put(&mut frame, at.start, ip.set_id(ip.id().wrapping_add(index as u16)).set_tot_len(ip_len))
            }
            Ip::V6(mut ip) => {
                put(&mut frame, at.start, ip.set_payload_len(ip_len.wrapping_sub(ip.0.len() as u16)))
            }
        }
        match transport {
            Transport::Tcp(mut tcp) => {
                let last = index + 1 == self.frames();
                tcp.set_seq(tcp.seq().wrapping_add((index * mss) as u32));
                tcp.set_cwr(tcp.cwr() && index == 0);
                tcp.set_fin(tcp.fin() && last);
                put(&mut frame, at.end, tcp.set_psh(tcp.psh() && last));
            }
            Transport::Udp(mut udp) => put(&mut frame, at.end, udp.set_length(transport_len)),
        }
        frame
    }
}

fn put(frame: &mut [u8], at: usize, header: &impl Layout) {
    frame[at..][..header.as_bytes().len()].copy_from_slice(header.as_bytes());
}

/// Whatever the checksum fields hold is ignored, and so is a request for one that the frame does not have.
fn fill_checksums(frame: &mut [u8], options: EthernetSegment) {
    let headers = Headers::parse(frame);
    let (total, transport) = (headers.transport_sum(), headers.transport);
    let Some(Network { ip, at, .. }) = headers.network else { return };
    // Adding a field's complement takes the field out of a sum.
    let checksum = |total: u16, field: u16| !sum(total.into(), &(!field).to_be_bytes());
    if let (Ip::V4(mut ip), true) = (ip, options.l3_checksum()) {
        let check = checksum(sum(0, &frame[at.clone()]), ip.check());
        put(frame, at.start, ip.set_check(check));
    }
    match transport.zip(total).filter(|_| options.l4_checksum()) {
        Some((Transport::Tcp(mut tcp), total)) => {
            put(frame, at.end, tcp.set_check(checksum(total, tcp.check())))
        }
        Some((Transport::Udp(mut udp), total)) => {
            // Zero would mean that there is none.
            let check = Some(checksum(total, udp.check())).filter(|&check| check != 0).unwrap_or(u16::MAX);
            put(frame, at.end, udp.set_check(check));
        }
        None => {}
    }
}
