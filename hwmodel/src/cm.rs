//! The messages of the InfiniBand connection manager (CM). Each is one management datagram (MAD), sent to QP1.

use crate::context::PathMtu;
use crate::{Gid, Psn, Qpn};

constants! {
    /// The length of every MAD.
    pub const MAD_BYTES: usize = 256 => Linux "IB_MGMT_MAD_SIZE";
    /// The Q_Key of every QP1.
    pub const GENERAL_SERVICES_QKEY: u32 = 0x8001_0000 => Linux "IB_QP1_QKEY";
    /// [`MadHeader::mgmt_class`].
    pub const CLASS: u8 = 0x07 => Linux "IB_MGMT_CLASS_CM";
    /// [`MadHeader::class_version`].
    pub const CLASS_VERSION: u8 = 2 => Unconfirmed "Linux's cm_msgs.h";
    /// [`MadHeader::method`].
    pub const METHOD_SEND: u8 = 0x03 => Linux "IB_MGMT_METHOD_SEND";
}

open_enum! {
    /// Which message a MAD is.
    pub enum Attribute(u16) = "ID_OF_" {
        REQ = 0x10,
        MRA = 0x11,
        REJ = 0x12,
        REP = 0x13,
        RTU = 0x14,
        DREQ = 0x15,
        DREP = 0x16,
        SIDR_REQ = 0x17,
        SIDR_REP = 0x18,
    }

    /// The message that an [`Mra`] or a [`Rej`] answers.
    pub enum Subject(u8) = Unconfirmed "Linux's cm_msgs.h" {
        REQ = 0,
        REP = 1,
        OTHER = 2,
    }

    /// Why a connection was refused.
    pub enum RejectReason(u16) = "IB_CM_REJ_" {
        TIMEOUT = 4,
        INVALID_COMM_ID = 6,
        INVALID_SERVICE_ID = 8,
        INVALID_TRANSPORT_TYPE = 9,
        STALE_CONN = 10,
        INVALID_MTU = 26,
        CONSUMER_DEFINED = 28,
        VENDOR_OPTION_NOT_SUPPORTED = 35,
    }

    /// The outcome of a [`SidrReq`].
    pub enum SidrStatus(u8) = "IB_SIDR_" {
        SUCCESS = 0,
        UNSUPPORTED = 1,
        REJECT = 2,
    }
}

