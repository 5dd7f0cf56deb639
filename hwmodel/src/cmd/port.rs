//! Commands and registers for the port and its addresses.

use super::CommandOut;
use crate::{Gid, Mac, Qpn};

constants! {
    /// [`AccessRegisterIn::op_mod`]: write the register.
    pub const REGISTER_WRITE: u16 = 0 => Linux "MLX5_ACCESS_REGISTER_IN_OP_MOD_WRITE";
    /// [`AccessRegisterIn::op_mod`]: read the register.
    pub const REGISTER_READ: u16 = 1 => Linux "MLX5_ACCESS_REGISTER_IN_OP_MOD_READ";
    /// [`PaosReg::admin_status`] and [`PaosReg::oper_status`]: up.
    pub const PORT_UP: u8 = 1 => Linux "MLX5_PORT_UP";
    /// [`PaosReg::admin_status`] and [`PaosReg::oper_status`]: down.
    pub const PORT_DOWN: u8 = 2 => Linux "MLX5_PORT_DOWN";
    /// [`QueryVportStateOut::state`]: up.
    pub const VPORT_UP: u8 = 1 => Linux "VPORT_STATE_UP";
    /// [`ModifyVportStateIn::admin_state`]: as the port is.
    pub const VPORT_AUTO: u8 = 2 => Linux "MLX5_VPORT_ADMIN_STATE_AUTO";
    /// [`ModifyVportStateIn::op_mod`]: the switch's way to the port.
    pub const VPORT_UPLINK: u16 = 2 => Linux "MLX5_VPORT_STATE_OP_MOD_UPLINK";
    /// [`HcaVportContext::vport_state`]: down.
    pub const IB_PORT_DOWN: u8 = 1 => Linux "IB_PORT_DOWN";
    /// [`HcaVportContext::vport_state`]: the link is up, and the subnet manager has not finished with it.
    pub const IB_PORT_INIT: u8 = 2 => Linux "IB_PORT_INIT";
    /// [`HcaVportContext::vport_state`]: active.
    pub const IB_PORT_ACTIVE: u8 = 4 => Linux "IB_PORT_ACTIVE";
    /// [`PpcntReg::grp`]: an Ethernet port's counters of IEEE 802.3.
    pub const IEEE_802_3_COUNTERS: u8 = 0 => Linux "MLX5_IEEE_802_3_COUNTERS_GROUP";
    /// [`PpcntReg::grp`]: an InfiniBand port's error counters.
    pub const IB_PORT_COUNTERS: u8 = 0x20 => Linux "MLX5_INFINIBAND_PORT_COUNTERS_GROUP";
    /// [`RoceAddrLayout::roce_version`]: RoCE v2.
    pub const ROCE_VERSION_2: u8 = 2 => Linux "MLX5_ROCE_VERSION_2";
    /// [`RoceAddrLayout::roce_l3_type`]: IPv4.
    pub const ROCE_L3_TYPE_IPV4: u8 = 0 => Linux "MLX5_ROCE_L3_TYPE_IPV4";
    /// [`RoceAddrLayout::roce_l3_type`]: IPv6.
    pub const ROCE_L3_TYPE_IPV6: u8 = 1 => Linux "MLX5_ROCE_L3_TYPE_IPV6";
}

