//! The way to a peer, kept as ready-made Ethernet, IP and UDP headers.

use std::net::IpAddr;

use hwmodel::context::Ads;
use hwmodel::roce::{
    Bth, EtherType, EthernetHeader, ICRC_BYTES, IPV4_DONT_FRAGMENT, Ipv4Header, Ipv6Header, PROTOCOL_UDP,
    UDP_PORT, UdpHeader, VlanHeader, ipv4_checksum,
};
use hwmodel::wqe::AddressVector;
use hwmodel::{Gid, Layout, Mac, Qpn};

use super::headers::{Headers, MAX_HEADERS, PLAIN_HEADERS};
use super::prediction::Prediction;
use crate::device::{Vport, mac_of_lid};
use crate::port::frame::RoceFrame;

/// RoCE v2 source ports have these bits set.
const EPHEMERAL_PORTS: u16 = 0xc000;
/// ECT(0), by which a card tells switches that they may mark congestion.
const ECN_CAPABLE: u8 = 2;

/// The fields of a frame's headers that stay the same from packet to packet.
struct Addressing {
    source_mac: Mac,
    mac: Mac,
    vlan: Option<(u16, u8)>,
    source: IpAddr,
    destination: IpAddr,
    traffic_class: u8,
    hop_limit: u8,
    flow_label: u32,
    udp_port: u16,
}

impl Addressing {
    /// Between two addresses that follow from the MACs, for paths that name no IP address.
    fn link_local(vport: &Vport, mac: Mac) -> Self {
        Self {
            source_mac: vport.mac,
            mac,
            vlan: None,
            source: vport.address.into(),
            destination: mac.to_ipv4().unwrap_or(vport.address).into(),
            traffic_class: 0,
            hop_limit: 1,
            flow_label: 0,
            udp_port: EPHEMERAL_PORTS,
        }
    }

    /// A global route header becomes an IPv6 header, and the service level travels as the VLAN id.
    fn infiniband(vport: &Vport, path: &Ads) -> Self {
        let vlan = (path.sl() != 0).then_some((path.sl().into(), 0));
        let local = Self { vlan, ..Self::link_local(vport, mac_of_lid(path.rlid())) };
        if !path.grh() {
            return local;
        }
        Self {
            source: IpAddr::from(vport.infiniband_gid().0),
            destination: IpAddr::from(path.rgid_rip().0),
            traffic_class: path.tclass(),
            hop_limit: path.hop_limit(),
            flow_label: path.flow_label(),
            ..local
        }
    }

