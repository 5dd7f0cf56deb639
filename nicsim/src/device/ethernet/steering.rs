//! Flow tables: which TIRs get a frame.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use hwmodel::Layout;
use hwmodel::cmd::{MatchHeaders, MatchMisc, MatchParam};
use hwmodel::roce::EtherType;

use super::headers::{Headers, Ip, Transport};
use crate::device::{Table, log_limit};

/// The part of a [`MatchParam`] that the model can match: a mask, an entry's values, or a frame's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::device) struct Key([u8; MatchHeaders::SIZE + MatchMisc::SIZE]);

impl Key {
    pub(in crate::device) fn new(param: &MatchParam) -> Self {
        Self(std::array::from_fn(|at| param.0[at]))
    }

    pub(in crate::device) fn under(self, mask: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] & mask.0[at]))
    }

    fn of(headers: &Headers<'_>) -> Self {
        let (mut outer, mut misc) = (MatchHeaders::new(), MatchMisc::new());
        let split =
            |[a, b, c, d, e, f]: [u8; 6]| (u32::from_be_bytes([a, b, c, d]), u16::from_be_bytes([e, f]));
        let (source, destination) =
            (split(headers.ethernet.source().0), split(headers.ethernet.destination().0));
        outer.set_smac_47_16(source.0).set_smac_15_0(source.1).set_ethertype(headers.ether_type.0);
        outer.set_dmac_47_16(destination.0).set_dmac_15_0(destination.1);
        if let Some(tag) = headers.tag {
            let customer = headers.ethernet.ether_type() == EtherType::VLAN;
            outer.set_cvlan_tag(customer).set_svlan_tag(!customer).set_first_vid(tag.id());
            outer.set_first_prio(tag.priority()).set_first_cfi(tag.tci() >> 12 & 1 != 0);
        }
        if let Some((network, (source, destination))) = headers.network.as_ref().zip(headers.addresses()) {
            let (version, class, hops) = match network.ip {
                Ip::V4(ip) => (4, ip.tos(), ip.ttl()),
                Ip::V6(ip) => {
                    misc.set_outer_ipv6_flow_label(ip.flow_label());
                    (6, ip.traffic_class(), ip.hop_limit())
                }
            };
            let widen =
                |address: &[u8]| address.iter().fold(0u128, |all, &b| all << 8 | u128::from(b)).to_be_bytes();
            outer.set_ip_version(version).set_ip_dscp(class >> 2).set_ip_ecn(class).set_ttl_hoplimit(hops);
            outer.set_ip_protocol(network.protocol).set_frag(network.fragment);
            outer.set_src_ip(widen(source)).set_dst_ip(widen(destination));
        }
        match headers.transport {
            Some(Transport::Tcp(tcp)) => {
                outer.set_tcp_sport(tcp.source()).set_tcp_dport(tcp.dest()).set_tcp_flags(tcp.flags())
            }
            Some(Transport::Udp(udp)) => outer.set_udp_sport(udp.source()).set_udp_dport(udp.dest()),
            None => &mut outer,
        };
        Self::new(MatchParam::new().set_outer_headers(outer).set_misc_parameters(misc))
    }
}

/// An entry that forwards nowhere drops its frames.
#[derive(Clone)]
pub(in crate::device) struct Entry {
    pub(in crate::device) group: u32,
    pub(in crate::device) value: Key,
    pub(in crate::device) flow_tag: u32,
    pub(in crate::device) tirs: Vec<u32>,
    pub(in crate::device) next_table: Option<u32>,
}

pub(in crate::device) struct Group {
    pub(in crate::device) table: u32,
    pub(in crate::device) indices: RangeInclusive<u32>,
    pub(in crate::device) mask: Key,
    /// Its entries' values and indices.
    pub(in crate::device) values: BTreeSet<(Key, u32)>,
}

pub(in crate::device) struct FlowTable {
    pub(in crate::device) level: u8,
    pub(in crate::device) size: u32,
    pub(in crate::device) miss: Option<u32>,
    /// By first index.
    pub(in crate::device) groups: BTreeMap<u32, u32>,
    pub(in crate::device) entries: BTreeMap<u32, Entry>,
}

pub(in crate::device) struct Steering {
    pub(in crate::device) root: Option<u32>,
    pub(in crate::device) tables: Table<FlowTable>,
    pub(in crate::device) groups: Table<Group>,
    /// In all tables together.
    pub(in crate::device) entries: usize,
}

impl Steering {
    pub(super) fn new(salt: u32) -> Self {
        let (tables, groups) =
            (Table::new(24, log_limit::FLOW_TABLES, salt), Table::new(24, log_limit::FLOWS, !salt));
        Self { root: None, tables, groups, entries: 0 }
    }

    pub(super) fn objects(&self) -> usize {
        self.tables.len() + self.groups.len() + self.entries
    }

    pub(super) fn clear(&mut self) {
        self.tables.clear();
        self.groups.clear();
        (self.root, self.entries) = (None, 0);
    }

    /// The TIRs that get a frame, each with its flow tag. The walk ends because each table leads to a higher level.
    pub(super) fn tirs_for(&self, headers: &Headers<'_>) -> Vec<(u32, u32)> {
        let (mut tirs, mut next, mut flow_tag) = (Vec::new(), self.root, 0);
        let key = Key::of(headers);
        while let Some(table) = next.and_then(|id| self.tables.get(id)) {
            let matching = table.groups.values().filter_map(|&id| self.groups.get(id)).find_map(|group| {
                let value = key.under(&group.mask);
                table.entries.get(&group.values.range((value, 0)..=(value, u32::MAX)).next()?.1)
            });
            next = matching.map_or(table.miss, |entry| entry.next_table);
            if let Some(entry) = matching {
                flow_tag = if entry.flow_tag == 0 { flow_tag } else { entry.flow_tag };
                tirs.extend(entry.tirs.iter().map(|&tirn| (tirn, flow_tag)));
            }
        }
        tirs
    }
}
