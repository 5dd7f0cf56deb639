//! The registers that `ACCESS_REG` reaches. A virtual function may write the port's, to no effect.

use hwmodel::Layout;
use hwmodel::cmd::*;

use super::error::{refuse, require};
use super::{Executor, Outcome, Reply};
use crate::device::{Quirks, Vport};

const INFINIBAND_MTU: u16 = 4096;
/// 100GBASE-CR4.
const ETHERNET_PROTOCOL: u32 = 1 << 20;

impl Executor<'_> {
    pub(super) fn access_register(
        &mut self,
        command: AccessRegisterIn,
        data: &[u8],
    ) -> Outcome<Reply<AccessRegisterOut>> {
        let write = command.op_mod() == REGISTER_WRITE;
        if write && matches!(command.register_id(), RegisterId::PAOS | RegisterId::PMTU) {
            self.check_port_may_change()?;
        }
        let contents = match command.register_id() {
            RegisterId::HOST_ENDIANNESS => data.to_vec(),
            RegisterId::PAOS => self.port_status(PaosReg::from_prefix(data), write)?.0.to_vec(),
            RegisterId::PMTU => self.port_mtu(PmtuReg::from_prefix(data), write)?.0.to_vec(),
            RegisterId::PFCC => self.pauses(PfccReg::from_prefix(data), write)?.0.to_vec(),
            RegisterId::PTYS if !write => speed(&self.nic.vport, PtysReg::from_prefix(data)).0.to_vec(),
            RegisterId::PVLC if !write => self.lanes(PvlcReg::from_prefix(data))?.0.to_vec(),
            RegisterId::PPCNT if !write => self.port_counters(PpcntReg::from_prefix(data))?.0.to_vec(),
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

    pub(super) fn check_port_may_change(&self) -> Outcome<()> {
        if self.has(Quirks::FIXED_PORT) {
            refuse!(Status::BAD_OP_ERR, "the function may not change the port's state or an MTU");
        }
        Ok(())
    }

    fn port_status(&mut self, mut register: PaosReg, write: bool) -> Outcome<PaosReg> {
        require!(register.local_port() == 1, "local_port must be 1");
        if write && register.ase() && self.nic.vport.physical {
            let up = register.admin_status() != PORT_DOWN;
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
        if write && vport.physical && !vport.is_infiniband() {
            require!(
                register.admin_mtu() <= Vport::MAX_FRAME_MTU,
                "the largest MTU is {}",
                Vport::MAX_FRAME_MTU
            );
            vport.change(|vport| vport.port_mtu = register.admin_mtu());
        }
        let (max, mtu) = if vport.is_infiniband() {
            (INFINIBAND_MTU, INFINIBAND_MTU)
        } else {
            (Vport::MAX_FRAME_MTU, vport.port_mtu)
        };
        Ok(*register.set_max_mtu(max).set_admin_mtu(mtu).set_oper_mtu(mtu))
    }

    fn lanes(&self, mut register: PvlcReg) -> Outcome<PvlcReg> {
        self.infiniband_port()?;
        require!(register.local_port() == 1, "local_port must be 1");
        Ok(*register.set_vl_hw_cap(1).set_vl_admin(1).set_vl_operational(1))
    }

    fn port_counters(&self, mut register: PpcntReg) -> Outcome<PpcntReg> {
        require!(register.local_port() == 1, "local_port must be 1");
        require!(!register.clr(), "the port's counters cannot be cleared");
        let vport = &self.nic.vport;
        register.set_counter_set([0; _]);
        Ok(match (vport.is_infiniband(), register.grp()) {
            (true, IB_PORT_COUNTERS) => vport.counters.errors(register),
            (false, IEEE_802_3_COUNTERS) => *register.set_counter_set(vport.counters.of_ethernet_port().0),
            // The other Ethernet groups count what the model lacks, such as pauses and symbol errors.
            (false, ..IB_PORT_COUNTERS) => register,
            (_, group) => refuse!(Status::BAD_PARAM_ERR, "the port has no group {group:#x} of counters"),
        })
    }

    fn pauses(&mut self, register: PfccReg, write: bool) -> Outcome<PfccReg> {
        require!(register.local_port() == 1, "local_port must be 1");
        let vport = self.ethernet_port()?;
        if write && vport.physical {
            vport.pauses = register;
        }
        Ok(*vport.pauses.set_local_port(1))
    }
}

/// A nominal 100 Gb/s: on InfiniBand, four lanes of EDR.
fn speed(vport: &Vport, mut register: PtysReg) -> PtysReg {
    if vport.is_infiniband() {
        *register.set_ib_link_width_oper(1 << 2).set_ib_proto_oper(1 << 5)
    } else {
        register.set_eth_proto_capability(ETHERNET_PROTOCOL).set_eth_proto_admin(ETHERNET_PROTOCOL);
        *register.set_eth_proto_oper(ETHERNET_PROTOCOL)
    }
}