    fn ethernet(vport: &Vport, path: &Ads) -> Result<Self, &'static str> {
        if !vport.roce_enabled {
            return Err("RoCE is not enabled in the vport context");
        }
        let entry = vport.roce_addresses.get(usize::from(path.src_addr_index())).copied().flatten();
        let entry = entry.ok_or("src_addr_index names an empty entry of the RoCE address table")?;
        let source = match entry.source_l3_address() {
            Gid([.., a, b, c, d]) if entry.roce_l3_type() == hwmodel::cmd::ROCE_L3_TYPE_IPV4 => {
                [a, b, c, d].into()
            }
            Gid(octets) => IpAddr::from(octets),
        };
        let destination = path.rgid_rip().to_ip();
        if source.is_ipv4() != destination.is_ipv4() {
            return Err("the source and destination GIDs are of different IP versions");
        }
        Ok(Self {
            source_mac: Mac::from_parts(entry.source_mac_47_32(), entry.source_mac_31_0()),
            mac: Mac::from_parts(path.rmac_47_32(), path.rmac_31_0()),
            vlan: entry.vlan_valid().then_some((entry.vlan_id(), path.eth_prio())),
            source,
            destination,
            traffic_class: path.dscp() << 2 | if path.ecn() == 0 { ECN_CAPABLE } else { path.ecn() },
            hop_limit: path.hop_limit(),
            flow_label: path.flow_label(),
            udp_port: path.udp_sport() | EPHEMERAL_PORTS,
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Route {
    headers: [u8; MAX_HEADERS],
    /// How much longer they are than plain ones.
    extra: u8,
    ipv6: bool,
    vlan: u16,
    /// The base transport header, but for what changes from packet to packet.
    pub(super) bth: Bth,
    pub(super) mac: Mac,
    /// The peer is this function, and frames never reach the wire.
    pub(super) looped: bool,
    /// The sum of the IPv4 header's words, with its length and checksum zero.
    ipv4_sum: u32,
}

impl Route {
    pub(super) fn from_path(vport: &Vport, path: &Ads, bth: Bth) -> Result<Self, &'static str> {
        let addressing = match () {
            () if path.fl() => Addressing::link_local(vport, vport.mac),
            () if vport.is_infiniband() => Addressing::infiniband(vport, path),
            () => Addressing::ethernet(vport, path)?,
        };
        Ok(Self::new(vport, &addressing, bth))
    }

    /// What comes back along it for the queue pair `own`, if that is plain.
    pub(super) fn predict_replies(&self, own: Qpn) -> Prediction {
        match self.headers.first_chunk().filter(|_| self.extra == 0 && !self.looped) {
            Some(sent) => Prediction::answering(sent, *{ self.bth }.set_dest_qpn(own)),
            None => Prediction::NONE,
        }
    }

    /// A datagram's route, from the address vector in its WQE.
    pub(super) fn from_vector(vport: &Vport, vector: &AddressVector, bth: Bth) -> Result<Self, &'static str> {
        let (mac_high, mac_low) = vector.rmac().parts();
        let mut path = Ads::new();
        path.set_fl(vector.fl_mlid() & 0x80 != 0).set_grh(vector.grh()).set_rgid_rip(vector.rgid());
        path.set_rlid(vector.rlid()).set_udp_sport(vector.rlid()).set_src_addr_index(vector.src_addr_index());
        path.set_sl(vector.stat_rate_sl()).set_eth_prio(vector.stat_rate_sl() >> 1);
        path.set_tclass(vector.tclass()).set_dscp(vector.tclass() >> 2).set_ecn(vector.tclass());
        path.set_hop_limit(vector.hop_limit()).set_flow_label(vector.flow_label());
        Self::from_path(
            vport,
            path.set_rmac_47_32(mac_high).set_rmac_31_0(mac_low),
            *{ bth }.set_dest_qpn(vector.dqp()),
        )
    }

    /// Where a queue pair's frames would go before it has a path. None is ever sent.
    pub(super) fn nowhere(vport: &Vport, bth: Bth) -> Self {
        Self::new(vport, &Addressing::link_local(vport, Mac::default()), bth)
    }

    fn new(vport: &Vport, to: &Addressing, bth: Bth) -> Self {
        let mut route = Self {
            headers: [0; MAX_HEADERS],
            extra: 0,
            bth,
            ipv6: to.source.is_ipv6(),
            ipv4_sum: 0,
            vlan: to.vlan.map_or(0, |(id, _)| id),
            mac: to.mac,
            looped: vport.owns(to.mac),
        };
        let mut room = &mut route.headers[..];
        let mut append = |header: &[u8]| {
            room.split_off_mut(..header.len()).expect("it holds the longest headers").copy_from_slice(header);
        };
        let ip_type = if route.ipv6 { EtherType::IPV6 } else { EtherType::IPV4 };
        let ether_type = if to.vlan.is_some() { EtherType::VLAN } else { ip_type };
        append(
            EthernetHeader::new()
                .set_destination(to.mac)
                .set_source(to.source_mac)
                .set_ether_type(ether_type)
                .as_bytes(),
        );
        if let Some((id, priority)) = to.vlan {
            append(VlanHeader::new().set_id(id).set_priority(priority).set_ether_type(ip_type).as_bytes());
        }
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (to.source, to.destination) {
            let mut ip = Ipv4Header::new();
            ip.set_version(4).set_ihl(5).set_tos(to.traffic_class).set_frag_off(IPV4_DONT_FRAGMENT);
            ip.set_ttl(to.hop_limit).set_protocol(PROTOCOL_UDP);
            ip.set_saddr(source.octets()).set_daddr(destination.octets());
            route.ipv4_sum = ip.word_sum();
            append(ip.as_bytes());
        } else {
            let mut ip = Ipv6Header::new();
            ip.set_version(6).set_traffic_class(to.traffic_class).set_flow_label(to.flow_label);
            ip.set_next_header(PROTOCOL_UDP).set_hop_limit(to.hop_limit);
            append(ip.set_source(to.source.into()).set_destination(to.destination.into()).as_bytes());
        }
        append(UdpHeader::new().set_source(to.udp_port).set_dest(UDP_PORT).as_bytes());
        route.extra = (MAX_HEADERS - room.len() - PLAIN_HEADERS) as u8;
        route
    }

    pub(super) fn source_mac(&self) -> Mac {
        EthernetHeader::from_prefix(&self.headers).source()
    }

    #[inline(always)]
    fn len(&self) -> usize {
        PLAIN_HEADERS + usize::from(self.extra)
    }

    /// Bytes from the start of a frame to the end of its base transport header.
    #[inline(always)]
    pub(super) fn overhead(&self) -> usize {
        self.len() + Bth::SIZE
    }

    /// Makes the headers of a frame of `frame_len` bytes. The base transport header also gets the fields of `varying`.
    #[inline(always)]
    pub(super) fn set_headers(&self, Headers { bytes, extra }: &mut Headers, frame_len: usize, varying: Bth) {
        let len = self.len().min(MAX_HEADERS);
        let udp_at = len - UdpHeader::SIZE;
        let udp_len = (frame_len - udp_at + ICRC_BYTES) as u16;
        *extra = self.extra;
        bytes[..MAX_HEADERS].copy_from_slice(&self.headers);
        let mut patch = |at: usize, value: u16| bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
        patch(udp_at + 4, udp_len);
        if self.ipv6 {
            patch(udp_at - Ipv6Header::SIZE + 4, udp_len);
        } else {
            let (ip_at, ip_len) = (udp_at - Ipv4Header::SIZE, udp_len + Ipv4Header::SIZE as u16);
            patch(ip_at + 2, ip_len);
            patch(ip_at + 10, ipv4_checksum(self.ipv4_sum + u32::from(ip_len)));
        }
        // By words, or the compiler writes it field by field.
        let words = self.bth.0.as_chunks::<4>().0.iter().zip(varying.0.as_chunks().0);
        for (word, (fixed, varying)) in bytes[len..][..Bth::SIZE].as_chunks_mut().0.iter_mut().zip(words) {
            *word = (u32::from_ne_bytes(*fixed) | u32::from_ne_bytes(*varying)).to_ne_bytes();
        }
    }

    /// Whether a packet from the wire came back along this route.
    #[inline(always)]
    pub(super) fn is_source_of(&self, roce: &RoceFrame<'_>, vport: &Vport) -> bool {
        if vport.is_infiniband() {
            return roce.source() == self.mac;
        }
        // Both versions of the header end with the source address and then the destination.
        #[inline(always)]
        fn mirrored<const N: usize>(ours: &[u8], theirs: &[u8]) -> bool {
            matches!((ours.as_rchunks::<N>().1, theirs.as_rchunks::<N>().1),
                ([.., local, remote], [.., source, destination]) if source == remote && destination == local)
        }
        let ip = &self.headers[..self.len() - UdpHeader::SIZE];
        roce.vlan() == self.vlan
            && roce.is_ipv6() == self.ipv6
            && if self.ipv6 { mirrored::<16>(ip, roce.ip) } else { mirrored::<4>(ip, roce.ip) }
    }
}
