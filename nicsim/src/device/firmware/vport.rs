//! Commands for the function's side of the port: its state, addresses and counters.

use std::collections::BTreeSet;

use hwmodel::cmd::*;
use hwmodel::roce::DEFAULT_PKEY;
use hwmodel::{Gid, Mac};

use super::caps::{LOG_L2_TABLE, log_max_list};
use super::error::{no_reserved_bits, refuse, require};
use super::{DONE, Executor, Outcome, Reply};
use crate::device::{LinkStage, Quirks, ROCE_ADDRESSES, Vport};

/// Values of `port_physical_state`.
const POLLING: u8 = 2;
const LINK_UP: u8 = 5;
/// The bits of `cap_mask1` that announce a service of the host: connection management, SNMP tunnels, device
/// management and vendor classes.
const HOST_SERVICES: u32 = 1 << 16 | 1 << 17 | 1 << 19 | 1 << 20;

impl Executor<'_> {
    pub(super) fn query_port_state(&mut self, _: QueryVportStateIn, _: &[u8]) -> Outcome<QueryVportStateOut> {
        let state = if self.nic.vport.is_up() { VPORT_UP } else { 0 };
        Ok(*QueryVportStateOut::new().set_admin_state(VPORT_UP).set_state(state))
    }

    pub(super) fn modify_uplink(&mut self, command: ModifyVportStateIn, _: &[u8]) -> Outcome {
        require!(self.firmware.caps.uplink_follow(), "uplink_follow is not offered");
        require!(
            command.op_mod() == VPORT_UPLINK && !command.other_vport(),
            "only the uplink can be changed"
        );
        require!(command.admin_state() <= VPORT_AUTO, "there is no admin_state {}", command.admin_state());
        self.nic.change_vport(|vport| vport.uplink_up = command.admin_state() != 0);
        DONE
    }

    pub(super) fn query_ethernet_port(
        &mut self,
        command: QueryNicVportContextIn,
        _: &[u8],
    ) -> Outcome<Reply<QueryNicVportContextOut>> {
        let (vport, list) = (&self.nic.vport, command.allowed_list_type());
        let mut context = *NicVportContext::new().set_permanent_address(vport.mac.into());
        context.set_roce_en(vport.roce_enabled).set_mtu(vport.mtu.unwrap_or(vport.port_mtu));
        context.set_system_image_guid(vport.guid()).set_node_guid(vport.guid()).set_port_guid(vport.guid());
        let filter = &vport.filter;
        context.set_promisc_uc(filter.promisc_uc).set_promisc_mc(filter.promisc_mc);
        context.set_promisc_all(filter.promisc_all);
        let Some(entries) = filter.lists.get(usize::from(list.0)) else {
            refuse!(Status::BAD_PARAM_ERR, "there is no list of type {list}");
        };
        context.set_allowed_list_type(list).set_allowed_list_size(entries.len() as u16);
        let entries = entries.iter().flat_map(|&entry| MacAddressLayout::from(entry).0).collect();
        Ok(Reply(*QueryNicVportContextOut::new().set_nic_vport_context(context), entries))
    }

    pub(super) fn modify_ethernet_port(&mut self, command: ModifyNicVportContextIn, list: &[u8]) -> Outcome {
        let (select, context) = (command.field_select(), command.nic_vport_context());
        require!(
            !select.roce_en() || !context.roce_en() || self.firmware.caps.roce(),
            "the capability roce is off"
        );
        if select.mtu() {
            self.check_port_may_change()?;
        }
        let vport = self.ethernet_port()?;
        require!(!command.other_vport(), "the function manages no other");
        require!(!select.permanent_address(), "the MAC address is fixed");
        require!(
            !select.mtu() || context.mtu() <= Vport::MAX_FRAME_MTU,
            "the largest MTU is {}",
            Vport::MAX_FRAME_MTU
        );
        if select.addresses_list() {
            let entries = address_list(&context, list)?;
            vport.filter.lists[usize::from(context.allowed_list_type().0)] = entries;
        }
        if select.promisc() {
            let filter = &mut vport.filter;
            (filter.promisc_uc, filter.promisc_mc, filter.promisc_all) =
                (context.promisc_uc(), context.promisc_mc(), context.promisc_all());
        }
        if select.mtu() {
            vport.change(|vport| vport.mtu = Some(context.mtu()));
        }
        if select.roce_en() {
            vport.roce_enabled = context.roce_en();
        }
        vport.addresses_changed();
        DONE
    }

    pub(super) fn set_l2_table_entry(&mut self, command: SetL2TableEntryIn, _: &[u8]) -> Outcome {
        let (index, vport) = (command.table_index(), self.ethernet_port()?);
        let Some(table) = &mut vport.filter.l2_table else {
            refuse!(Status::BAD_PARAM_ERR, "the function has no L2 table");
        };
        require!(index < 1 << LOG_L2_TABLE, "the L2 table has no entry {index}");
        table.insert(index, command.mac_address().into());
        vport.addresses_changed();
        DONE
    }

    pub(super) fn ethernet_port(&mut self) -> Outcome<&mut Vport> {
        require!(!self.nic.vport.is_infiniband(), "the port is InfiniBand");
        Ok(&mut self.nic.vport)
    }

    fn roce_address(&mut self, index: u16) -> Outcome<&mut Option<RoceAddrLayout>> {
        require!(
            usize::from(index) < ROCE_ADDRESSES,
            "the table has {ROCE_ADDRESSES} entries, and no entry {index}"
        );
        Ok(&mut self.ethernet_port()?.roce_addresses[usize::from(index)])
    }

    pub(super) fn set_roce_address(&mut self, command: SetRoceAddressIn, _: &[u8]) -> Outcome {
        let address = command.roce_address();
        no_reserved_bits(&address, 0)?;
        let entry = (address.source_l3_address() != Gid::default()).then_some(address);
        require!(entry.is_none() || address.roce_version() == ROCE_VERSION_2, "only RoCE v2 is offered");
        *self.roce_address(command.roce_address_index())? = entry;
        self.nic.vport.addresses_changed();
        DONE
    }

    pub(super) fn query_roce_address(
        &mut self,
        command: QueryRoceAddressIn,
        _: &[u8],
    ) -> Outcome<QueryRoceAddressOut> {
        let entry = *self.roce_address(command.roce_address_index())?;
        Ok(*QueryRoceAddressOut::new().set_roce_address(entry.unwrap_or_default()))
    }

    pub(super) fn infiniband_port(&self) -> Outcome<&Vport> {
        require!(self.nic.vport.is_infiniband(), "the port is Ethernet");
        Ok(&self.nic.vport)
    }

    pub(super) fn query_infiniband_port(
        &mut self,
        _: QueryHcaVportContextIn,
        _: &[u8],
    ) -> Outcome<QueryHcaVportContextOut> {
        require!(!self.has(Quirks::NO_IB_VIRT), "ib_virt is not offered");
        Ok(*QueryHcaVportContextOut::new().set_hca_vport_context(self.infiniband_context()?))
    }

    pub(super) fn infiniband_context(&self) -> Outcome<HcaVportContext> {
        let vport = self.infiniband_port()?;
        let (state, physical) = match vport.stage {
            _ if vport.is_up() => (IB_PORT_ACTIVE, LINK_UP),
            LinkStage::Initialising => (IB_PORT_INIT, LINK_UP),
            _ => (IB_PORT_DOWN, POLLING),
        };
        let mut context = HcaVportContext::new();
        context.set_port_state(state).set_vport_state(state).set_port_physical_state(physical);
        context.set_system_image_guid(vport.guid()).set_node_guid(vport.guid()).set_port_guid(vport.guid());
        context.set_lid(vport.lid()).set_sm_lid(1).set_subnet_timeout(18);
        Ok(*context.set_cap_mask1(vport.capability_mask).set_cap_mask1_field_select(HOST_SERVICES))
    }

    pub(super) fn modify_infiniband_port(&mut self, command: ModifyHcaVportContextIn, _: &[u8]) -> Outcome {
        let (context, before) = (command.hca_vport_context(), self.infiniband_port()?.capability_mask);
        let chosen = context.cap_mask1_field_select();
        require!(
            !command.other_vport() && context.field_select() == 0 && chosen & !HOST_SERVICES == 0,
            "only the bits {HOST_SERVICES:#x} of the function's own cap_mask1 can change"
        );
        self.nic.vport.capability_mask = before & !chosen | context.cap_mask1() & chosen;
        DONE
    }

    pub(super) fn query_gid(
        &mut self,
        command: QueryHcaVportGidIn,
        _: &[u8],
    ) -> Outcome<Reply<QueryHcaVportGidOut>> {
        require!(!self.has(Quirks::NO_IB_VIRT), "ib_virt is not offered");
        let vport = self.infiniband_port()?;
        let gid = if command.gid_index() == 0 { vport.infiniband_gid() } else { Gid::default() };
        Ok(Reply(*QueryHcaVportGidOut::new().set_gids_num(1), gid.0.to_vec()))
    }

    /// Linux asks an Ethernet port too.
    pub(super) fn query_pkey(
        &mut self,
        command: QueryHcaVportPkeyIn,
        _: &[u8],
    ) -> Outcome<Reply<QueryHcaVportPkeyOut>> {
        let pkey = if command.pkey_index() == 0 { DEFAULT_PKEY } else { 0 };
        Ok(Reply(QueryHcaVportPkeyOut::new(), u32::from(pkey).to_be_bytes().to_vec()))
    }

    pub(super) fn query_port_counters(
        &mut self,
        command: QueryVportCounterIn,
        _: &[u8],
    ) -> Outcome<QueryVportCounterOut> {
        let counters = &mut self.nic.vport.counters;
        Ok(if command.clear() { std::mem::take(counters) } else { *counters }.report())
    }
}

fn address_list(context: &NicVportContext, list: &[u8]) -> Outcome<BTreeSet<Mac>> {
    let (kind, size) = (context.allowed_list_type(), usize::from(context.allowed_list_size()));
    require!(kind.name().is_some(), "there is no list of type {kind}");
    let limit = 1 << log_max_list(kind);
    require!(size <= limit, "the {kind} list has {size} entries, and the limit is {limit}");
    let Some(entries) = list.as_chunks().0.get(..size) else {
        refuse!(Status::BAD_INP_LEN_ERR, "allowed_list_size is {size}, and {} bytes follow", list.len());
    };
    Ok(entries.iter().map(|&entry| MacAddressLayout(entry).into()).collect())
}
