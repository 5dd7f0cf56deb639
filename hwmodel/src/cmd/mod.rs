//! Commands: their opcodes, inputs and outputs.
//!
//! Every input starts with a [`CommandIn`] and every output with a [`CommandOut`]. A set bit after that header
//! and outside the declared fields is reserved, or belongs to a feature that nicsim does not offer.

use crate::Layout;
use crate::trace::Shape;

/// The input of a command. Whoever sends it fills in the opcode.
pub trait Command: Layout {
    /// The opcode.
    const OPCODE: Opcode;
    /// What firmware answers.
    type Output: Layout;
}

macro_rules! commands {
    ($($opcode:ident: $input:ty => $output:ty,)*) => {
        $(impl $crate::cmd::Command for $input {
            const OPCODE: $crate::cmd::Opcode = $crate::cmd::Opcode::$opcode;
            type Output = $output;
        })*

        pub(super) static SHAPES: &[($crate::cmd::Opcode, ($crate::trace::Shape, $crate::trace::Shape))] = &[$(
            ($crate::cmd::Opcode::$opcode, ($crate::trace::Shape::of::<$input>(), $crate::trace::Shape::of::<$output>())),
        )*];
    };
}

mod boot;
mod ethernet;
mod flow;
mod mad;
mod memic;
mod objects;
mod port;
mod qp;
mod umem;
mod xrc;

pub use boot::*;
pub use ethernet::*;
pub use flow::*;
pub use mad::*;
pub use memic::*;
pub use objects::*;
pub use port::*;
pub use qp::*;
pub use umem::*;
pub use xrc::*;

/// The layouts of a command's input and output.
pub(crate) fn shapes(opcode: Opcode) -> Option<(Shape, Shape)> {
    let modules = [
        boot::SHAPES,
        ethernet::SHAPES,
        flow::SHAPES,
        mad::SHAPES,
        memic::SHAPES,
        objects::SHAPES,
        port::SHAPES,
        qp::SHAPES,
        umem::SHAPES,
        xrc::SHAPES,
    ];
    modules.into_iter().flatten().find(|(known, _)| *known == opcode).map(|&(_, shapes)| shapes)
}

layout! {
    /// The start of every input.
    pub struct CommandIn[0x10] = Ifc "alloc_pd_in" {
        opcode: Opcode = 0x0, 16;
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
    }

    /// The start of every output, and the whole of most.
    pub struct CommandOut[0x10] = Ifc "nop_out" {
        status: Status = 0x0, 8;
        syndrome: u32 = 0x20, 32;
    }
}

