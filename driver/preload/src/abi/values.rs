//! Attributes, requests and completions: the structs that programs own and pass in.

use std::ffi::{c_char, c_int, c_void};

use super::{c_structs, ibv_ah, ibv_comp_channel, ibv_cq, ibv_pd, ibv_srq};

/// A union in C, aligned for its two halves.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "C's name")]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

/// What a send request is aimed at. Its opcode and its queue pair's type choose the member.
#[repr(C)]
#[derive(Clone, Copy)]
pub union SendTarget {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
    pub ud: DatagramTarget,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct AtomicTarget {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct DatagramTarget {
    pub ah: *mut ibv_ah,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

c_structs! {
    struct ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }

    struct ibv_device_attr {
        fw_ver: [c_char; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: c_int, max_qp_wr: c_int, device_cap_flags: u32,
        max_sge: c_int, max_sge_rd: c_int, max_cq: c_int, max_cqe: c_int, max_mr: c_int, max_pd: c_int,
        max_qp_rd_atom: c_int, max_ee_rd_atom: c_int, max_res_rd_atom: c_int, max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int, atomic_cap: u32, max_ee: c_int, max_rdd: c_int, max_mw: c_int,
        max_raw_ipv6_qp: c_int, max_raw_ethy_qp: c_int, max_mcast_grp: c_int, max_mcast_qp_attach: c_int,
        max_total_mcast_qp_attach: c_int, max_ah: c_int, max_fmr: c_int, max_map_per_fmr: c_int, max_srq: c_int,
        max_srq_wr: c_int, max_srq_sge: c_int, max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8,
    }

    struct ibv_device_attr_ex {
        orig_attr: ibv_device_attr, comp_mask: u32, odp_caps: [u64; 3], completion_timestamp_mask: u64,
        hca_core_clock: u64, device_cap_flags_ex: u64, tso_caps: [u32; 2], rss_caps: [u64; 4], max_wq_type_rq: u32,
        packet_pacing_caps: [u32; 3], raw_packet_caps: u32, tm_caps: [u32; 5], cq_mod_caps: [u16; 2],
        max_dm_size: u64, pci_atomic_caps: [u16; 3], xrc_odp_caps: u32, phys_port_cnt_ex: u32,
    }

    struct ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, port_cap_flags: u32, max_msg_sz: u32,
        bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, lmc: u8, max_vl_num: u8,
        sm_sl: u8, subnet_timeout: u8, init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8,
        link_layer: u8, flags: u8, port_cap_flags2: u16,
    } newer { active_speed_ex: u32 }

    struct ibv_values_ex { comp_mask: u32, raw_clock: libc::timespec }

    /// `element` is a queue, or a port's number.
    struct ibv_async_event { element: *mut c_void, event_type: u32 }

    struct ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32,
        src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }

    struct ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }

    struct ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: u32, wc_flags: u64,
        comp_mask: u32, flags: u32, parent_domain: *mut ibv_pd,
    }

    struct ibv_poll_cq_attr { comp_mask: u32 }

    struct ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }

    struct ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }

    struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void, attr: ibv_srq_attr, comp_mask: u32, srq_type: u32, pd: *mut ibv_pd,
        xrcd: *mut c_void, cq: *mut ibv_cq, tm_cap: [u32; 2],
    }

    struct ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
    }

    struct ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int,
    }

    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int, comp_mask: u32, pd: *mut ibv_pd, xrcd: *mut c_void, create_flags: u32,
        max_tso_header: u16, rwq_ind_tbl: *mut c_void, rx_hash_conf: [u64; 3], source_qpn: u32, send_ops_flags: u64,
    }

    struct ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }

    struct ibv_sge { addr: u64, length: u32, lkey: u32 }

    struct ibv_data_buf { addr: *mut c_void, length: usize }

    struct ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32, send_flags: u32,
        imm_data: u32, wr: SendTarget, qp_type: u32, bind_mw: [u64; 6],
    }

    struct ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
}
