//! The InfiniBand port's subnet management agent, which can describe the port and nothing more.

use hwmodel::Layout;
use hwmodel::cmd::*;

use super::error::require;
use super::{Executor, Outcome};

/// How InfiniBand writes an MTU of 4096 bytes.
const MTU_4096: u8 = 5;

impl Executor<'_> {
    /// A MAD that the agent cannot serve fails in its own status, not in the command's.
    pub(super) fn management_datagram(&mut self, command: MadIfcIn, _: &[u8]) -> Outcome<MadIfcOut> {
        require!(command.port() == 1, "port must be 1");
        let (vport, mut packet) = (self.port_info()?, Smp(command.mad()));
        let version = (packet.base_version(), packet.mgmt_class(), packet.class_version());
        let status = match (version, packet.method(), packet.attr_id(), packet.attr_mod()) {
            // Port 0 stands for the one that the packet came through.
            ((MAD_BASE_VERSION, MAD_CLASS_SUBNET, 1), MAD_GET, MAD_PORT_INFO, 0 | 1) => {
                packet.set_data(std::array::from_fn(|at| vport.as_bytes().get(at).copied().unwrap_or(0)));
                0
            }
            ((MAD_BASE_VERSION, MAD_CLASS_SUBNET, 1), MAD_GET, MAD_GUID_INFO, 0) => {
                let guid = self.nic.vport.guid().to_be_bytes();
                packet.set_data(std::array::from_fn(|at| guid.get(at).copied().unwrap_or(0)));
                0
            }
            ((MAD_BASE_VERSION, MAD_CLASS_SUBNET, 1), MAD_GET, MAD_PORT_INFO | MAD_GUID_INFO, _) => {
                MAD_BAD_VALUE
            }
            ((MAD_BASE_VERSION, MAD_CLASS_SUBNET, 1), ..) => MAD_UNSUPPORTED,
            _ => MAD_BAD_VERSION,
        };
        Ok(*MadIfcOut::new()
            .set_response_mad_packet(packet.set_method(MAD_GET_RESPONSE).set_status(status).0))
    }

    fn port_info(&mut self) -> Outcome<PortInfo> {
        let context = self.infiniband_context()?;
        let prefix = u128::from_be_bytes(self.nic.vport.infiniband_gid().0) >> 64;
        let mut info = PortInfo::new();
        info.set_gid_prefix(prefix as u64).set_lid(context.lid()).set_sm_lid(context.sm_lid());
        info.set_port_state(context.port_state()).set_physical_state(context.port_physical_state());
        Ok(*info
            .set_cap_mask(context.cap_mask1())
            .set_local_port_num(1)
            .set_neighbor_mtu(MTU_4096)
            .set_mtu_cap(MTU_4096))
    }
}