open_enum! {
    /// A command.
    pub enum Opcode(u16) = "MLX5_CMD_OP_" {
        QUERY_HCA_CAP = 0x100,
        QUERY_ADAPTER = 0x101,
        INIT_HCA = 0x102,
        TEARDOWN_HCA = 0x103,
        ENABLE_HCA = 0x104,
        DISABLE_HCA = 0x105,
        QUERY_PAGES = 0x107,
        MANAGE_PAGES = 0x108,
        SET_HCA_CAP = 0x109,
        QUERY_ISSI = 0x10a,
        SET_ISSI = 0x10b,
        CREATE_MKEY = 0x200,
        QUERY_MKEY = 0x201,
        DESTROY_MKEY = 0x202,
        ALLOC_MEMIC = 0x205,
        DEALLOC_MEMIC = 0x206,
        CREATE_EQ = 0x301,
        DESTROY_EQ = 0x302,
        QUERY_EQ = 0x303,
        CREATE_CQ = 0x400,
        DESTROY_CQ = 0x401,
        QUERY_CQ = 0x402,
        MODIFY_CQ = 0x403,
        CREATE_QP = 0x500,
        DESTROY_QP = 0x501,
        RST2INIT_QP = 0x502,
        INIT2RTR_QP = 0x503,
        RTR2RTS_QP = 0x504,
        RTS2RTS_QP = 0x505,
        SQERR2RTS_QP = 0x506,
        TO_ERR_QP = 0x507 as "2ERR_QP",
        TO_RST_QP = 0x50a as "2RST_QP",
        QUERY_QP = 0x50b,
        MAD_IFC = 0x50d,
        INIT2INIT_QP = 0x50e,
        CREATE_XRC_SRQ = 0x705,
        DESTROY_XRC_SRQ = 0x706,
        QUERY_XRC_SRQ = 0x707,
        ARM_XRC_SRQ = 0x708,
        QUERY_VPORT_STATE = 0x750,
        MODIFY_VPORT_STATE = 0x751,
        QUERY_NIC_VPORT_CONTEXT = 0x754,
        MODIFY_NIC_VPORT_CONTEXT = 0x755,
        QUERY_ROCE_ADDRESS = 0x760,
        SET_ROCE_ADDRESS = 0x761,
        QUERY_HCA_VPORT_CONTEXT = 0x762,
        MODIFY_HCA_VPORT_CONTEXT = 0x763,
        QUERY_HCA_VPORT_GID = 0x764,
        QUERY_HCA_VPORT_PKEY = 0x765,
        QUERY_VPORT_COUNTER = 0x770,
        ALLOC_Q_COUNTER = 0x771,
        DEALLOC_Q_COUNTER = 0x772,
        QUERY_Q_COUNTER = 0x773,
        ALLOC_PD = 0x800,
        DEALLOC_PD = 0x801,
        ALLOC_UAR = 0x802,
        DEALLOC_UAR = 0x803,
        ACCESS_REG = 0x805,
        ATTACH_TO_MCG = 0x806,
        DETACH_FROM_MCG = 0x807,
        NOP = 0x80d,
        ALLOC_XRCD = 0x80e,
        DEALLOC_XRCD = 0x80f,
        ALLOC_TRANSPORT_DOMAIN = 0x816,
        DEALLOC_TRANSPORT_DOMAIN = 0x817,
        SET_L2_TABLE_ENTRY = 0x829,
        CREATE_TIR = 0x900,
        MODIFY_TIR = 0x901,
        DESTROY_TIR = 0x902,
        CREATE_SQ = 0x904,
        MODIFY_SQ = 0x905,
        DESTROY_SQ = 0x906,
        QUERY_SQ = 0x907,
        CREATE_RQ = 0x908,
        MODIFY_RQ = 0x909,
        DESTROY_RQ = 0x90a,
        QUERY_RQ = 0x90b,
        CREATE_RMP = 0x90c,
        MODIFY_RMP = 0x90d,
        DESTROY_RMP = 0x90e,
        QUERY_RMP = 0x90f,
        CREATE_TIS = 0x912,
        MODIFY_TIS = 0x913,
        DESTROY_TIS = 0x914,
        CREATE_RQT = 0x916,
        MODIFY_RQT = 0x917,
        DESTROY_RQT = 0x918,
        SET_FLOW_TABLE_ROOT = 0x92f,
        CREATE_FLOW_TABLE = 0x930,
        DESTROY_FLOW_TABLE = 0x931,
        CREATE_FLOW_GROUP = 0x933,
        DESTROY_FLOW_GROUP = 0x934,
        SET_FLOW_TABLE_ENTRY = 0x936,
        DELETE_FLOW_TABLE_ENTRY = 0x938,
        MODIFY_FLOW_TABLE = 0x93c,
        CREATE_UMEM = 0xa08,
        DESTROY_UMEM = 0xa0a,
    }

    /// How a command ended.
    pub enum Status(u8) = "MLX5_CMD_STAT_" {
        OK = 0x0,
        INT_ERR = 0x1,
        BAD_OP_ERR = 0x2,
        BAD_PARAM_ERR = 0x3,
        BAD_SYS_STATE_ERR = 0x4,
        BAD_RES_ERR = 0x5,
        RES_BUSY = 0x6,
        NOT_READY = 0x7,
        LIM_ERR = 0x8,
        BAD_RES_STATE_ERR = 0x9,
        IX_ERR = 0xa,
        NO_RES_ERR = 0xf,
        BAD_QP_STATE_ERR = 0x10,
        BAD_PKT_ERR = 0x30,
        BAD_SIZE_OUTS_CQES_ERR = 0x40,
        BAD_INP_LEN_ERR = 0x50,
        BAD_OUTP_LEN_ERR = 0x51,
    }
}
