//! The function's one port: its addresses, and the way to a peer.

mod ethernet;
mod infiniband;

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use hwmodel::cmd::{PORT_UP, PaosReg, PmtuReg, RegisterId};
use hwmodel::{Gid, Mac, Qpn};

use super::caps::Capabilities;
use super::command::CommandQueue;
use crate::error::{Error, Result};
use crate::spec::NetworkOptions;

const PORT_NUMBER: u8 = 1;
/// The one entry of the GID table that the driver uses.
const GID_INDEX: u8 = 0;
const PATH_MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];
/// Time for a link to train after a reset, and for a subnet manager to find it.
const LINK_TIMEOUT: Duration = Duration::from_secs(15);
/// RoCE v2 takes source ports from the dynamic range.
const FIRST_SOURCE_PORT: u16 = 0xc000;

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkLayer {
    /// Ethernet, which carries RoCE v2.
    Ethernet,
    /// InfiniBand.
    InfiniBand,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ethernet => "Ethernet",
            Self::InfiniBand => "InfiniBand",
        })
    }
}

/// A device's port, as it was when the device was opened.
#[derive(Clone, Debug)]
pub struct Port {
    link: LinkInfo,
    network: NetworkOptions,
    relaxed_ordering: (bool, bool),
    first_source_port: u16,
}

/// What each link layer's set-up finds out.
#[derive(Clone, Debug)]
struct LinkInfo {
    layer: LinkLayer,
    mac: Mac,
    gid: Gid,
    lid: u16,
    mtu: u32,
    grh_required: bool,
}

impl Port {
    pub(super) fn bring_up(
        commands: &CommandQueue,
        caps: &Capabilities,
        network: NetworkOptions,
    ) -> Result<Self> {
        // A VF's link belongs to whoever runs its PF.
        let timeout = if commands.function().model().is_virtual() {
            Duration::ZERO
        } else {
            let up = *PaosReg::new().set_local_port(PORT_NUMBER).set_admin_status(PORT_UP).set_ase(true);
            commands.write_register(RegisterId::PAOS, &up.0)?;
            LINK_TIMEOUT.min(commands.function().command_timeout())
        };
        if !commands.function().wait(timeout, || link_is_up(commands, caps))? {
            tracing::warn!("the port is down, so only loopback will work until it comes up");
        }
        let configure = if caps.is_ethernet() { ethernet::configure } else { infiniband::configure };
        let relaxed = network.relaxed_ordering.unwrap_or(false);
        Ok(Self {
            link: configure(commands, caps, &network)?,
            network,
            relaxed_ordering: (
                relaxed && caps.general.relaxed_ordering_read(),
                relaxed && caps.general.relaxed_ordering_write(),
            ),
            first_source_port: caps.roce.r_roce_min_src_udp_port().max(FIRST_SOURCE_PORT),
        })
    }

    /// Ethernet or InfiniBand.
    pub fn link_layer(&self) -> LinkLayer {
        self.link.layer
    }

    /// Its Ethernet address; zero on InfiniBand.
    pub fn mac(&self) -> Mac {
        self.link.mac
    }

    /// Its global identifier. On Ethernet that is the source IP address.
    pub fn gid(&self) -> Gid {
        self.link.gid
    }

    /// Where [`gid`](Self::gid) stands in the device's table.
    pub fn gid_index(&self) -> u8 {
        GID_INDEX
    }

    /// The local identifier that the subnet manager gave it; zero on Ethernet.
    pub fn lid(&self) -> u16 {
        self.link.lid
    }

    /// The path MTU: the most payload in one packet.
    pub fn mtu(&self) -> u32 {
        self.link.mtu
    }

    /// The service level of its packets.
    pub fn service_level(&self) -> u8 {
        self.network.service_level.unwrap_or(0)
    }

    /// The traffic class of its packets.
    pub fn traffic_class(&self) -> u8 {
        self.network.traffic_class.unwrap_or(0)
    }

    /// Whether packets to and from it must carry GIDs, as on Ethernet and on InfiniBand VFs that share a LID.
    pub(crate) fn grh_required(&self) -> bool {
        self.link.grh_required
    }

    /// Whether regions should relax the order of the device's reads, and of its writes.
    pub(crate) fn relaxed_ordering(&self) -> (bool, bool) {
        self.relaxed_ordering
    }

    /// The destination MAC for frames to `peer`, which may have told us its own. The device does no ARP.
    ///
    /// The options come first, then the peer's word, then the address that its GID stands for.
    pub(crate) fn next_hop(&self, peer: Gid, advertised: Option<Mac>) -> Mac {
        if peer == self.link.gid {
            return self.link.mac;
        }
        let advertised = advertised.filter(|&mac| mac != Mac::default());
        self.network.route(peer.to_ip()).or(advertised).unwrap_or_else(|| match peer.to_ip() {
            IpAddr::V4(ip) => Mac::from_ipv4(ip),
            IpAddr::V6(ip) => ethernet::mac_in(ip),
        })
    }

    /// A UDP source port that is the same at both ends and spreads connections over a network's paths.
    pub(crate) fn udp_source_port(&self, local: Qpn, remote: Qpn) -> u16 {
        let pair = u64::from(local.min(remote).0) << 24 | u64::from(local.max(remote).0);
        let hash = pair.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        self.first_source_port + (hash % (0x1_0000 - u64::from(self.first_source_port))) as u16
    }
}

pub(super) fn link_is_up(commands: &CommandQueue, caps: &Capabilities) -> Result<bool> {
    if caps.is_ethernet() { ethernet::is_up(commands) } else { infiniband::is_up(commands, caps) }
}

fn read_mtu_register(commands: &CommandQueue) -> Result<PmtuReg> {
    commands.read_register(RegisterId::PMTU, PmtuReg::new().set_local_port(PORT_NUMBER))
}

/// The path MTU that was asked for, or else the largest for which packets have `room`.
fn choose_mtu(asked: Option<u32>, room: u32, remedy: &str) -> Result<u32> {
    let largest = PATH_MTUS.into_iter().rfind(|&mtu| mtu <= room).unwrap_or(PATH_MTUS[0]);
    match asked {
        Some(mtu) if mtu > largest => Err(Error::BadOption {
            option: "mtu",
            value: mtu.to_string(),
            rule: format!("the port allows {largest}; {remedy}"),
        }),
        _ => Ok(asked.unwrap_or(largest)),
    }
}
