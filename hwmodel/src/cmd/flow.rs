//! Commands for flow tables, which steer the frames that arrive. A group holds a mask, and its entries hold values.
//!
//! The layouts leave out the tables, fields and actions that nicsim does not offer.

use super::CommandOut;

constants! {
    /// The `table_type` of the tables that steer a function's received frames.
    pub const TABLE_NIC_RX: u8 = 0 => Linux "MLX5_FLOW_TABLE_TYPE_NIC_RX";
    /// [`SetFlowTableRootIn::op_mod`]: have no root.
    pub const DISCONNECT_ROOT: u16 = 1 => Unconfirmed "Linux's mlx5 fs_cmd.c";
    /// [`SetFteIn::op_mod`]: change an entry that exists.
    pub const MODIFY_ENTRY: u16 = 1 => Unconfirmed "Linux's mlx5 fs_cmd.c";
    /// [`ModifyFlowTableIn::modify_field_select`]: set what a miss does.
    pub const MODIFY_TABLE_MISS: u16 = 1 => Linux "MLX5_MODIFY_FLOW_TABLE_MISS_TABLE_ID";
    /// [`CreateFlowGroupIn::match_criteria_enable`]: [`MatchParam::outer_headers`] counts.
    pub const MATCH_OUTER: u8 = 1 => Linux "1 << MLX5_CREATE_FLOW_GROUP_IN_MATCH_CRITERIA_ENABLE_OUTER_HEADERS";
    /// [`CreateFlowGroupIn::match_criteria_enable`]: [`MatchParam::misc_parameters`] counts.
    pub const MATCH_MISC: u8 = 2 => Linux "1 << MLX5_CREATE_FLOW_GROUP_IN_MATCH_CRITERIA_ENABLE_MISC_PARAMETERS";
    /// [`SetFteIn::modify_enable_mask`]: set the action.
    pub const MODIFY_ACTION: u8 = 1 => Linux "1 << MLX5_SET_FTE_MODIFY_ENABLE_MASK_ACTION";
    /// [`SetFteIn::modify_enable_mask`]: set the flow tag.
    pub const MODIFY_FLOW_TAG: u8 = 2 => Linux "1 << MLX5_SET_FTE_MODIFY_ENABLE_MASK_FLOW_TAG";
    /// [`SetFteIn::modify_enable_mask`]: set the destinations.
    pub const MODIFY_DESTINATIONS: u8 = 4 => Linux "1 << MLX5_SET_FTE_MODIFY_ENABLE_MASK_DESTINATION_LIST";
}

