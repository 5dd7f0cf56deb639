//! Sets an Ethernet port up for RoCE v2.

use std::net::{IpAddr, Ipv6Addr};

use hwmodel::Mac;
use hwmodel::caps::ROCE_VERSION_2_CAP;
use hwmodel::cmd::{
    ModifyNicVportContextIn, ModifyNicVportFieldSelect, NicVportContext, PmtuReg, QueryNicVportContextIn,
    QueryVportStateIn, ROCE_L3_TYPE_IPV4, ROCE_L3_TYPE_IPV6, ROCE_VERSION_2, RegisterId, RoceAddrLayout,
    SetRoceAddressIn, VPORT_UP,
};

use super::{GID_INDEX, LinkInfo, LinkLayer, PORT_NUMBER, choose_mtu, read_mtu_register};
use crate::error::{Error, Result};
use crate::hca::caps::Capabilities;
use crate::hca::command::CommandQueue;
use crate::spec::NetworkOptions;

/// The Ethernet header, a VLAN tag and the checksum, which the device's MTUs count and an interface's does not.
const FRAME_OVERHEAD: u32 = 22;
/// IPv6, UDP, the longest transport headers and the ICRC.
const ROCE_OVERHEAD: u32 = 96;

pub(super) fn is_up(commands: &CommandQueue) -> Result<bool> {
    Ok(commands.execute(&QueryVportStateIn::new())?.state() == VPORT_UP)
}

pub(super) fn configure(
    commands: &CommandQueue,
    caps: &Capabilities,
    network: &NetworkOptions,
) -> Result<LinkInfo> {
    if caps.roce.roce_version() & ROCE_VERSION_2_CAP == 0 {
        let reason = "RoCE v2 is switched off for it; switch it on with `devlink port function set PORT roce enable` \
            for a VF, or with mlxconfig for a PF";
        return Err(Error::Unsupported { reason: reason.into() });
    }
    let vport = commands.execute(&QueryNicVportContextIn::new())?.nic_vport_context();
    let mac = Mac::from_parts(
        vport.permanent_address().mac_addr_47_32(),
        vport.permanent_address().mac_addr_31_0(),
    );
    if mac == Mac::default() {
        let reason = "it has no MAC address; give it one with `ip link set PF vf N mac ADDRESS`";
        return Err(Error::Unsupported { reason: reason.into() });
    }
    let mtu = set_mtu(commands, vport.mtu(), network)?;
    let select = *ModifyNicVportFieldSelect::new().set_roce_en(true);
    modify_vport(commands, select, *NicVportContext::new().set_roce_en(true))?;

    let ip = network.source_ip.or(mac.to_ipv4().map(IpAddr::V4)).unwrap_or(link_local(mac).into());
    let mut address = RoceAddrLayout::new();
    address
        .set_source_l3_address(ip.into())
        .set_source_mac_47_32(mac.parts().0)
        .set_source_mac_31_0(mac.parts().1)
        .set_roce_l3_type(if ip.is_ipv4() { ROCE_L3_TYPE_IPV4 } else { ROCE_L3_TYPE_IPV6 })
        .set_roce_version(ROCE_VERSION_2);
    if let Some(vlan @ 1..) = network.vlan {
        address.set_vlan_valid(true).set_vlan_id(vlan);
    }
    let mut command = SetRoceAddressIn::new();
    command.set_roce_address_index(GID_INDEX.into()).set_roce_address(address);
    if caps.general.num_vhca_ports() > 0 {
        command.set_vhca_port_num(PORT_NUMBER);
    }
    commands.execute(&command)?;
    Ok(LinkInfo { layer: LinkLayer::Ethernet, mac, gid: ip.into(), lid: 0, mtu, grh_required: true })
}

/// Chooses the path MTU, and makes the port take frames that long. It never makes the port's MTU smaller.
fn set_mtu(commands: &CommandQueue, vport_frame: u16, network: &NetworkOptions) -> Result<u32> {
    let port = read_mtu_register(commands)?;
    let (longest_frame, remedy) = if commands.function().model().is_virtual() {
        (port.oper_mtu(), "raise the MTU of the PF's interface")
    } else {
        (port.max_mtu(), "use that or less")
    };
    let vport_frame = if vport_frame == 0 { port.oper_mtu() } else { vport_frame };
    let frame = match (network.mtu, network.interface_mtu) {
        (Some(mtu), _) => mtu + ROCE_OVERHEAD + FRAME_OVERHEAD,
        (None, Some(mtu)) => mtu.saturating_add(FRAME_OVERHEAD),
        (None, None) => vport_frame.min(port.oper_mtu()).into(),
    };
    let frame = frame.min(longest_frame.into()) as u16;
    let mtu =
        choose_mtu(network.mtu, u32::from(frame).saturating_sub(ROCE_OVERHEAD + FRAME_OVERHEAD), remedy)?;
    if frame > port.oper_mtu() {
        commands.write_register(
            RegisterId::PMTU,
            &PmtuReg::new().set_local_port(PORT_NUMBER).set_admin_mtu(frame).0,
        )?;
    }
    if frame > vport_frame {
        modify_vport(
            commands,
            *ModifyNicVportFieldSelect::new().set_mtu(true),
            *NicVportContext::new().set_mtu(frame),
        )?;
    }
    Ok(mtu)
}

fn modify_vport(
    commands: &CommandQueue,
    select: ModifyNicVportFieldSelect,
    context: NicVportContext,
) -> Result<()> {
    commands
        .execute(ModifyNicVportContextIn::new().set_field_select(select).set_nic_vport_context(context))
        .map(drop)
}

/// The IPv6 address that any interface has from its MAC alone (modified EUI-64).
fn link_local(Mac([a, b, c, d, e, f]): Mac) -> Ipv6Addr {
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}

/// The inverse of [`link_local`].
pub(super) fn mac_in(ip: Ipv6Addr) -> Mac {
    let [.., a, b, c, _, _, d, e, f] = ip.octets();
    Mac([a ^ 2, b, c, d, e, f])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_local_address_holds_its_mac() {
        let mac = Mac([0x34, 0x56, 0x78, 0x9a, 0xbc, 0xde]);
        assert_eq!(link_local(mac).to_string(), "fe80::3656:78ff:fe9a:bcde");
        assert_eq!(mac_in(link_local(mac)), mac);
    }
}
