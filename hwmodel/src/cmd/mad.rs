//! The command that hands an InfiniBand management datagram (MAD) to the port's own agent.

constants! {
    /// The only [`Smp::base_version`] of InfiniBand.
    pub const MAD_BASE_VERSION: u8 = 1 => Linux "IB_MGMT_BASE_VERSION";
    /// [`Smp::mgmt_class`]: subnet management, routed by LID.
    pub const MAD_CLASS_SUBNET: u8 = 0x01 => Linux "IB_MGMT_CLASS_SUBN_LID_ROUTED";
    /// [`Smp::method`]: read an attribute.
    pub const MAD_GET: u8 = 0x01 => Linux "IB_MGMT_METHOD_GET";
    /// [`Smp::method`]: the answer to a read or a write.
    pub const MAD_GET_RESPONSE: u8 = 0x81 => Linux "IB_MGMT_METHOD_GET_RESP";
    /// [`Smp::attr_id`]: eight of the port's GUIDs.
    pub const MAD_GUID_INFO: u16 = 0x14 => Linux "be16_to_cpu(IB_SMP_ATTR_GUID_INFO)";
    /// [`Smp::attr_id`]: a [`PortInfo`].
    pub const MAD_PORT_INFO: u16 = 0x15 => Linux "be16_to_cpu(IB_SMP_ATTR_PORT_INFO)";
    /// [`Smp::status`]: the agent lacks this version or class.
    pub const MAD_BAD_VERSION: u16 = 0x04 => Linux "IB_MGMT_MAD_STATUS_BAD_VERSION";
    /// [`Smp::status`]: the agent lacks this pair of method and attribute.
    pub const MAD_UNSUPPORTED: u16 = 0x0c => Linux "IB_MGMT_MAD_STATUS_UNSUPPORTED_METHOD_ATTRIB";
    /// [`Smp::status`]: the attribute or its modifier has a bad value.
    pub const MAD_BAD_VALUE: u16 = 0x1c => Linux "IB_MGMT_MAD_STATUS_INVALID_ATTRIB_VALUE";
}

layout! {
    /// A subnet management packet.
    pub struct Smp[0x100] = Linux "ib_smp" {
        base_version: u8 = 0x0, 8;
        mgmt_class: u8 = 0x8, 8;
        class_version: u8 = 0x10, 8;
        method: u8 = 0x18, 8;
        status: u16 = 0x20, 16;
        tid: u64 = 0x40, 64;
        attr_id: u16 = 0x80, 16;
        attr_mod: u32 = 0xa0, 32;
        data: [u8; 64] = 0x200, 512;
    }

    /// The start of the attribute that describes a port.
    pub struct PortInfo[0x2a] = Linux "ib_port_info" truncated {
        gid_prefix: u64 = 0x40, 64;
        lid: u16 = 0x80, 16;
        sm_lid: u16 = 0x90, 16;
        cap_mask: u32 = 0xa0, 32;
        local_port_num: u8 = 0xe0, 8;
        port_state: u8 = 0x104, 4 in "linkspeed_portstate";
        physical_state: u8 = 0x108, 4 in "portphysstate_linkdown";
        neighbor_mtu: u8 = 0x120, 4 in "neighbormtu_mastersmsl";
        mtu_cap: u8 = 0x14c, 4 in "inittypereply_mtucap";
    }

    /// Hands over a MAD. The bits of `op_mod` waive the checks of its keys.
    pub struct MadIfcIn[0x110] = Ifc "mad_ifc_in" {
        op_mod: u16 = 0x30, 16;
        remote_lid: u16 = 0x40, 16;
        plane_index: u8 = 0x50, 8;
        port: u8 = 0x58, 8;
        mad: [u8; 256] = 0x80, 2048;
    }

    /// The answer to [`MadIfcIn`].
    pub struct MadIfcOut[0x110] = Ifc "mad_ifc_out" {
        response_mad_packet: [u8; 256] = 0x80, 2048;
    }
}

commands! {
    MAD_IFC: MadIfcIn => MadIfcOut,
}
