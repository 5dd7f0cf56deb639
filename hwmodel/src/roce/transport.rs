//! InfiniBand's transport headers, and what each opcode says about them.

use core::time::Duration;

use crate::{Mkey, Psn, Qpn};

constants! {
    /// Bytes in the invariant CRC that ends a packet.
    pub const ICRC_BYTES: usize = 4 => Linux "IB_ICRC_BYTES";
    /// Bytes of immediate data, which follow the other extended headers.
    pub const IMMEDIATE_BYTES: usize = 4 => Linux "sizeof_field(union ib_ehdrs, imm_data)";
    /// Bytes before a datagram's payload in its receive buffer, kept for the network header.
    pub const GRH_BYTES: usize = 40 => Linux "IB_GRH_BYTES";
    /// The queue pair number of general management datagrams.
    pub const GENERAL_SERVICES_QPN: Qpn = Qpn(1) => Linux "be32_to_cpu(IB_QP1)";
    /// The queue pair number of multicast datagrams.
    pub const MULTICAST_QPN: Qpn = Qpn(0xff_ffff) => Linux "IB_MULTICAST_QPN";
    /// The lowest multicast LID.
    pub const MULTICAST_LIDS: u16 = 0xc000 => Linux "be16_to_cpu(IB_MULTICAST_LID_BASE)";
    /// The [`Transport`] of XRC, which Linux's headers do not name.
    pub const XRC_TRANSPORT: u8 = 5 => Unconfirmed "tshark's table of opcodes";
    /// The default partition, with full membership.
    pub const DEFAULT_PKEY: u16 = 0xffff => Linux "IB_DEFAULT_PKEY_FULL";
    /// [`Aeth::code`] of an acknowledgement that gives no credit count.
    pub const NO_CREDIT_COUNT: u8 = 0x1f => Linux "IB_AETH_CREDIT_INVAL";
}

layout! {
    /// The base transport header.
    pub struct Bth[12] = Linux "ib_other_headers" truncated {
        transport: Transport = 0x0, 3 as "ib_bth_get_opcode(p) / IB_OPCODE_UC";
        operation: Operation = 0x3, 5 as "ib_bth_get_opcode(p) % IB_OPCODE_UC";
        solicited: bool = 0x8, 1 as "ib_bth_get_se(p)";
        migrated: bool = 0x9, 1 as "ib_bth_get_migreq(p)";
        pad: u8 = 0xa, 2 as "ib_bth_get_pad(p)";
        version: u8 = 0xc, 4 as "ib_bth_get_tver(p)";
        pkey: u16 = 0x10, 16 as "ib_bth_get_pkey(p)";
        dest_qpn: Qpn = 0x28, 24 as "ib_bth_get_qpn(p)";
        ack_request: bool = 0x40, 1 as "ib_bth_get_ackreq(p)";
        psn: Psn = 0x48, 24 in "bth[2]";
    }

    /// The RDMA extended header.
    pub struct Reth[16] = Linux "ib_reth" {
        vaddr: u64 = 0x0, 64;
        rkey: Mkey = 0x40, 32;
        length: u32 = 0x60, 32;
    }

    /// The atomic extended header.
    pub struct AtomicEth[28] = Linux "ib_atomic_eth" {
        vaddr: u64 = 0x0, 64;
        rkey: Mkey = 0x40, 32;
        swap_data: u64 = 0x60, 64;
        compare_data: u64 = 0xa0, 64;
    }

    /// The acknowledgement extended header. In an atomic's acknowledgement, the old value follows it.
    pub struct Aeth[4] = Linux "union ib_ehdrs" truncated {
        kind: AckKind = 0x0, 3 as "be32_to_cpu(p->aeth) >> IB_AETH_NAK_SHIFT";
        /// A credit count, an RNR timer or a [`NakCode`], by `kind`.
        code: u8 = 0x3, 5 as "be32_to_cpu(p->aeth) >> IB_AETH_CREDIT_SHIFT & IB_AETH_CREDIT_MASK";
        msn: u32 = 0x8, 24 as "be32_to_cpu(p->aeth) & IB_MSN_MASK";
    }

    /// The XRC extended header, which comes first in each request.
    pub struct XrcEth[4] = Unconfirmed "second-hand; no source at hand states it" {
        srqn: u32 = 0x8, 24;
    }

    /// The datagram extended header.
    pub struct Deth[8] = Linux "union ib_ehdrs" truncated {
        qkey: u32 = 0x0, 32 as "ud.deth[0]";
        source_qpn: Qpn = 0x28, 24 as "be32_to_cpu(p->ud.deth[1]) & IB_QPN_MASK";
    }
}