layout! {
    /// An Ethernet port's settings. One of its lists may follow, in entries of 8 bytes.
    pub struct NicVportContext[0x100] = Ifc "nic_vport_context" {
        min_wqe_inline_mode: u8 = 0x5, 3;
        disable_uc_local_lb: bool = 0x1e, 1;
        roce_en: bool = 0x1f, 1;
        mtu: u16 = 0x130, 16;
        system_image_guid: u64 = 0x140, 64;
        port_guid: u64 = 0x180, 64;
        node_guid: u64 = 0x1c0, 64;
        promisc_uc: bool = 0x780, 1;
        promisc_mc: bool = 0x781, 1;
        promisc_all: bool = 0x782, 1;
        allowed_list_type: AddressList = 0x785, 3;
        allowed_list_size: u16 = 0x794, 12;
        permanent_address: MacAddressLayout = 0x7a0, 64;
    }

    /// Which settings to change.
    pub struct ModifyNicVportFieldSelect[0x4] = Ifc "modify_nic_vport_field_select" {
        affiliation: bool = 0x12, 1;
        disable_uc_local_lb: bool = 0x14, 1;
        disable_mc_local_lb: bool = 0x15, 1;
        node_guid: bool = 0x16, 1;
        port_guid: bool = 0x17, 1;
        min_inline: bool = 0x18, 1;
        mtu: bool = 0x19, 1;
        change_event: bool = 0x1a, 1;
        promisc: bool = 0x1b, 1;
        permanent_address: bool = 0x1c, 1;
        addresses_list: bool = 0x1d, 1;
        roce_en: bool = 0x1e, 1;
    }

    /// An Ethernet address.
    pub struct MacAddressLayout[0x8] = Ifc "mac_address_layout" {
        mac_addr_47_32: u16 = 0x10, 16;
        mac_addr_31_0: u32 = 0x20, 32;
    }

    /// Has the switch before the PFs of one port send a unicast MAC's frames to this one.
    pub struct SetL2TableEntryIn[0x40] = Ifc "set_l2_table_entry_in" {
        table_index: u32 = 0xa8, 24;
        mac_address: MacAddressLayout = 0x100, 64;
    }

    /// A source address for RoCE.
    pub struct RoceAddrLayout[0x20] = Ifc "roce_addr_layout" {
        source_l3_address: Gid = 0x0, 128;
        vlan_valid: bool = 0x83, 1;
        vlan_id: u16 = 0x84, 12;
        source_mac_47_32: u16 = 0x90, 16;
        source_mac_31_0: u32 = 0xa0, 32;
        roce_l3_type: u8 = 0xd4, 4;
        roce_version: u8 = 0xd8, 8;
    }

    /// An InfiniBand port's state.
    pub struct HcaVportContext[0x200] = Ifc "hca_vport_context" {
        field_select: u32 = 0x0, 32;
        sm_virt_aware: bool = 0x100, 1;
        has_smi: bool = 0x101, 1;
        has_raw: bool = 0x102, 1;
        grh_required: bool = 0x103, 1;
        num_port_plane: u8 = 0x108, 8;
        port_physical_state: u8 = 0x110, 4;
        vport_state_policy: u8 = 0x114, 4;
        port_state: u8 = 0x118, 4;
        vport_state: u8 = 0x11c, 4;
        system_image_guid: u64 = 0x140, 64;
        port_guid: u64 = 0x180, 64;
        node_guid: u64 = 0x1c0, 64;
        cap_mask1: u32 = 0x200, 32;
        cap_mask1_field_select: u32 = 0x220, 32;
        cap_mask2: u32 = 0x240, 32;
        cap_mask2_field_select: u32 = 0x260, 32;
        lid: u16 = 0x300, 16;
        init_type_reply: u8 = 0x314, 4;
        lmc: u8 = 0x318, 3;
        subnet_timeout: u8 = 0x31b, 5;
        sm_lid: u16 = 0x320, 16;
        sm_sl: u8 = 0x330, 4;
        qkey_violation_counter: u16 = 0x340, 16;
        pkey_violation_counter: u16 = 0x350, 16;
    }

    /// Packets and bytes.
    pub struct TrafficCounter[0x10] = Ifc "traffic_counter" {
        packets: u64 = 0x0, 64;
        octets: u64 = 0x40, 64;
    }

    /// The port's administrative and operational status.
    pub struct PaosReg[0x10] = Ifc "paos_reg" {
        swid: u8 = 0x0, 8;
        local_port: u8 = 0x8, 8;
        admin_status: u8 = 0x14, 4;
        oper_status: u8 = 0x1c, 4;
        ase: bool = 0x20, 1;
        ee: bool = 0x21, 1;
        e: u8 = 0x3e, 2;
    }

    /// The port's MTU.
    pub struct PmtuReg[0x10] = Ifc "pmtu_reg" {
        local_port: u8 = 0x8, 8;
        max_mtu: u16 = 0x20, 16;
        admin_mtu: u16 = 0x40, 16;
        oper_mtu: u16 = 0x60, 16;
    }

    /// The port's speed.
    pub struct PtysReg[0x40] = Ifc "ptys_reg" {
        local_port: u8 = 0x8, 8;
        proto_mask: u8 = 0x1d, 3;
        eth_proto_capability: u32 = 0x60, 32;
        eth_proto_admin: u32 = 0xc0, 32;
        eth_proto_oper: u32 = 0x120, 32;
        ib_link_width_oper: u16 = 0x140, 16;
        ib_proto_oper: u16 = 0x150, 16;
    }

    /// Whether an Ethernet port sends and obeys pause frames.
    pub struct PfccReg[0x20] = Ifc "pfcc_reg" {
        local_port: u8 = 0x8, 8;
        pptx: bool = 0x40, 1;
        pprx: bool = 0x60, 1;
    }

    /// An InfiniBand port's virtual lanes. 1 stands for lane 0 alone.
    pub struct PvlcReg[0x10] = Ifc "pvlc_reg" {
        local_port: u8 = 0x8, 8;
        vl_hw_cap: u8 = 0x3c, 4;
        vl_admin: u8 = 0x5c, 4;
        vl_operational: u8 = 0x7c, 4;
    }

    /// A group of the port's counters. The last two fields are those of [`IB_PORT_COUNTERS`].
    pub struct PpcntReg[0x100] = Ifc "ppcnt_reg" {
        local_port: u8 = 0x8, 8;
        grp: u8 = 0x1a, 6;
        clr: bool = 0x20, 1;
        counter_set: [u8; 0xf8] = 0x40, 1984;
        port_rcv_errors: u16 = 0x60, 16 as "counter_set.ib_port_cntrs_grp_data_layout.port_rcv_errors";
        port_xmit_discards: u16 = 0x90, 16 as "counter_set.ib_port_cntrs_grp_data_layout.port_xmit_discards";
    }

    /// What [`PpcntReg::counter_set`] holds for [`IEEE_802_3_COUNTERS`]. Each counter is two words, the high one first.
    pub struct EthernetCounters[0xf8] = Ifc "eth_802_3_cntrs_grp_data_layout" {
        frames_transmitted_high: u32 = 0x0, 32 as "a_frames_transmitted_ok_high";
        frames_transmitted_low: u32 = 0x20, 32 as "a_frames_transmitted_ok_low";
        frames_received_high: u32 = 0x40, 32 as "a_frames_received_ok_high";
        frames_received_low: u32 = 0x60, 32 as "a_frames_received_ok_low";
        octets_transmitted_high: u32 = 0x100, 32 as "a_octets_transmitted_ok_high";
        octets_transmitted_low: u32 = 0x120, 32 as "a_octets_transmitted_ok_low";
        octets_received_high: u32 = 0x140, 32 as "a_octets_received_ok_high";
        octets_received_low: u32 = 0x160, 32 as "a_octets_received_ok_low";
        too_long_high: u32 = 0x300, 32 as "a_frame_too_long_errors_high";
        too_long_low: u32 = 0x320, 32 as "a_frame_too_long_errors_low";
    }

    /// The text by which a node is known on an InfiniBand subnet.
    pub struct NodeDescReg[0x40] = Unconfirmed "Linux's mlx5_ib main.c" {}

    /// Reads or writes the register whose contents follow.
    pub struct AccessRegisterIn[0x10] = Ifc "access_register_in" {
        op_mod: u16 = 0x30, 16;
        register_id: RegisterId = 0x50, 16;
        argument: u32 = 0x60, 32;
    }

    /// The register's contents follow.
    pub struct AccessRegisterOut[0x10] = Ifc "access_register_out" {}

    /// Asks whether an Ethernet port is up.
    pub struct QueryVportStateIn[0x10] = Ifc "query_vport_state_in" {
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
    }

    /// The answer to [`QueryVportStateIn`].
    pub struct QueryVportStateOut[0x10] = Ifc "query_vport_state_out" {
        admin_state: u8 = 0x78, 4;
        state: u8 = 0x7c, 4;
    }

    /// Takes a port of the card's switch up or down.
    pub struct ModifyVportStateIn[0x10] = Ifc "modify_vport_state_in" {
        op_mod: u16 = 0x30, 16;
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        admin_state: u8 = 0x78, 4;
    }

    /// Reads an Ethernet port's settings.
    pub struct QueryNicVportContextIn[0x10] = Ifc "query_nic_vport_context_in" {
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        allowed_list_type: AddressList = 0x65, 3;
    }

    /// The answer to [`QueryNicVportContextIn`].
    pub struct QueryNicVportContextOut[0x110] = Ifc "query_nic_vport_context_out" {
        nic_vport_context: NicVportContext = 0x80, 2048;
    }

    /// Changes an Ethernet port's settings.
    pub struct ModifyNicVportContextIn[0x200] = Ifc "modify_nic_vport_context_in" {
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        field_select: ModifyNicVportFieldSelect = 0x60, 32;
        nic_vport_context: NicVportContext = 0x800, 2048;
    }

    /// Sets an entry of the RoCE address table. An all-zero address clears it.
    pub struct SetRoceAddressIn[0x30] = Ifc "set_roce_address_in" {
        roce_address_index: u16 = 0x40, 16;
        vhca_port_num: u8 = 0x5c, 4;
        roce_address: RoceAddrLayout = 0x80, 256;
    }

    /// Reads an entry of the RoCE address table.
    pub struct QueryRoceAddressIn[0x10] = Ifc "query_roce_address_in" {
        roce_address_index: u16 = 0x40, 16;
        vhca_port_num: u8 = 0x5c, 4;
    }

    /// The answer to [`QueryRoceAddressIn`].
    pub struct QueryRoceAddressOut[0x30] = Ifc "query_roce_address_out" {
        roce_address: RoceAddrLayout = 0x80, 256;
    }

    /// Reads an InfiniBand port's state.
    pub struct QueryHcaVportContextIn[0x10] = Ifc "query_hca_vport_context_in" {
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
    }

    /// The answer to [`QueryHcaVportContextIn`].
    pub struct QueryHcaVportContextOut[0x210] = Ifc "query_hca_vport_context_out" {
        hca_vport_context: HcaVportContext = 0x80, 4096;
    }

    /// Changes the bits of an InfiniBand port's `cap_mask1` that `cap_mask1_field_select` names.
    pub struct ModifyHcaVportContextIn[0x210] = Ifc "modify_hca_vport_context_in" {
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
        hca_vport_context: HcaVportContext = 0x80, 4096;
    }

    /// Reads an InfiniBand port's GID.
    pub struct QueryHcaVportGidIn[0x10] = Ifc "query_hca_vport_gid_in" {
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
        gid_index: u16 = 0x70, 16;
    }

    /// The GIDs follow.
    pub struct QueryHcaVportGidOut[0x10] = Ifc "query_hca_vport_gid_out" {
        gids_num: u16 = 0x60, 16;
    }

    /// Reads an InfiniBand port's partition key.
    pub struct QueryHcaVportPkeyIn[0x10] = Ifc "query_hca_vport_pkey_in" {
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
        pkey_index: u16 = 0x70, 16;
    }

    /// The keys follow, each in the low half of four bytes.
    pub struct QueryHcaVportPkeyOut[0x10] = Ifc "query_hca_vport_pkey_out" {}

    /// Reads the port's counters.
    pub struct QueryVportCounterIn[0x20] = Ifc "query_vport_counter_in" {
        other_vport: bool = 0x40, 1;
        port_num: u8 = 0x4c, 4;
        vport_number: u16 = 0x50, 16;
        clear: bool = 0xc0, 1;
    }

    /// The answer to [`QueryVportCounterIn`].
    pub struct QueryVportCounterOut[0x210] = Ifc "query_vport_counter_out" {
        received_errors: TrafficCounter = 0x80, 128;
        transmit_errors: TrafficCounter = 0x100, 128;
        received_ib_unicast: TrafficCounter = 0x180, 128;
        transmitted_ib_unicast: TrafficCounter = 0x200, 128;
        received_ib_multicast: TrafficCounter = 0x280, 128;
        transmitted_ib_multicast: TrafficCounter = 0x300, 128;
        received_eth_broadcast: TrafficCounter = 0x380, 128;
        transmitted_eth_broadcast: TrafficCounter = 0x400, 128;
        received_eth_unicast: TrafficCounter = 0x480, 128;
        transmitted_eth_unicast: TrafficCounter = 0x500, 128;
        received_eth_multicast: TrafficCounter = 0x580, 128;
        transmitted_eth_multicast: TrafficCounter = 0x600, 128;
    }

    /// Adds a datagram queue pair to a multicast group.
    pub struct AttachToMcgIn[0x20] = Ifc "attach_to_mcg_in" {
        qpn: Qpn = 0x48, 24;
        multicast_gid: Gid = 0x80, 128;
    }

    /// Takes a queue pair out of a multicast group.
    pub struct DetachFromMcgIn[0x20] = Ifc "detach_from_mcg_in" {
        qpn: Qpn = 0x48, 24;
        multicast_gid: Gid = 0x80, 128;
    }
}