layout! {
    /// The fields of a frame's Ethernet, IP and transport headers. An IPv4 address is the last 4 bytes of its field.
    pub struct MatchHeaders[0x40] = Ifc "fte_match_set_lyr_2_4" {
        smac_47_16: u32 = 0x0, 32;
        smac_15_0: u16 = 0x20, 16;
        /// The type after any VLAN tags.
        ethertype: u16 = 0x30, 16;
        dmac_47_16: u32 = 0x40, 32;
        dmac_15_0: u16 = 0x60, 16;
        first_prio: u8 = 0x70, 3;
        first_cfi: bool = 0x73, 1;
        first_vid: u16 = 0x74, 12;
        ip_protocol: u8 = 0x80, 8;
        ip_dscp: u8 = 0x88, 6;
        ip_ecn: u8 = 0x8e, 2;
        cvlan_tag: bool = 0x90, 1;
        svlan_tag: bool = 0x91, 1;
        frag: bool = 0x92, 1;
        ip_version: u8 = 0x93, 4;
        tcp_flags: u16 = 0x97, 9;
        tcp_sport: u16 = 0xa0, 16;
        tcp_dport: u16 = 0xb0, 16;
        ttl_hoplimit: u8 = 0xd8, 8;
        udp_sport: u16 = 0xe0, 16;
        udp_dport: u16 = 0xf0, 16;
        src_ip: [u8; 16] = 0x100, 128 as "src_ipv4_src_ipv6";
        dst_ip: [u8; 16] = 0x180, 128 as "dst_ipv4_dst_ipv6";
    }

    /// A frame's other fields.
    pub struct MatchMisc[0x40] = Ifc "fte_match_set_misc" {
        outer_ipv6_flow_label: u32 = 0xec, 20;
    }

    /// A group's mask, or an entry's values.
    pub struct MatchParam[0x200] = Ifc "fte_match_param" {
        outer_headers: MatchHeaders = 0x0, 512;
        misc_parameters: MatchMisc = 0x200, 512;
    }

    /// A flow table. It can pass a frame on only to a table of a higher level.
    pub struct FlowTableContext[0x28] = Ifc "flow_table_context" {
        table_miss_action: MissAction = 0x4, 4;
        level: u8 = 0x8, 8;
        log_size: u8 = 0x18, 8;
        table_miss_id: u32 = 0x28, 24;
    }

    /// An entry: what it matches, and what it does. Its [`Destination`]s follow.
    pub struct FlowContext[0x300] = Ifc "flow_context" {
        group_id: u32 = 0x20, 32;
        flow_tag: u32 = 0x48, 24;
        action: FlowAction = 0x70, 16;
        destination_list_size: u32 = 0x88, 24;
        match_value: MatchParam = 0x200, 4096;
    }

    /// Where an entry sends a frame.
    pub struct Destination[0x8] = Ifc "dest_format_struct" {
        destination_type: DestinationType = 0x0, 8;
        destination_id: u32 = 0x8, 24;
    }

    /// Makes a flow table.
    pub struct CreateFlowTableIn[0x40] = Ifc "create_flow_table_in" {
        table_type: u8 = 0x80, 8;
        flow_table_context: FlowTableContext = 0xc0, 320;
    }

    /// The answer to [`CreateFlowTableIn`].
    pub struct CreateFlowTableOut[0x10] = Ifc "create_flow_table_out" {
        table_id: u32 = 0x48, 24;
    }

    /// Changes where a table sends the frames that match no entry.
    pub struct ModifyFlowTableIn[0x40] = Ifc "modify_flow_table_in" {
        modify_field_select: u16 = 0x70, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        flow_table_context: FlowTableContext = 0xc0, 320;
    }

    /// Frees a flow table.
    pub struct DestroyFlowTableIn[0x40] = Ifc "destroy_flow_table_in" {
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
    }

    /// Names the table that frames meet first.
    pub struct SetFlowTableRootIn[0x40] = Ifc "set_flow_table_root_in" {
        op_mod: u16 = 0x30, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
    }

    /// Makes a group of a range of a table's entries.
    pub struct CreateFlowGroupIn[0x400] = Ifc "create_flow_group_in" {
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        start_flow_index: u32 = 0xe0, 32;
        end_flow_index: u32 = 0x120, 32;
        match_criteria_enable: u8 = 0x1f8, 8;
        match_criteria: MatchParam = 0x200, 4096;
    }

    /// The answer to [`CreateFlowGroupIn`].
    pub struct CreateFlowGroupOut[0x10] = Ifc "create_flow_group_out" {
        group_id: u32 = 0x48, 24;
    }

    /// Frees a group.
    pub struct DestroyFlowGroupIn[0x40] = Ifc "destroy_flow_group_in" {
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        group_id: u32 = 0xc0, 32;
    }

    /// Makes or changes an entry. Of those that match a frame, the one with the lowest index acts.
    pub struct SetFteIn[0x340] = Ifc "set_fte_in" {
        op_mod: u16 = 0x30, 16;
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        modify_enable_mask: u8 = 0xd8, 8;
        flow_index: u32 = 0x100, 32;
        flow_context: FlowContext = 0x200, 6144;
    }

    /// Removes an entry.
    pub struct DeleteFteIn[0x40] = Ifc "delete_fte_in" {
        table_type: u8 = 0x80, 8;
        table_id: u32 = 0xa8, 24;
        flow_index: u32 = 0x100, 32;
    }
}

commands! {
    CREATE_FLOW_TABLE: CreateFlowTableIn => CreateFlowTableOut,
    MODIFY_FLOW_TABLE: ModifyFlowTableIn => CommandOut,
    DESTROY_FLOW_TABLE: DestroyFlowTableIn => CommandOut,
    SET_FLOW_TABLE_ROOT: SetFlowTableRootIn => CommandOut,
    CREATE_FLOW_GROUP: CreateFlowGroupIn => CreateFlowGroupOut,
    DESTROY_FLOW_GROUP: DestroyFlowGroupIn => CommandOut,
    SET_FLOW_TABLE_ENTRY: SetFteIn => CommandOut,
    DELETE_FLOW_TABLE_ENTRY: DeleteFteIn => CommandOut,
}

open_enum! {
    /// What a table does with a frame that matches no entry. By default it drops it.
    pub enum MissAction(u8) = "MLX5_FLOW_TABLE_MISS_ACTION_" {
        DEFAULT = 0 as "DEF",
        FORWARD = 1 as "FWD",
    }

    /// What an entry does.
    pub enum FlowAction(u16) = "MLX5_FLOW_CONTEXT_ACTION_" {
        ALLOW = 0x1,
        DROP = 0x2,
        FORWARD = 0x4 as "FWD_DEST",
    }

    /// What a [`Destination`] is.
    pub enum DestinationType(u8) = "MLX5_IFC_FLOW_DESTINATION_TYPE_" {
        FLOW_TABLE = 1,
        TIR = 2,
    }
}
