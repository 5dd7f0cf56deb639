//! Commands for Ethernet's send and receive queues, and for the objects that join them to the port.
//!
//! The contexts leave out the fields of offloads that nicsim does not offer, such as hairpins, LRO and TLS.

use super::CommandOut;
use crate::context::Wq;

constants! {
    /// [`Wq::wq_type`]: a ring that is used in order.
    pub const WQ_TYPE_CYCLIC: u8 = 1 => Linux "MLX5_WQ_TYPE_CYCLIC";
    /// [`ModifyRqIn::modify_bitmask`]: set [`Rqc::vsd`].
    pub const MODIFY_RQ_VSD: u64 = 1 << 1 => Linux "MLX5_MODIFY_RQ_IN_MODIFY_BITMASK_VSD";
    /// [`ModifyRqIn::modify_bitmask`]: set [`Rqc::counter_set_id`].
    pub const MODIFY_RQ_COUNTER_SET: u64 = 1 << 3 => Linux "MLX5_MODIFY_RQ_IN_MODIFY_BITMASK_RQ_COUNTER_SET_ID";
    /// [`Tirc::self_lb_block`]: despite the name, take unicast frames from the same transport domain.
    pub const SELF_LOOPBACK_UNICAST: u8 = 1 => Linux "MLX5_TIRC_SELF_LB_BLOCK_BLOCK_UNICAST";
    /// [`Tirc::self_lb_block`]: likewise for multicast frames.
    pub const SELF_LOOPBACK_MULTICAST: u8 = 2 => Linux "MLX5_TIRC_SELF_LB_BLOCK_BLOCK_MULTICAST";
}

