//! Commands for queue pairs and their counters.

use super::CommandOut;
use crate::Qpn;
use crate::context::Qpc;

layout! {
    /// Makes a queue pair. The addresses of its pages follow.
    pub struct CreateQpIn[0x110] = Ifc "create_qp_in" {
        qpc_ext: bool = 0x40, 1;
        input_qpn: u32 = 0x48, 24;
        opt_param_mask: u32 = 0x80, 32;
        ece: u32 = 0xa0, 32;
        qpc: Qpc = 0xc0, 1856;
        wq_umem_offset: u64 = 0x800, 64;
        wq_umem_id: u32 = 0x840, 32;
        wq_umem_valid: bool = 0x860, 1;
    }

    /// The answer to [`CreateQpIn`].
    pub struct CreateQpOut[0x10] = Ifc "create_qp_out" {
        qpn: Qpn = 0x48, 24;
        ece: u32 = 0x60, 32;
    }

    /// Frees a queue pair.
    pub struct DestroyQpIn[0x10] = Ifc "destroy_qp_in" {
        qpn: Qpn = 0x48, 24;
    }

    /// Moves a queue pair from reset to initialised.
    pub struct Rst2initQpIn[0x110] = Ifc "rst2init_qp_in" {
        qpn: Qpn = 0x48, 24;
        opt_param_mask: u32 = 0x80, 32;
        ece: u32 = 0xa0, 32;
        qpc: Qpc = 0xc0, 1856;
    }

    /// Changes an initialised queue pair.
    pub struct Init2initQpIn[0x110] = Ifc "init2init_qp_in" {
        qpn: Qpn = 0x48, 24;
        opt_param_mask: u32 = 0x80, 32;
        ece: u32 = 0xa0, 32;
        qpc: Qpc = 0xc0, 1856;
    }

    /// Makes a queue pair ready to receive.
    pub struct Init2rtrQpIn[0x110] = Ifc "init2rtr_qp_in" {
        qpn: Qpn = 0x48, 24;
        opt_param_mask: u32 = 0x80, 32;
        ece: u32 = 0xa0, 32;
        qpc: Qpc = 0xc0, 1856;
    }

    /// Makes a queue pair ready to send.
    pub struct Rtr2rtsQpIn[0x110] = Ifc "rtr2rts_qp_in" {
        qpn: Qpn = 0x48, 24;
        opt_param_mask: u32 = 0x80, 32;
        ece: u32 = 0xa0, 32;
        qpc: Qpc = 0xc0, 1856;
    }

    /// Changes a queue pair that is ready to send.
    pub struct Rts2rtsQpIn[0x110] = Ifc "rts2rts_qp_in" {
        qpn: Qpn = 0x48, 24;
        opt_param_mask: u32 = 0x80, 32;
        ece: u32 = 0xa0, 32;
        qpc: Qpc = 0xc0, 1856;
    }

    /// Lets an unreliable queue pair send again after an error.
    pub struct Sqerr2rtsQpIn[0x110] = Ifc "sqerr2rts_qp_in" {
        qpn: Qpn = 0x48, 24;
        opt_param_mask: u32 = 0x80, 32;
        qpc: Qpc = 0xc0, 1856;
    }

    /// Moves a queue pair to the error state, which flushes it.
    pub struct QpToErrIn[0x10] = Ifc "qp_2err_in" {
        qpn: Qpn = 0x48, 24;
    }

    /// Resets a queue pair.
    pub struct QpToRstIn[0x10] = Ifc "qp_2rst_in" {
        qpn: Qpn = 0x48, 24;
    }

    /// Reads a queue pair.
    pub struct QueryQpIn[0x10] = Ifc "query_qp_in" {
        qpc_ext: bool = 0x40, 1;
        qpn: Qpn = 0x48, 24;
    }

    /// The answer to [`QueryQpIn`].
    pub struct QueryQpOut[0x110] = Ifc "query_qp_out" truncated {
        opt_param_mask: u32 = 0x80, 32;
        qpc: Qpc = 0xc0, 1856;
    }

    /// Makes a counter set for queue pairs.
    pub struct AllocQCounterIn[0x10] = Ifc "alloc_q_counter_in" {}

    /// The answer to [`AllocQCounterIn`].
    pub struct AllocQCounterOut[0x10] = Ifc "alloc_q_counter_out" {
        counter_set_id: u8 = 0x58, 8;
    }

    /// Frees a counter set.
    pub struct DeallocQCounterIn[0x10] = Ifc "dealloc_q_counter_in" {
        counter_set_id: u8 = 0x58, 8;
    }

    /// Reads a counter set.
    pub struct QueryQCounterIn[0x20] = Ifc "query_q_counter_in" {
        other_vport: bool = 0x40, 1;
        vport_number: u16 = 0x50, 16;
        clear: bool = 0xc0, 1;
        aggregate: bool = 0xc1, 1;
        counter_set_id: u8 = 0xf8, 8;
    }

    /// The answer to [`QueryQCounterIn`].
    pub struct QueryQCounterOut[0x100] = Ifc "query_q_counter_out" {
        rx_write_requests: u32 = 0x80, 32;
        rx_read_requests: u32 = 0xc0, 32;
        rx_atomic_requests: u32 = 0x100, 32;
        out_of_buffer: u32 = 0x180, 32;
        out_of_sequence: u32 = 0x1c0, 32;
        duplicate_request: u32 = 0x200, 32;
        rnr_nak_retry_err: u32 = 0x240, 32;
        packet_seq_err: u32 = 0x280, 32;
        implied_nak_seq_err: u32 = 0x2c0, 32;
        local_ack_timeout_err: u32 = 0x300, 32;
        resp_cqe_error: u32 = 0x480, 32;
        req_cqe_error: u32 = 0x4a0, 32;
    }
}

commands! {
    CREATE_QP: CreateQpIn => CreateQpOut,
    DESTROY_QP: DestroyQpIn => CommandOut,
    RST2INIT_QP: Rst2initQpIn => CommandOut,
    INIT2INIT_QP: Init2initQpIn => CommandOut,
    INIT2RTR_QP: Init2rtrQpIn => CommandOut,
    RTR2RTS_QP: Rtr2rtsQpIn => CommandOut,
    RTS2RTS_QP: Rts2rtsQpIn => CommandOut,
    SQERR2RTS_QP: Sqerr2rtsQpIn => CommandOut,
    TO_ERR_QP: QpToErrIn => CommandOut,
    TO_RST_QP: QpToRstIn => CommandOut,
    QUERY_QP: QueryQpIn => QueryQpOut,
    ALLOC_Q_COUNTER: AllocQCounterIn => AllocQCounterOut,
    DEALLOC_Q_COUNTER: DeallocQCounterIn => CommandOut,
    QUERY_Q_COUNTER: QueryQCounterIn => QueryQCounterOut,
}