layout! {
    /// The start of every MAD.
    pub struct MadHeader[0x18] = Linux "ib_mad_hdr" {
        base_version: u8 = 0x0, 8;
        mgmt_class: u8 = 0x8, 8;
        class_version: u8 = 0x10, 8;
        method: u8 = 0x18, 8;
        tid: u64 = 0x40, 64;
        attr_id: Attribute = 0x80, 16;
    }

    /// What rdma_cm puts before a request's private data. An IPv4 address follows 12 zero bytes.
    pub struct IpHeader[0x24] = Unconfirmed "cma_hdr in Linux's cma.c" {
        version: u8 = 0x0, 8;
        ip_version: u8 = 0x8, 4;
        source_port: u16 = 0x10, 16;
        source: [u8; 16] = 0x20, 128;
        destination: [u8; 16] = 0xa0, 128;
    }

    /// Asks for a connection.
    pub struct Req[0x100] = Linux "cm_req_msg" {
        header: MadHeader = 0x0, 192 as "hdr";
        local_comm_id: u32 = 0xc0, 32 as "IBA_GET(CM_REQ_LOCAL_COMM_ID, p)";
        service_id: u64 = 0x100, 64 as "IBA_GET(CM_REQ_SERVICE_ID, p)";
        local_ca_guid: u64 = 0x140, 64 as "IBA_GET(CM_REQ_LOCAL_CA_GUID, p)";
        local_qpn: Qpn = 0x1c0, 24 as "IBA_GET(CM_REQ_LOCAL_QPN, p)";
        responder_resources: u8 = 0x1d8, 8 as "IBA_GET(CM_REQ_RESPONDER_RESOURCES, p)";
        initiator_depth: u8 = 0x1f8, 8 as "IBA_GET(CM_REQ_INITIATOR_DEPTH, p)";
        remote_cm_response_timeout: u8 = 0x218, 5 as "IBA_GET(CM_REQ_REMOTE_CM_RESPONSE_TIMEOUT, p)";
        transport_service_type: u8 = 0x21d, 2 as "IBA_GET(CM_REQ_TRANSPORT_SERVICE_TYPE, p)";
        flow_control: bool = 0x21f, 1 as "IBA_GET(CM_REQ_END_TO_END_FLOW_CONTROL, p)";
        starting_psn: Psn = 0x220, 24 as "IBA_GET(CM_REQ_STARTING_PSN, p)";
        local_cm_response_timeout: u8 = 0x238, 5 as "IBA_GET(CM_REQ_LOCAL_CM_RESPONSE_TIMEOUT, p)";
        retry_count: u8 = 0x23d, 3 as "IBA_GET(CM_REQ_RETRY_COUNT, p)";
        partition_key: u16 = 0x240, 16 as "IBA_GET(CM_REQ_PARTITION_KEY, p)";
        mtu: PathMtu = 0x250, 4 as "IBA_GET(CM_REQ_PATH_PACKET_PAYLOAD_MTU, p)";
        rnr_retry_count: u8 = 0x255, 3 as "IBA_GET(CM_REQ_RNR_RETRY_COUNT, p)";
        max_cm_retries: u8 = 0x258, 4 as "IBA_GET(CM_REQ_MAX_CM_RETRIES, p)";
        srq: bool = 0x25c, 1 as "IBA_GET(CM_REQ_SRQ, p)";
        local_lid: u16 = 0x260, 16 as "IBA_GET(CM_REQ_PRIMARY_LOCAL_PORT_LID, p)";
        remote_lid: u16 = 0x270, 16 as "IBA_GET(CM_REQ_PRIMARY_REMOTE_PORT_LID, p)";
        local_gid: Gid = 0x280, 128 as "CM_ANY(CM_REQ_PRIMARY_LOCAL_PORT_GID, p)";
        remote_gid: Gid = 0x300, 128 as "CM_ANY(CM_REQ_PRIMARY_REMOTE_PORT_GID, p)";
        flow_label: u32 = 0x380, 20 as "IBA_GET(CM_REQ_PRIMARY_FLOW_LABEL, p)";
        traffic_class: u8 = 0x3a0, 8 as "IBA_GET(CM_REQ_PRIMARY_TRAFFIC_CLASS, p)";
        hop_limit: u8 = 0x3a8, 8 as "IBA_GET(CM_REQ_PRIMARY_HOP_LIMIT, p)";
        ack_timeout: u8 = 0x3b8, 5 as "IBA_GET(CM_REQ_PRIMARY_LOCAL_ACK_TIMEOUT, p)";
        private_data: [u8; 92] = 0x520, 736 as "CM_ANY(CM_REQ_PRIVATE_DATA, p)";
    }

    /// Says that a message has come, and that its answer will take longer.
    pub struct Mra[0x100] = Linux "cm_mra_msg" {
        header: MadHeader = 0x0, 192 as "hdr";
        local_comm_id: u32 = 0xc0, 32 as "IBA_GET(CM_MRA_LOCAL_COMM_ID, p)";
        remote_comm_id: u32 = 0xe0, 32 as "IBA_GET(CM_MRA_REMOTE_COMM_ID, p)";
        message_mraed: Subject = 0x100, 2 as "IBA_GET(CM_MRA_MESSAGE_MRAED, p)";
        service_timeout: u8 = 0x108, 5 as "IBA_GET(CM_MRA_SERVICE_TIMEOUT, p)";
    }

    /// Refuses a connection.
    pub struct Rej[0x100] = Linux "cm_rej_msg" {
        header: MadHeader = 0x0, 192 as "hdr";
        local_comm_id: u32 = 0xc0, 32 as "IBA_GET(CM_REJ_LOCAL_COMM_ID, p)";
        remote_comm_id: u32 = 0xe0, 32 as "IBA_GET(CM_REJ_REMOTE_COMM_ID, p)";
        message_rejected: Subject = 0x100, 2 as "IBA_GET(CM_REJ_MESSAGE_REJECTED, p)";
        rejected_info_length: u8 = 0x108, 7 as "IBA_GET(CM_REJ_REJECTED_INFO_LENGTH, p)";
        reason: RejectReason = 0x110, 16 as "IBA_GET(CM_REJ_REASON, p)";
        ari: [u8; 72] = 0x120, 576 as "CM_ANY(CM_REJ_ARI, p)";
        private_data: [u8; 148] = 0x360, 1184 as "CM_ANY(CM_REJ_PRIVATE_DATA, p)";
    }

    /// Accepts a connection.
    pub struct Rep[0x100] = Linux "cm_rep_msg" {
        header: MadHeader = 0x0, 192 as "hdr";
        local_comm_id: u32 = 0xc0, 32 as "IBA_GET(CM_REP_LOCAL_COMM_ID, p)";
        remote_comm_id: u32 = 0xe0, 32 as "IBA_GET(CM_REP_REMOTE_COMM_ID, p)";
        local_qpn: Qpn = 0x120, 24 as "IBA_GET(CM_REP_LOCAL_QPN, p)";
        starting_psn: Psn = 0x160, 24 as "IBA_GET(CM_REP_STARTING_PSN, p)";
        responder_resources: u8 = 0x180, 8 as "IBA_GET(CM_REP_RESPONDER_RESOURCES, p)";
        initiator_depth: u8 = 0x188, 8 as "IBA_GET(CM_REP_INITIATOR_DEPTH, p)";
        target_ack_delay: u8 = 0x190, 5 as "IBA_GET(CM_REP_TARGET_ACK_DELAY, p)";
        flow_control: bool = 0x197, 1 as "IBA_GET(CM_REP_END_TO_END_FLOW_CONTROL, p)";
        rnr_retry_count: u8 = 0x198, 3 as "IBA_GET(CM_REP_RNR_RETRY_COUNT, p)";
        srq: bool = 0x19b, 1 as "IBA_GET(CM_REP_SRQ, p)";
        local_ca_guid: u64 = 0x1a0, 64 as "IBA_GET(CM_REP_LOCAL_CA_GUID, p)";
        private_data: [u8; 196] = 0x1e0, 1568 as "CM_ANY(CM_REP_PRIVATE_DATA, p)";
    }

    /// Says that the sender is ready. A DREP has the same layout, and all but a request start with it.
    pub struct Rtu[0x100] = Linux "cm_rtu_msg" {
        header: MadHeader = 0x0, 192 as "hdr";
        local_comm_id: u32 = 0xc0, 32 as "IBA_GET(CM_RTU_LOCAL_COMM_ID, p)";
        remote_comm_id: u32 = 0xe0, 32 as "IBA_GET(CM_RTU_REMOTE_COMM_ID, p)";
    }

    /// Asks to end a connection.
    pub struct Dreq[0x100] = Linux "cm_dreq_msg" {
        header: MadHeader = 0x0, 192 as "hdr";
        local_comm_id: u32 = 0xc0, 32 as "IBA_GET(CM_DREQ_LOCAL_COMM_ID, p)";
        remote_comm_id: u32 = 0xe0, 32 as "IBA_GET(CM_DREQ_REMOTE_COMM_ID, p)";
        remote_qpn: Qpn = 0x100, 24 as "IBA_GET(CM_DREQ_REMOTE_QPN_EECN, p)";
    }

    /// Asks for the queue pair of a datagram service.
    pub struct SidrReq[0x100] = Linux "cm_sidr_req_msg" {
        header: MadHeader = 0x0, 192 as "hdr";
        request_id: u32 = 0xc0, 32 as "IBA_GET(CM_SIDR_REQ_REQUESTID, p)";
        partition_key: u16 = 0xe0, 16 as "IBA_GET(CM_SIDR_REQ_PARTITION_KEY, p)";
        service_id: u64 = 0x100, 64 as "IBA_GET(CM_SIDR_REQ_SERVICEID, p)";
        private_data: [u8; 216] = 0x140, 1728 as "CM_ANY(CM_SIDR_REQ_PRIVATE_DATA, p)";
    }

    /// Answers a [`SidrReq`].
    pub struct SidrRep[0x100] = Linux "cm_sidr_rep_msg" {
        header: MadHeader = 0x0, 192 as "hdr";
        request_id: u32 = 0xc0, 32 as "IBA_GET(CM_SIDR_REP_REQUESTID, p)";
        status: SidrStatus = 0xe0, 8 as "IBA_GET(CM_SIDR_REP_STATUS, p)";
        qpn: Qpn = 0x100, 24 as "IBA_GET(CM_SIDR_REP_QPN, p)";
        service_id: u64 = 0x120, 64 as "IBA_GET(CM_SIDR_REP_SERVICEID, p)";
        q_key: u32 = 0x160, 32 as "IBA_GET(CM_SIDR_REP_Q_KEY, p)";
        private_data: [u8; 136] = 0x3c0, 1088 as "CM_ANY(CM_SIDR_REP_PRIVATE_DATA, p)";
    }
}
