//! The function's side of its port: state, addresses and counters.

mod classifier;
mod counters;
mod filter;
mod late_link;

use std::net::Ipv4Addr;

use hwmodel::cmd::{NodeDescReg, PfccReg, RoceAddrLayout};
use hwmodel::eqe::{Eqe, EventType, PortChange};
use hwmodel::roce::{ICRC_BYTES, MULTICAST_LIDS};
use hwmodel::{Gid, Layout, Mac};

pub(super) use self::classifier::Class;
use self::counters::PortCounters;
pub(super) use self::counters::QueueCounters;
use self::filter::Filter;
pub(super) use self::late_link::LinkStage;
use super::{DeviceOptions, Nic, Quirks};
use crate::port::{LinkLayer, MAX_FRAME_BYTES};

/// Ethernet's frame check sequence, which MTUs and counters include and no frame here has.
const FCS_BYTES: usize = 4;
/// The frame that carries Ethernet's usual 1,500 bytes.
const STANDARD_FRAME_MTU: u16 = 1522;
/// Entries in the RoCE address table.
pub(crate) const ROCE_ADDRESSES: usize = 64;

/// InfiniBand packets travel as frames too, between the addresses 127.255.x.y, where x.y is the LID.
pub(crate) fn mac_of_lid(lid: u16) -> Mac {
    let [high, low] = lid.to_be_bytes();
    let mut mac = Mac::from_ipv4(Ipv4Addr::new(127, 255, high, low));
    mac.0[0] |= u8::from(lid >= MULTICAST_LIDS);
    mac
}

#[derive(Debug)]
pub(crate) struct Vport {
    pub(crate) link_layer: LinkLayer,
    /// A physical function owns its port. A virtual one finds it set up.
    pub(crate) physical: bool,
    pub(crate) address: Ipv4Addr,
    pub(crate) mac: Mac,
    pub(crate) proxied: bool,
    /// This, the next three and the MTUs are changed only through [`change`](Self::change).
    pub(crate) admin_up: bool,
    pub(crate) plugged_in: bool,
    pub(crate) uplink_up: bool,
    pub(crate) stage: LinkStage,
    /// The longest RoCE frame that passes, without its invariant CRC. It is zero while the port is down.
    roce_room: usize,
    pub(crate) roce_enabled: bool,
    /// The largest Ethernet frame, with its header, VLAN tag and checksum.
    pub(crate) port_mtu: u16,
    /// The function's own limit, once it has set one.
    pub(crate) mtu: Option<u16>,
    pub(crate) pauses: PfccReg,
    pub(crate) filter: Filter,
    pub(crate) roce_addresses: [Option<RoceAddrLayout>; ROCE_ADDRESSES],
    /// The InfiniBand services that the host has announced.
    pub(crate) capability_mask: u32,
    pub(crate) description: NodeDescReg,
    pub(crate) counters: PortCounters,
}

impl Vport {
    /// The largest frame that the port can be set to carry.
    pub(crate) const MAX_FRAME_MTU: u16 = MAX_FRAME_BYTES as u16;

    pub(crate) fn new(options: &DeviceOptions, address: Ipv4Addr) -> Self {
        let has = |quirk| options.quirks().contains(quirk);
        let ethernet_pf = options.physical && options.link_layer == LinkLayer::Ethernet;
        let mut vport = Self {
            link_layer: options.link_layer,
            physical: options.physical,
            address,
            mac: options.mac_at(address),
            proxied: options.proxied,
            admin_up: !options.physical || has(Quirks::FIXED_PORT),
            plugged_in: true,
            uplink_up: !(ethernet_pf && has(Quirks::UPLINK_DOWN)),
            stage: if has(Quirks::LATE_LINK) { LinkStage::Training } else { LinkStage::Ready },
            roce_room: 0,
            roce_enabled: false,
            port_mtu: match options.physical {
                _ if has(Quirks::JUMBO_PORT) => Self::MAX_FRAME_MTU,
                true => STANDARD_FRAME_MTU,
                false => 9022,
            },
            mtu: (has(Quirks::JUMBO_PORT) && !options.physical).then_some(STANDARD_FRAME_MTU),
            pauses: PfccReg::new(),
            filter: Filter::new(options),
            roce_addresses: [None; ROCE_ADDRESSES],
            capability_mask: 0,
            description: NodeDescReg::from_prefix(b"nicsim"),
            counters: PortCounters::default(),
        };
        vport.change(|_| ());
        vport
    }

    /// Changes the port's state or an MTU, without an event.
    pub(crate) fn change(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        self.roce_room =
            match self.admin_up && self.plugged_in && self.uplink_up && self.stage == LinkStage::Ready {
                false => 0,
                true if self.is_infiniband() => MAX_FRAME_BYTES,
                true => self.longest_frame().saturating_sub(ICRC_BYTES).max(1),
            };
        self.update_receiving();
    }

    #[inline(always)]
    pub(crate) fn is_up(&self) -> bool {
        self.roce_room != 0
    }

    /// Whether the port is up, and takes a RoCE frame that is this long without its invariant CRC.
    #[inline(always)]
    pub(crate) fn passes(&self, frame_len: usize) -> bool {
        frame_len <= self.roce_room
    }

    /// The longest Ethernet frame that passes, without its checksum.
    pub(crate) fn longest_frame(&self) -> usize {
        usize::from(self.mtu.map_or(self.port_mtu, |mtu| mtu.min(self.port_mtu))).saturating_sub(FCS_BYTES)
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.link_layer == LinkLayer::InfiniBand
    }

    pub(crate) fn lid(&self) -> u16 {
        let lid = self.address.to_bits() as u16;
        match self.stage {
            LinkStage::Training => 0,
            LinkStage::Initialising => lid % (MULTICAST_LIDS - 1) + 1,
            LinkStage::Ready => lid,
        }
    }

    pub(crate) fn guid(&self) -> u64 {
        let [a, b, c, d, e, f] = self.mac.0;
        u64::from_be_bytes([a, b, c, 0xff, 0xfe, d, e, f])
    }

    /// The InfiniBand GID: the default subnet prefix, then the GUID.
    pub(crate) fn infiniband_gid(&self) -> Gid {
        Gid((0xfe80 << 112 | u128::from(self.guid())).to_be_bytes())
    }
}

impl Nic {
    /// Changes the port, and raises an event if that takes it up or down.
    pub(crate) fn change_vport(&mut self, change: impl FnOnce(&mut Vport)) {
        let was_up = self.vport.is_up();
        self.vport.change(change);
        if self.vport.is_up() != was_up {
            self.announce(if was_up { PortChange::DOWN } else { PortChange::ACTIVE });
        }
    }

    fn announce(&mut self, change: PortChange) {
        self.raise(*Eqe::new().set_kind(EventType::PORT_CHANGE).set_sub_type(change.0).set_port(1 << 4));
    }
}
