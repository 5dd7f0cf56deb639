//! Event queue entries.
//!
//! The driver sets every owner bit before it creates the queue. An entry is the driver's when its owner bit
//! equals the parity of the lap. The fields under `data` overlap; the event's type says which apply.

constants! {
    /// Offset of the byte that holds the owner bit.
    pub const OWNER: usize = 63 => Linux "offsetof(struct mlx5_eqe, owner)";
}

layout! {
    /// An event.
    pub struct Eqe[0x40] = Linux "mlx5_eqe" {
        kind: EventType = 0x8, 8 as "type";
        sub_type: u8 = 0x18, 8;
        completion_cqn: u32 = 0x1c0, 32 as "data.comp.cqn";
        /// 0 for a queue pair.
        queue_type: u8 = 0x1a0, 8 as "data.qp_srq.type";
        /// The number of the queue pair or shared receive queue.
        queue_number: u32 = 0x1c0, 32 as "data.qp_srq.qp_srq_n";
        error_cqn: u32 = 0x100, 32 as "data.cq_err.cqn";
        cq_syndrome: CqErrorSyndrome = 0x158, 8 as "data.cq_err.syndrome";
        /// The port's number, in the high four bits.
        port: u8 = 0x140, 8 as "data.port.port";
        /// One bit for each command slot that has completed.
        command_slots: u32 = 0x100, 32 as "data.cmd.vector";
        pages_function: u16 = 0x110, 16 as "data.req_pages.func_id";
        /// Pages wanted, or when negative, pages to take back.
        pages: i32 = 0x120, 32 as "data.req_pages.num_pages";
        signature: u8 = 0x1f0, 8;
        /// Only the lowest bit counts.
        owner: u8 = 0x1f8, 8;
    }
}

open_enum! {
    /// The kind of an event. Its value is also its bit in an EQ's event mask.
    pub enum EventType(u8) = "MLX5_EVENT_TYPE_" {
        COMP = 0x00,
        PATH_MIG = 0x01,
        COMM_EST = 0x02,
        SQ_DRAINED = 0x03,
        CQ_ERROR = 0x04,
        WQ_CATAS_ERROR = 0x05,
        PATH_MIG_FAILED = 0x07,
        INTERNAL_ERROR = 0x08,
        PORT_CHANGE = 0x09,
        CMD = 0x0a,
        PAGE_REQUEST = 0x0b,
        WQ_INVAL_REQ_ERROR = 0x10,
        WQ_ACCESS_ERROR = 0x11,
        SRQ_CATAS_ERROR = 0x12,
        SRQ_LAST_WQE = 0x13,
        SRQ_RQ_LIMIT = 0x14,
    }

    /// The sub-type of a port event.
    pub enum PortChange(u8) = "MLX5_PORT_CHANGE_SUBTYPE_" {
        DOWN = 1,
        ACTIVE = 4,
        INITIALIZED = 5,
        LID = 6,
        PKEY = 7,
        GUID = 8,
        CLIENT_REREG = 9,
    }

    /// The kind of queue that an event is about.
    pub enum QueueType(u8) = "MLX5_EVENT_QUEUE_TYPE_" {
        QP = 0,
        RQ = 1,
        SQ = 2,
    }

    /// Why a completion queue failed.
    pub enum CqErrorSyndrome(u8) = "MLX5_CQ_ERROR_SYNDROME_" {
        CQ_OVERRUN = 1,
        CQ_ACCESS_VIOLATION_ERROR = 2,
    }
}