layout! {
    /// A transport interface for sending (TIS).
    pub struct Tisc[0xa0] = Ifc "tisc" {
        prio: u8 = 0xc, 4;
        transport_domain: u32 = 0x128, 24;
    }

    /// The fields of a frame that RSS hashes, if the frame has these protocols.
    pub struct HashFields[0x4] = Ifc "rx_hash_field_select" {
        ipv6: bool = 0x0, 1 as "l3_prot_type";
        udp: bool = 0x1, 1 as "l4_prot_type";
        /// Bits of [`HashField`].
        selected_fields: u32 = 0x2, 30;
    }

    /// A transport interface for receiving (TIR): one receive queue, or a table of them and a hash.
    pub struct Tirc[0xf0] = Ifc "tirc" {
        disp_type: Dispatch = 0x20, 4;
        inline_rqn: u32 = 0xe8, 24;
        rx_hash_symmetric: bool = 0x100, 1;
        indirect_table: u32 = 0x108, 24;
        rx_hash_fn: HashFunction = 0x120, 4;
        self_lb_block: u8 = 0x126, 2;
        transport_domain: u32 = 0x128, 24;
        rx_hash_toeplitz_key: [u8; 40] = 0x140, 320;
        rx_hash_field_selector_outer: HashFields = 0x280, 32;
    }

    /// A table of receive queues (RQT). Their numbers follow, 4 bytes each.
    pub struct Rqtc[0xf0] = Ifc "rqtc" {
        rqt_max_size: u16 = 0xb0, 16;
        rqt_actual_size: u16 = 0xd0, 16;
    }

    /// A send queue.
    pub struct Sqc[0xf0] = Ifc "sqc" {
        rlky: bool = 0x0, 1;
        flush_in_error_en: bool = 0x3, 1;
        min_wqe_inline_mode: u8 = 0x5, 3;
        state: WqState = 0x8, 4;
        reg_umr: bool = 0xc, 1;
        ts_format: u8 = 0x1a, 2;
        user_index: u32 = 0x28, 24;
        cqn: u32 = 0x48, 24;
        tis_lst_sz: u16 = 0x100, 16;
        tis_num_0: u32 = 0x168, 24;
        wq: Wq = 0x180, 1536;
    }

    /// A receive queue.
    pub struct Rqc[0xf0] = Ifc "rqc" {
        rlky: bool = 0x0, 1;
        /// VLAN stripping is disabled.
        vsd: bool = 0x3, 1;
        state: WqState = 0x8, 4;
        flush_in_error_en: bool = 0xd, 1;
        ts_format: u8 = 0x1a, 2;
        user_index: u32 = 0x28, 24;
        cqn: u32 = 0x48, 24;
        counter_set_id: u8 = 0x60, 8;
        wq: Wq = 0x180, 1536;
    }

    /// Makes a transport domain. A frame does not loop back into the domain that sent it.
    pub struct AllocTransportDomainIn[0x10] = Ifc "alloc_transport_domain_in" {}

    /// The answer to [`AllocTransportDomainIn`].
    pub struct AllocTransportDomainOut[0x10] = Ifc "alloc_transport_domain_out" {
        transport_domain: u32 = 0x48, 24;
    }

    /// Frees a transport domain.
    pub struct DeallocTransportDomainIn[0x10] = Ifc "dealloc_transport_domain_in" {
        transport_domain: u32 = 0x48, 24;
    }

    /// Makes a TIS.
    pub struct CreateTisIn[0xc0] = Ifc "create_tis_in" {
        ctx: Tisc = 0x100, 1280;
    }

    /// The answer to [`CreateTisIn`].
    pub struct CreateTisOut[0x10] = Ifc "create_tis_out" {
        tisn: u32 = 0x48, 24;
    }

    /// Changes a TIS's priority.
    pub struct ModifyTisIn[0xc0] = Ifc "modify_tis_in" {
        tisn: u32 = 0x48, 24;
        prio: bool = 0xbf, 1 as "bitmask.prio";
        ctx: Tisc = 0x100, 1280;
    }

    /// Frees a TIS.
    pub struct DestroyTisIn[0x10] = Ifc "destroy_tis_in" {
        tisn: u32 = 0x48, 24;
    }

    /// Makes a TIR.
    pub struct CreateTirIn[0x110] = Ifc "create_tir_in" {
        ctx: Tirc = 0x100, 1920;
    }

    /// The answer to [`CreateTirIn`].
    pub struct CreateTirOut[0x10] = Ifc "create_tir_out" {
        tirn: u32 = 0x48, 24;
    }

    /// Changes the parts of a TIR that the flags name.
    pub struct ModifyTirIn[0x110] = Ifc "modify_tir_in" {
        tirn: u32 = 0x48, 24;
        self_lb_en: bool = 0xbb, 1 as "bitmask.self_lb_en";
        hash: bool = 0xbd, 1 as "bitmask.hash";
        packet_merge: bool = 0xbf, 1 as "bitmask.packet_merge";
        ctx: Tirc = 0x100, 1920;
    }

    /// Frees a TIR.
    pub struct DestroyTirIn[0x10] = Ifc "destroy_tir_in" {
        tirn: u32 = 0x48, 24;
    }

    /// Makes an RQT.
    pub struct CreateRqtIn[0x110] = Ifc "create_rqt_in" {
        rqt_context: Rqtc = 0x100, 1920;
    }

    /// The answer to [`CreateRqtIn`].
    pub struct CreateRqtOut[0x10] = Ifc "create_rqt_out" {
        rqtn: u32 = 0x48, 24;
    }

    /// Replaces an RQT's queues.
    pub struct ModifyRqtIn[0x110] = Ifc "modify_rqt_in" {
        rqtn: u32 = 0x48, 24;
        rqn_list: bool = 0xbf, 1 as "bitmask.rqn_list";
        ctx: Rqtc = 0x100, 1920;
    }

    /// Frees an RQT.
    pub struct DestroyRqtIn[0x10] = Ifc "destroy_rqt_in" {
        rqtn: u32 = 0x48, 24;
    }

    /// Makes a send queue. Its pages' addresses follow.
    pub struct CreateSqIn[0x110] = Ifc "create_sq_in" {
        ctx: Sqc = 0x100, 1920;
    }

    /// The answer to [`CreateSqIn`].
    pub struct CreateSqOut[0x10] = Ifc "create_sq_out" {
        sqn: u32 = 0x48, 24;
    }

    /// Moves a send queue from `sq_state` to the state in `ctx`.
    pub struct ModifySqIn[0x110] = Ifc "modify_sq_in" {
        sq_state: WqState = 0x40, 4;
        sqn: u32 = 0x48, 24;
        modify_bitmask: u64 = 0x80, 64;
        ctx: Sqc = 0x100, 1920;
    }

    /// Reads a send queue.
    pub struct QuerySqIn[0x10] = Ifc "query_sq_in" {
        sqn: u32 = 0x48, 24;
    }

    /// The answer to [`QuerySqIn`].
    pub struct QuerySqOut[0x110] = Ifc "query_sq_out" {
        sq_context: Sqc = 0x100, 1920;
    }

    /// Frees a send queue, in any state.
    pub struct DestroySqIn[0x10] = Ifc "destroy_sq_in" {
        sqn: u32 = 0x48, 24;
    }

    /// Makes a receive queue. Its pages' addresses follow.
    pub struct CreateRqIn[0x110] = Ifc "create_rq_in" {
        ctx: Rqc = 0x100, 1920;
    }

    /// The answer to [`CreateRqIn`].
    pub struct CreateRqOut[0x10] = Ifc "create_rq_out" {
        rqn: u32 = 0x48, 24;
    }

    /// Moves a receive queue from `rq_state` to the state in `ctx`, and sets what the mask names.
    pub struct ModifyRqIn[0x110] = Ifc "modify_rq_in" {
        rq_state: WqState = 0x40, 4;
        rqn: u32 = 0x48, 24;
        modify_bitmask: u64 = 0x80, 64;
        ctx: Rqc = 0x100, 1920;
    }

    /// Reads a receive queue.
    pub struct QueryRqIn[0x10] = Ifc "query_rq_in" {
        rqn: u32 = 0x48, 24;
    }

    /// The answer to [`QueryRqIn`].
    pub struct QueryRqOut[0x110] = Ifc "query_rq_out" {
        rq_context: Rqc = 0x100, 1920;
    }

    /// Frees a receive queue, in any state.
    pub struct DestroyRqIn[0x10] = Ifc "destroy_rq_in" {
        rqn: u32 = 0x48, 24;
    }
}

