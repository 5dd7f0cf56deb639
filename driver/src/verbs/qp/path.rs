//! The way to a peer's port, as queue pairs and datagrams hold it.

use hwmodel::context::Ads;
use hwmodel::wqe::AddressVector;
use hwmodel::{Gid, Mac, Qpn};

use crate::error::Result;
use crate::hca::LinkLayer;
use crate::verbs::{Device, within};

const HOP_LIMIT: u8 = 64;

/// The way to a peer's port. Start from [`Device::path_to`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The peer's GID.
    pub gid: Gid,
    /// The peer's LID, on InfiniBand.
    pub lid: u16,
    /// The next hop, on Ethernet.
    pub mac: Mac,
    /// Whether packets carry a global route header, on InfiniBand.
    pub global: bool,
    /// The entry of the local GID table that packets come from.
    pub gid_index: u8,
    /// The service level, or on Ethernet the priority.
    pub service_level: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The hop limit.
    pub hop_limit: u8,
    /// The 20-bit flow label.
    pub flow_label: u32,
    /// Whether an RC queue pair's packets turn back inside the device, whatever the addresses say.
    pub loopback: bool,
}

impl Device {
    /// The path to a port, by this device's network options. `mac` is what the peer says its own is, if it did.
    pub fn path_to(&self, gid: Gid, lid: u16, mac: Option<Mac>) -> Path {
        let port = self.hca().port();
        Path {
            gid,
            lid,
            mac: port.next_hop(gid, mac),
            global: port.grh_required(),
            gid_index: port.gid_index(),
            service_level: port.service_level(),
            traffic_class: port.traffic_class(),
            hop_limit: HOP_LIMIT,
            flow_label: 0,
            loopback: false,
        }
    }
}

impl Path {
    pub(super) fn check(&self) -> Result<()> {
        within("service level", self.service_level, 15u8)?;
        within("flow label", self.flow_label, (1u32 << 20) - 1)
    }

    pub(super) fn encode(&self, device: &Device, local: Qpn, remote: Qpn, out: &mut Ads) {
        let port = device.hca().port();
        out.set_fl(self.loopback);
        if port.link_layer() == LinkLayer::Ethernet {
            let (high, low) = self.mac.parts();
            out.set_rmac_47_32(high)
                .set_rmac_31_0(low)
                .set_udp_sport(port.udp_source_port(local, remote))
                .set_eth_prio(self.service_level)
                .set_dscp(self.traffic_class >> 2);
        } else {
            out.set_rlid(self.lid).set_sl(self.service_level).set_grh(self.global);
            if !self.global {
                return;
            }
        }
        out.set_rgid_rip(self.gid)
            .set_src_addr_index(self.gid_index)
            .set_hop_limit(self.hop_limit)
            .set_tclass(self.traffic_class)
            .set_flow_label(self.flow_label);
    }
}

/// The port that a datagram goes to; see [`Request::to`](crate::Request::to). It holds no resource of the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressHandle(AddressVector);

impl AddressHandle {
    /// The handle for datagrams that `device` sends along `path`.
    pub fn new(device: &Device, path: &Path) -> Result<Self> {
        path.check()?;
        let port = device.hca().port();
        let mut vector = AddressVector::new();
        vector.set_extended(true);
        let ethernet = port.link_layer() == LinkLayer::Ethernet;
        if ethernet {
            let source_port = port.udp_source_port(Qpn(path.flow_label), Qpn(1));
            vector.set_rmac(path.mac).set_rlid(source_port).set_stat_rate_sl((path.service_level & 7) << 1);
        } else {
            vector.set_rlid(path.lid).set_stat_rate_sl(path.service_level).set_grh(path.global);
        }
        if ethernet || path.global {
            vector
                .set_rgid(path.gid)
                .set_src_addr_index(path.gid_index)
                .set_hop_limit(path.hop_limit)
                .set_tclass(path.traffic_class)
                .set_flow_label(path.flow_label);
        }
        Ok(Self(vector))
    }

    #[inline(always)]
    pub(in crate::verbs) fn vector(&self) -> AddressVector {
        self.0
    }
}