open_enum! {
    /// The high three bits of an opcode.
    pub enum Transport(u8) = "IB_OPCODE_" {
        RC = 0 as "RC >> 5",
        UC = 1 as "UC >> 5",
        UD = 3 as "UD >> 5",
    }

    /// The low five bits of an opcode.
    pub enum Operation(u8) = "IB_OPCODE_" {
        SEND_FIRST = 0x00,
        SEND_MIDDLE = 0x01,
        SEND_LAST = 0x02,
        SEND_LAST_WITH_IMMEDIATE = 0x03,
        SEND_ONLY = 0x04,
        SEND_ONLY_WITH_IMMEDIATE = 0x05,
        RDMA_WRITE_FIRST = 0x06,
        RDMA_WRITE_MIDDLE = 0x07,
        RDMA_WRITE_LAST = 0x08,
        RDMA_WRITE_LAST_WITH_IMMEDIATE = 0x09,
        RDMA_WRITE_ONLY = 0x0a,
        RDMA_WRITE_ONLY_WITH_IMMEDIATE = 0x0b,
        RDMA_READ_REQUEST = 0x0c,
        RDMA_READ_RESPONSE_FIRST = 0x0d,
        RDMA_READ_RESPONSE_MIDDLE = 0x0e,
        RDMA_READ_RESPONSE_LAST = 0x0f,
        RDMA_READ_RESPONSE_ONLY = 0x10,
        ACKNOWLEDGE = 0x11,
        ATOMIC_ACKNOWLEDGE = 0x12,
        COMPARE_SWAP = 0x13,
        FETCH_ADD = 0x14,
        SEND_LAST_WITH_INVALIDATE = 0x16,
        SEND_ONLY_WITH_INVALIDATE = 0x17,
    }

    /// What an acknowledgement says.
    pub enum AckKind(u8) = "IB_" {
        ACK = 0 as "AETH_CREDIT_INVAL >> 5",
        RNR_NAK = 1 as "RNR_NAK >> 5",
        NAK = 3 as "SEQ_NAK >> IB_AETH_NAK_SHIFT",
    }

    /// Why a request was refused.
    pub enum NakCode(u8) = "IB_NAK_" {
        PSN_ERROR = 0 as "PSN_ERROR & IB_AETH_CREDIT_MASK",
        INVALID_REQUEST = 1 as "INVALID_REQUEST & IB_AETH_CREDIT_MASK",
        REMOTE_ACCESS_ERROR = 2 as "REMOTE_ACCESS_ERROR & IB_AETH_CREDIT_MASK",
        REMOTE_OPERATIONAL_ERROR = 3 as "REMOTE_OPERATIONAL_ERROR & IB_AETH_CREDIT_MASK",
    }
}

/// The wait that a 5-bit RNR timer code stands for.
pub const fn rnr_delay(code: u8) -> Duration {
    // In units of 10 us the codes run 1, 2, 3, 4, 6, 8, 12 and so on, with 0 as the longest.
    let code = if code & 0x1f == 0 { 32 } else { code & 0x1f };
    let units = match code {
        1 => 1,
        _ if code % 2 == 0 => 1 << (code / 2),
        _ => 3 << (code / 2 - 1),
    };
    Duration::from_micros(units * 10)
}

/// The wait that a 5-bit acknowledgement timeout code stands for. Zero waits for ever.
pub const fn ack_timeout(code: u8) -> Option<Duration> {
    if code == 0 { None } else { Some(Duration::from_nanos(4096 << (code & 0x1f))) }
}
