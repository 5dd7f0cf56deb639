//! The Ethernet, IP, UDP and TCP headers.

use crate::{Gid, Mac};

constants! {
    /// The UDP destination port of RoCE v2.
    pub const UDP_PORT: u16 = 4791 => Linux "ROCE_V2_UDP_DPORT";
    /// The IP protocol number of TCP.
    pub const PROTOCOL_TCP: u8 = 6 => Linux "IPPROTO_TCP";
    /// The IP protocol number of UDP.
    pub const PROTOCOL_UDP: u8 = 17 => Linux "IPPROTO_UDP";
    /// [`Ipv4Header::frag_off`]: do not fragment.
    pub const IPV4_DONT_FRAGMENT: u16 = 0x4000 => Linux "IP_DF";
}

layout! {
    /// The start of every frame.
    pub struct EthernetHeader[14] = Linux "ethhdr" {
        destination: Mac = 0x0, 48 as "h_dest";
        source: Mac = 0x30, 48 as "h_source";
        ether_type: EtherType = 0x60, 16 as "h_proto";
    }

    /// Follows the Ethernet header when that has type [`EtherType::VLAN`].
    pub struct VlanHeader[4] = Linux "vlan_hdr" {
        /// The priority, a bit that allows dropping, and the id.
        tci: u16 = 0x0, 16 as "h_vlan_TCI";
        priority: u8 = 0x0, 3 as "be16_to_cpu(p->h_vlan_TCI) & VLAN_PRIO_MASK";
        id: u16 = 0x4, 12 as "be16_to_cpu(p->h_vlan_TCI) & VLAN_VID_MASK";
        ether_type: EtherType = 0x10, 16 as "h_vlan_encapsulated_proto";
    }

    /// An IPv4 header, with no options.
    pub struct Ipv4Header[20] = Linux "iphdr" {
        version: u8 = 0x0, 4 as "p->version";
        ihl: u8 = 0x4, 4 as "p->ihl";
        tos: u8 = 0x8, 8;
        tot_len: u16 = 0x10, 16;
        id: u16 = 0x20, 16;
        frag_off: u16 = 0x30, 16;
        ttl: u8 = 0x40, 8;
        protocol: u8 = 0x48, 8;
        check: u16 = 0x50, 16;
        saddr: [u8; 4] = 0x60, 32;
        daddr: [u8; 4] = 0x80, 32;
    }

    /// An IPv6 header. InfiniBand's global route header has the same layout.
    pub struct Ipv6Header[40] = Linux "ib_grh" {
        version: u8 = 0x0, 4
            as "be32_to_cpu(p->version_tclass_flow) >> IB_GRH_VERSION_SHIFT & IB_GRH_VERSION_MASK";
        traffic_class: u8 = 0x4, 8
            as "be32_to_cpu(p->version_tclass_flow) >> IB_GRH_TCLASS_SHIFT & IB_GRH_TCLASS_MASK";
        flow_label: u32 = 0xc, 20
            as "be32_to_cpu(p->version_tclass_flow) >> IB_GRH_FLOW_SHIFT & IB_GRH_FLOW_MASK";
        payload_len: u16 = 0x20, 16 as "paylen";
        next_header: u8 = 0x30, 8 as "next_hdr";
        hop_limit: u8 = 0x38, 8;
        source: Gid = 0x40, 128 as "sgid";
        destination: Gid = 0xc0, 128 as "dgid";
    }

    /// A TCP header, with no options.
    pub struct TcpHeader[20] = Linux "tcphdr" {
        source: u16 = 0x0, 16;
        dest: u16 = 0x10, 16;
        seq: u32 = 0x20, 32;
        /// The header's length in words of 4 bytes.
        doff: u8 = 0x60, 4 as "p->doff";
        flags: u16 = 0x67, 9 as "tcp_flag_word(p) & htonl(0x1ff0000)";
        cwr: bool = 0x68, 1 as "p->cwr";
        ack: bool = 0x6b, 1 as "p->ack";
        psh: bool = 0x6c, 1 as "p->psh";
        fin: bool = 0x6f, 1 as "p->fin";
        check: u16 = 0x80, 16;
    }

    /// A UDP header. RoCE v2 leaves the checksum zero.
    pub struct UdpHeader[8] = Linux "udphdr" {
        source: u16 = 0x0, 16;
        dest: u16 = 0x10, 16;
        length: u16 = 0x20, 16 as "len";
        check: u16 = 0x30, 16;
    }
}

open_enum! {
    /// What follows an Ethernet or VLAN header.
    pub enum EtherType(u16) = "ETH_P_" {
        IPV4 = 0x0800 as "IP",
        ARP = 0x0806,
        VLAN = 0x8100 as "8021Q",
        IPV6 = 0x86dd,
        SERVICE_VLAN = 0x88a8 as "8021AD",
    }
}

impl Ipv4Header {
    /// The sum of the header's 16-bit words, before carries are folded. See [`ipv4_checksum`].
    pub fn word_sum(&self) -> u32 {
        self.0.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum()
    }
}

/// The checksum of a header whose words, with the checksum zero, add up to `sum`.
#[inline]
pub const fn ipv4_checksum(sum: u32) -> u16 {
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}