commands! {
    ACCESS_REG: AccessRegisterIn => AccessRegisterOut,
    QUERY_VPORT_STATE: QueryVportStateIn => QueryVportStateOut,
    MODIFY_VPORT_STATE: ModifyVportStateIn => CommandOut,
    QUERY_NIC_VPORT_CONTEXT: QueryNicVportContextIn => QueryNicVportContextOut,
    MODIFY_NIC_VPORT_CONTEXT: ModifyNicVportContextIn => CommandOut,
    SET_ROCE_ADDRESS: SetRoceAddressIn => CommandOut,
    SET_L2_TABLE_ENTRY: SetL2TableEntryIn => CommandOut,
    QUERY_ROCE_ADDRESS: QueryRoceAddressIn => QueryRoceAddressOut,
    QUERY_HCA_VPORT_CONTEXT: QueryHcaVportContextIn => QueryHcaVportContextOut,
    MODIFY_HCA_VPORT_CONTEXT: ModifyHcaVportContextIn => CommandOut,
    QUERY_HCA_VPORT_GID: QueryHcaVportGidIn => QueryHcaVportGidOut,
    QUERY_HCA_VPORT_PKEY: QueryHcaVportPkeyIn => QueryHcaVportPkeyOut,
    QUERY_VPORT_COUNTER: QueryVportCounterIn => QueryVportCounterOut,
    ATTACH_TO_MCG: AttachToMcgIn => CommandOut,
    DETACH_FROM_MCG: DetachFromMcgIn => CommandOut,
}

open_enum! {
    /// A register for [`AccessRegisterIn`].
    pub enum RegisterId(u16) = "MLX5_REG_" {
        PMTU = 0x5003,
        PTYS = 0x5004,
        PAOS = 0x5006,
        PFCC = 0x5007,
        PPCNT = 0x5008,
        PVLC = 0x500f,
        NODE_DESC = 0x6001,
        HOST_ENDIANNESS = 0x7004,
    }

    /// A list of what an Ethernet function wants to receive.
    pub enum AddressList(u8) = "MLX5_NVPRT_LIST_TYPE_" {
        UNICAST = 0 as "UC",
        MULTICAST = 1 as "MC",
        VLAN = 2,
    }
}

impl From<Mac> for MacAddressLayout {
    fn from(mac: Mac) -> Self {
        *Self::new().set_mac_addr_47_32(mac.parts().0).set_mac_addr_31_0(mac.parts().1)
    }
}

impl From<MacAddressLayout> for Mac {
    fn from(layout: MacAddressLayout) -> Self {
        Self::from_parts(layout.mac_addr_47_32(), layout.mac_addr_31_0())
    }
}