commands! {
    ALLOC_TRANSPORT_DOMAIN: AllocTransportDomainIn => AllocTransportDomainOut,
    DEALLOC_TRANSPORT_DOMAIN: DeallocTransportDomainIn => CommandOut,
    CREATE_TIS: CreateTisIn => CreateTisOut,
    MODIFY_TIS: ModifyTisIn => CommandOut,
    DESTROY_TIS: DestroyTisIn => CommandOut,
    CREATE_TIR: CreateTirIn => CreateTirOut,
    MODIFY_TIR: ModifyTirIn => CommandOut,
    DESTROY_TIR: DestroyTirIn => CommandOut,
    CREATE_RQT: CreateRqtIn => CreateRqtOut,
    MODIFY_RQT: ModifyRqtIn => CommandOut,
    DESTROY_RQT: DestroyRqtIn => CommandOut,
    CREATE_SQ: CreateSqIn => CreateSqOut,
    MODIFY_SQ: ModifySqIn => CommandOut,
    QUERY_SQ: QuerySqIn => QuerySqOut,
    DESTROY_SQ: DestroySqIn => CommandOut,
    CREATE_RQ: CreateRqIn => CreateRqOut,
    MODIFY_RQ: ModifyRqIn => CommandOut,
    QUERY_RQ: QueryRqIn => QueryRqOut,
    DESTROY_RQ: DestroyRqIn => CommandOut,
}

open_enum! {
    /// The state of a send or receive queue.
    pub enum WqState(u8) = "MLX5_SQC_STATE_" {
        RST = 0,
        RDY = 1,
        ERR = 3,
    }

    /// How a TIR chooses its receive queue.
    pub enum Dispatch(u8) = "MLX5_TIRC_DISP_TYPE_" {
        DIRECT = 0,
        INDIRECT = 1,
    }

    /// The hash of RSS.
    pub enum HashFunction(u8) = "MLX5_RX_HASH_FN_" {
        NONE = 0,
        INVERTED_XOR8 = 1,
        TOEPLITZ = 2,
    }

    /// Bits of [`HashFields::selected_fields`].
    pub enum HashField(u32) = "MLX5_HASH_FIELD_SEL_" {
        SRC_IP = 0x1,
        DST_IP = 0x2,
        L4_SPORT = 0x4,
        L4_DPORT = 0x8,
        IPSEC_SPI = 0x10,
    }
}
