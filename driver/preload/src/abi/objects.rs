//! The objects that the library makes, and their tables of functions, which the header's inline functions call.

use std::ffi::{c_char, c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use super::c_structs;
use super::values::*;

macro_rules! function {
    (($($argument:ty),*) $(-> $returns:ty)?) => { Option<unsafe extern "C" fn($($argument),*) $(-> $returns)?> };
}

/// An entry that stays null, which the header takes for "not supported" or never reads.
type Absent = usize;

c_structs! {
    struct ibv_device {
        _ops: [Absent; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64], dev_name: [c_char; 64],
        dev_path: [c_char; 256], ibdev_path: [c_char; 256],
    }

    struct ibv_context_ops {
        _compat_query_device: function!((*mut ibv_context, *mut ibv_device_attr) -> c_int),
        _compat_query_port: function!((*mut ibv_context, u8, *mut ibv_port_attr) -> c_int),
        _compat_alloc_pd: Absent, _compat_dealloc_pd: Absent, _compat_reg_mr: Absent, _compat_rereg_mr: Absent,
        _compat_dereg_mr: Absent, alloc_mw: Absent, bind_mw: Absent, dealloc_mw: Absent, _compat_create_cq: Absent,
        poll_cq: function!((*mut ibv_cq, c_int, *mut ibv_wc) -> c_int),
        req_notify_cq: function!((*mut ibv_cq, c_int) -> c_int),
        _compat_cq_event: Absent, _compat_resize_cq: Absent, _compat_destroy_cq: Absent, _compat_create_srq: Absent,
        _compat_modify_srq: Absent, _compat_query_srq: Absent, _compat_destroy_srq: Absent,
        post_srq_recv: function!((*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _compat_create_qp: Absent, _compat_query_qp: Absent, _compat_modify_qp: Absent, _compat_destroy_qp: Absent,
        post_send: function!((*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int),
        post_recv: function!((*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _compat_create_ah: Absent, _compat_destroy_ah: Absent, _compat_attach_mcast: Absent,
        _compat_detach_mcast: Absent, _compat_async_event: Absent,
    }

    struct ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
        mutex: pthread_mutex_t, abi_compat: usize,
    }

    /// As of rdma-core 44. It grows at the front, and `sz` tells newer programs how much of it there is.
    struct verbs_context {
        query_port: function!((*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int),
        advise_mr: Absent, alloc_null_mr: Absent, read_counters: Absent, attach_counters_point_flow: Absent,
        create_counters: Absent, destroy_counters: Absent, reg_dm_mr: Absent, alloc_dm: Absent, free_dm: Absent,
        modify_flow_action_esp: Absent, destroy_flow_action: Absent, create_flow_action_esp: Absent,
        modify_qp_rate_limit: Absent, alloc_parent_domain: Absent, dealloc_td: Absent, alloc_td: Absent,
        modify_cq: Absent, post_srq_ops: Absent, destroy_rwq_ind_table: Absent, create_rwq_ind_table: Absent,
        destroy_wq: Absent, modify_wq: Absent, create_wq: Absent,
        query_rt_values: function!((*mut ibv_context, *mut ibv_values_ex) -> c_int),
        create_cq_ex: function!((*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex),
        r#priv: Absent,
        query_device_ex: function!((*mut ibv_context, *const u32, *mut ibv_device_attr_ex, usize) -> c_int),
        ibv_destroy_flow: Absent, placeholder2 as "ABI_placeholder2": Absent, ibv_create_flow: Absent,
        placeholder1 as "ABI_placeholder1": Absent, open_qp: Absent,
        create_qp_ex: function!((*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp),
        get_srq_num: Absent, create_srq_ex: Absent, open_xrcd: Absent, close_xrcd: Absent,
        placeholder3 as "_ABI_placeholder3": u64, sz: usize, context: ibv_context,
    }

    struct ibv_pd { context: *mut ibv_context, handle: u32 }

    struct ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32, lkey: u32,
        rkey: u32,
    }

    struct ibv_ah { context: *mut ibv_context, pd: *mut ibv_pd, handle: u32 }

    struct ibv_comp_channel { context: *mut ibv_context, fd: c_int, refcnt: c_int }

    struct ibv_cq {
        context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: *mut c_void, handle: u32, cqe: c_int,
        mutex: pthread_mutex_t, cond: pthread_cond_t, comp_events_completed: u32, async_events_completed: u32,
    }

    /// Begins as an `ibv_cq` does.
    struct ibv_cq_ex {
        context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: *mut c_void, handle: u32, cqe: c_int,
        mutex: pthread_mutex_t, cond: pthread_cond_t, comp_events_completed: u32, async_events_completed: u32,
        comp_mask: u32, status: u32, wr_id: u64,
        start_poll: function!((*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int),
        next_poll: function!((*mut ibv_cq_ex) -> c_int),
        end_poll: function!((*mut ibv_cq_ex)),
        read_opcode: function!((*mut ibv_cq_ex) -> u32),
        read_vendor_err: function!((*mut ibv_cq_ex) -> u32),
        read_byte_len: function!((*mut ibv_cq_ex) -> u32),
        read_imm_data: function!((*mut ibv_cq_ex) -> u32),
        read_qp_num: function!((*mut ibv_cq_ex) -> u32),
        read_src_qp: function!((*mut ibv_cq_ex) -> u32),
        read_wc_flags: function!((*mut ibv_cq_ex) -> u32),
        read_slid: function!((*mut ibv_cq_ex) -> u32),
        read_sl: function!((*mut ibv_cq_ex) -> u8),
        read_dlid_path_bits: function!((*mut ibv_cq_ex) -> u8),
        read_completion_ts: function!((*mut ibv_cq_ex) -> u64),
        read_cvlan: Absent, read_flow_tag: Absent, read_tm_info: Absent, read_completion_wallclock_ns: Absent,
    }

    struct ibv_srq {
        context: *mut ibv_context, srq_context: *mut c_void, pd: *mut ibv_pd, handle: u32, mutex: pthread_mutex_t,
        cond: pthread_cond_t, events_completed: u32,
    }

    struct ibv_qp {
        context: *mut ibv_context, qp_context: *mut c_void, pd: *mut ibv_pd, send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq, srq: *mut ibv_srq, handle: u32, qp_num: u32, state: u32, qp_type: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }

    struct ibv_qp_ex {
        qp_base: ibv_qp, comp_mask: u64, wr_id: u64, wr_flags: u32,
        wr_atomic_cmp_swp: function!((*mut ibv_qp_ex, u32, u64, u64, u64)),
        wr_atomic_fetch_add: function!((*mut ibv_qp_ex, u32, u64, u64)),
        wr_bind_mw: Absent, wr_local_inv: Absent,
        wr_rdma_read: function!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write: function!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write_imm: function!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_send: function!((*mut ibv_qp_ex)),
        wr_send_imm: function!((*mut ibv_qp_ex, u32)),
        wr_send_inv: Absent, wr_send_tso: Absent,
        wr_set_ud_addr: function!((*mut ibv_qp_ex, *mut ibv_ah, u32, u32)),
        wr_set_xrc_srqn: Absent,
        wr_set_inline_data: function!((*mut ibv_qp_ex, *mut c_void, usize)),
        wr_set_inline_data_list: function!((*mut ibv_qp_ex, usize, *const ibv_data_buf)),
        wr_set_sge: function!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_set_sge_list: function!((*mut ibv_qp_ex, usize, *const ibv_sge)),
        wr_start: function!((*mut ibv_qp_ex)),
        wr_complete: function!((*mut ibv_qp_ex) -> c_int),
        wr_abort: function!((*mut ibv_qp_ex)),
    } newer { wr_atomic_write: Absent, wr_flush: Absent }
}
