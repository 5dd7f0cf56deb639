//! Tells the card's switch which frames are this function's. A VF receives no others.

use std::net::IpAddr;

use hwmodel::Mac;
use hwmodel::cmd::{
    AddressList, MacAddressLayout, ModifyNicVportContextIn, ModifyNicVportFieldSelect, NicVportContext,
    SetL2TableEntryIn,
};
use hwmodel::neighbour::{ALL_NODES, request_mac};

use super::LinkInfo;
use crate::error::Result;
use crate::hca::caps::Capabilities;
use crate::hca::command::CommandQueue;

/// It all lasts until the function is reset.
pub(super) fn list(commands: &CommandQueue, caps: &Capabilities, link: &LinkInfo, vlan: u16) -> Result<()> {
    let set = |list, entries: &[Mac]| {
        let context =
            *NicVportContext::new().set_allowed_list_type(list).set_allowed_list_size(entries.len() as u16);
        let select = *ModifyNicVportFieldSelect::new().set_addresses_list(true);
        let command = *ModifyNicVportContextIn::new().set_field_select(select).set_nic_vport_context(context);
        let entries: Vec<u8> = entries.iter().flat_map(|&mac| MacAddressLayout::from(mac).0).collect();
        commands.execute_with(&command, &entries).map(drop)
    };
    set(AddressList::UNICAST, &[link.mac])?;
    // Requests come first, in case the list has room for one entry.
    let mut groups = vec![request_mac(link.gid.to_ip())];
    if link.gid.to_ip().is_ipv6() && caps.general.log_max_current_mc_list() > 0 {
        groups.push(Mac::of_group(IpAddr::V6(ALL_NODES)));
    }
    set(AddressList::MULTICAST, &groups)?;
    if vlan != 0 {
        // The id stands where a MAC's first two bytes do.
        set(AddressList::VLAN, &[Mac::from_parts(vlan, 0)])?;
    }
    // PFs that share a port have a second switch before them, which the manager of each programs.
    if caps.general.eswitch_manager() && caps.general.log_max_l2_table() > 0 {
        commands.execute(SetL2TableEntryIn::new().set_mac_address(link.mac.into()))?;
    }
    Ok(())
}
