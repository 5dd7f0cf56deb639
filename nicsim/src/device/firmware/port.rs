//! Commands and registers for the port and its addresses.

use hwmodel::cmd::*;
use hwmodel::roce::DEFAULT_PKEY;
use hwmodel::{Gid, Layout};

use super::error::{no_reserved_bits, refuse, require};
use super::{DONE, Executor, Outcome, Reply};
use crate::device::{ROCE_ADDRESSES, Vport};

const INFINIBAND_MTU: u16 = 4096;
/// Values of `port_physical_state`.
const POLLING: u8 = 2;
const LINK_UP: u8 = 5;
/// The bits of `cap_mask1` that announce a service of the host: connection management, SNMP tunnels, device
/// management and vendor classes.
const HOST_SERVICES: u32 = 1 << 16 | 1 << 17 | 1 << 19 | 1 << 20;

impl Executor<'_> {
    pub(super) fn access_register(
        &mut self,
        command: AccessRegisterIn,
        data: &[u8],
    ) -> Outcome<Reply<AccessRegisterOut>> {
        let write = command.op_mod() == REGISTER_WRITE;
        let contents = match command.register_id() {
            RegisterId::HOST_ENDIANNESS => data.to_vec(),
            RegisterId::PAOS => self.port_status(PaosReg::from_prefix(data), write)?.0.to_vec(),
            RegisterId::PMTU => self.port_mtu(PmtuReg::from_prefix(data), write)?.0.to_vec(),
            RegisterId::PTYS if !write => speed(&self.nic.vport, PtysReg::from_prefix(data)).0.to_vec(),
            RegisterId::PVLC if !write => self.lanes(PvlcReg::from_prefix(data))?.0.to_vec(),
            RegisterId::PPCNT if !write => self.port_errors(PpcntReg::from_prefix(data))?.0.to_vec(),
            RegisterId::NODE_DESC => {
                if write {
                    self.nic.vport.description = NodeDescReg::from_prefix(data);
                }
                self.nic.vport.description.0.to_vec()
            }
            other => refuse!(Status::BAD_PARAM_ERR, "the model has no register {other} to access that way"),
        };
        Ok(Reply(AccessRegisterOut::new(), contents))
    }

    fn port_status(&mut self, mut register: PaosReg, write: bool) -> Outcome<PaosReg> {
        require!(register.local_port() == 1, "local_port must be 1");
        if write && register.ase() {
            let up = register.admin_status() != PORT_DOWN;
            require!(self.nic.vport.physical || up, "a virtual function cannot take the port down");
            self.nic.change_vport(|vport| vport.admin_up = up);
        }
        let status = |up| if up { PORT_UP } else { PORT_DOWN };
        Ok(*register
            .set_admin_status(status(self.nic.vport.admin_up))
            .set_oper_status(status(self.nic.vport.is_up())))
    }

    fn port_mtu(&mut self, mut register: PmtuReg, write: bool) -> Outcome<PmtuReg> {
        let vport = &mut self.nic.vport;
        require!(register.local_port() == 1, "local_port must be 1");
        if write && !vport.is_infiniband() {
            require!(vport.physical, "a virtual function cannot set the port's MTU");
            require!(
                register.admin_mtu() <= Vport::MAX_FRAME_MTU,
                "the largest MTU is {}",
                Vport::MAX_FRAME_MTU
            );
            vport.frame_mtu = register.admin_mtu();
        }
        let (max, mtu) = if vport.is_infiniband() {
            (INFINIBAND_MTU, INFINIBAND_MTU)
        } else {
            (Vport::MAX_FRAME_MTU, vport.frame_mtu)
        };
        Ok(*register.set_max_mtu(max).set_admin_mtu(mtu).set_oper_mtu(mtu))
    }

    fn lanes(&self, mut register: PvlcReg) -> Outcome<PvlcReg> {
        self.infiniband_port()?;
        require!(register.local_port() == 1, "local_port must be 1");
        Ok(*register.set_vl_hw_cap(1).set_vl_admin(1).set_vl_operational(1))
    }

    fn port_errors(&self, register: PpcntReg) -> Outcome<PpcntReg> {
        require!(register.local_port() == 1, "local_port must be 1");
        require!(
            register.grp() == IB_PORT_COUNTERS && !register.clr(),
            "only the InfiniBand group of counters is offered, and it cannot be cleared"
        );
        Ok(self.infiniband_port()?.counters.errors(register))
    }

    pub(super) fn query_port_state(&mut self, _: QueryVportStateIn, _: &[u8]) -> Outcome<QueryVportStateOut> {
        let state = if self.nic.vport.is_up() { VPORT_UP } else { 0 };
        Ok(*QueryVportStateOut::new().set_admin_state(VPORT_UP).set_state(state))
    }

    pub(super) fn query_ethernet_port(
        &mut self,
        _: QueryNicVportContextIn,
        _: &[u8],
    ) -> Outcome<QueryNicVportContextOut> {
        let vport = &self.nic.vport;
        let (high, low) = vport.mac.parts();
        let mut context = NicVportContext::new();
        context
            .set_permanent_address(*MacAddressLayout::new().set_mac_addr_47_32(high).set_mac_addr_31_0(low));
        context.set_roce_en(vport.roce_enabled).set_mtu(vport.frame_mtu);
        context.set_system_image_guid(vport.guid()).set_node_guid(vport.guid()).set_port_guid(vport.guid());
        Ok(*QueryNicVportContextOut::new().set_nic_vport_context(context))
    }

    pub(super) fn modify_ethernet_port(&mut self, command: ModifyNicVportContextIn, _: &[u8]) -> Outcome {
        require!(!self.nic.vport.is_infiniband(), "the port is InfiniBand");
        require!(!command.field_select().permanent_address(), "the MAC address is fixed");
        if command.field_select().roce_en() {
            self.nic.vport.roce_enabled = command.nic_vport_context().roce_en();
        }
        DONE
    }

    fn roce_address(&mut self, index: u16) -> Outcome<&mut Option<RoceAddrLayout>> {
        require!(!self.nic.vport.is_infiniband(), "the port is InfiniBand");
        require!(
            usize::from(index) < ROCE_ADDRESSES,
            "the table has {ROCE_ADDRESSES} entries, and no entry {index}"
        );
        Ok(&mut self.nic.vport.roce_addresses[usize::from(index)])
    }

    pub(super) fn set_roce_address(&mut self, command: SetRoceAddressIn, _: &[u8]) -> Outcome {
        let address = command.roce_address();
        no_reserved_bits(&address, 0)?;
        let entry = (address.source_l3_address() != Gid::default()).then_some(address);
        require!(entry.is_none() || address.roce_version() == ROCE_VERSION_2, "only RoCE v2 is offered");
        *self.roce_address(command.roce_address_index())? = entry;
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

    fn infiniband_port(&self) -> Outcome<&Vport> {
        require!(self.nic.vport.is_infiniband(), "the port is Ethernet");
        Ok(&self.nic.vport)
    }

    pub(super) fn query_infiniband_port(
        &mut self,
        _: QueryHcaVportContextIn,
        _: &[u8],
    ) -> Outcome<QueryHcaVportContextOut> {
        let vport = self.infiniband_port()?;
        let (state, physical) =
            if vport.is_up() { (IB_PORT_ACTIVE, LINK_UP) } else { (IB_PORT_DOWN, POLLING) };
        let mut context = HcaVportContext::new();
        context.set_port_state(state).set_vport_state(state).set_port_physical_state(physical);
        context.set_system_image_guid(vport.guid()).set_node_guid(vport.guid()).set_port_guid(vport.guid());
        context.set_lid(vport.lid()).set_sm_lid(1).set_subnet_timeout(18);
        context.set_cap_mask1(vport.capability_mask).set_cap_mask1_field_select(HOST_SERVICES);
        Ok(*QueryHcaVportContextOut::new().set_hca_vport_context(context))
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

/// A nominal 100 Gb/s: four lanes of EDR, or 100GBASE-CR4.
fn speed(vport: &Vport, mut register: PtysReg) -> PtysReg {
    if vport.is_infiniband() {
        *register.set_ib_link_width_oper(1 << 2).set_ib_proto_oper(1 << 5)
    } else {
        *register.set_eth_proto_oper(1 << 20)
    }
}
