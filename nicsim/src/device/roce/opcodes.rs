//! What each WQE opcode and each packet opcode asks for, as tables, so that one path serves them all.

use hwmodel::Layout;
use hwmodel::context::{Mkc, ServiceType};
use hwmodel::cqe::CqeOpcode;
use hwmodel::roce::{IMMEDIATE_BYTES, Operation, Reth};
use hwmodel::wqe::{
    AddressVector, AtomicSegment, CTRL_SOLICITED, ControlSegment, RemoteSegment, SendOpcode, UmrSegment,
    XrcSegment,
};

/// The kinds of message that can take several request packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Transfer {
    #[default]
    None,
    Send,
    Write,
}

/// What a packet's opcode says of it.
#[derive(Clone, Copy, Debug)]
#[repr(align(8))]
pub(super) struct PacketType {
    /// What it is a part of.
    pub(super) transfer: Transfer,
    /// The same, unless it starts its message.
    pub(super) continues: Transfer,
    pub(super) last: bool,
    /// It has immediate data, or in its place a key to invalidate.
    pub(super) immediate: bool,
    pub(super) reth: bool,
    /// Bytes in those two headers.
    pub(super) headers: u8,
    /// The bit of a WQE's flags that makes it solicit an event, if it can.
    pub(super) solicits: u8,
    /// What its receive completes with.
    pub(super) completion: CqeOpcode,
}

impl PacketType {
    #[inline(always)]
    pub(super) fn of(operation: Operation) -> &'static Self {
        let all = &const {
            let (mut all, mut code) = ([PacketType::new(0); 32], 0);
            while code < all.len() {
                all[code] = PacketType::new(code as u8);
                code += 1;
            }
            all
        };
        &all[usize::from(operation.0) % all.len()]
    }

    const fn new(code: u8) -> Self {
        // Sends and writes both run first, middle, last, last with immediate, only, only with immediate.
        let (transfer, position, invalidates) = match Operation(code) {
            _ if code < Operation::RDMA_WRITE_FIRST.0 => (Transfer::Send, code, false),
            _ if code < Operation::RDMA_READ_REQUEST.0 => {
                (Transfer::Write, code - Operation::RDMA_WRITE_FIRST.0, false)
            }
            Operation::SEND_LAST_WITH_INVALIDATE => (Transfer::Send, 3, true),
            Operation::SEND_ONLY_WITH_INVALIDATE => (Transfer::Send, 5, true),
            _ => (Transfer::None, 0, false),
        };
        let (first, last, immediate) =
            (matches!(position, 0 | 4 | 5), position >= 2, matches!(position, 3 | 5));
        let writes = matches!(transfer, Transfer::Write);
        let reth = writes && first;
        Self {
            transfer,
            continues: if first { Transfer::None } else { transfer },
            last,
            immediate,
            reth,
            headers: (reth as usize * Reth::SIZE + immediate as usize * IMMEDIATE_BYTES) as u8,
            solicits: if last && (immediate || !writes) { CTRL_SOLICITED } else { 0 },
            completion: match () {
                () if writes => CqeOpcode::RESP_WR_IMM,
                () if invalidates => CqeOpcode::RESP_SEND_INV,
                () if immediate => CqeOpcode::RESP_SEND_IMM,
                () => CqeOpcode::RESP_SEND,
            },
        }
    }
}

/// How a WQE is carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// A connected send, or a write.
    Data,
    /// The peer answers it with data.
    Fetch,
    Datagram,
    /// It sends no packet.
    Local,
}

/// What a WQE's opcode says of it, on one transport.
#[derive(Clone, Copy, Debug)]
#[repr(align(8))]
pub(super) struct WqeType {
    pub(super) class: Class,
    /// Where its remote address, atomic operands or address vector start. Only XRC has a segment before them.
    pub(super) operands_at: u8,
    pub(super) data_at: u8,
    /// The opcodes of a middle, a first, a last and an only packet.
    packets: [Operation; 4],
}

/// By opcode. `None` where the transport has no such opcode.
pub(super) type WqeTypes = [Option<WqeType>; 256];

impl WqeType {
    pub(super) const NOP: Self = Self::new(SendOpcode::NOP, ServiceType::RC).unwrap();

    #[inline(always)]
    pub(super) fn is_xrc(&self) -> bool {
        usize::from(self.operands_at) != ControlSegment::SIZE
    }

    #[inline(always)]
    pub(super) fn operation(&self, first: bool, last: bool) -> Operation {
        self.packets[usize::from(first) + 2 * usize::from(last)]
    }

    pub(super) fn table(service: ServiceType) -> &'static WqeTypes {
        match service {
            ServiceType::RC => &const { Self::all(ServiceType::RC) },
            ServiceType::UC => &const { Self::all(ServiceType::UC) },
            ServiceType::UD => &const { Self::all(ServiceType::UD) },
            ServiceType::XRC => &const { Self::all(ServiceType::XRC) },
            ServiceType::REG_UMR => &const { Self::all(ServiceType::REG_UMR) },
            _ => &const { Self::all(ServiceType::QP0) },
        }
    }

    const fn all(service: ServiceType) -> WqeTypes {
        let (mut all, mut code) = ([None; 256], 0);
        while code < all.len() {
            all[code] = Self::new(SendOpcode(code as u8), service);
            code += 1;
        }
        all
    }

    const fn new(opcode: SendOpcode, service: ServiceType) -> Option<Self> {
        use ServiceType as S;

        let (class, operands) = match (opcode, service) {
            (SendOpcode::SEND | SendOpcode::SEND_IMM, S::UD) => (Class::Datagram, AddressVector::SIZE),
            (SendOpcode::SEND | SendOpcode::SEND_IMM, S::RC | S::UC | S::XRC)
            | (SendOpcode::SEND_INVAL, S::RC | S::XRC) => (Class::Data, 0),
            (SendOpcode::RDMA_WRITE | SendOpcode::RDMA_WRITE_IMM, S::RC | S::UC | S::XRC) => {
                (Class::Data, RemoteSegment::SIZE)
            }
            (SendOpcode::RDMA_READ, S::RC | S::XRC) => (Class::Fetch, RemoteSegment::SIZE),
            (SendOpcode::ATOMIC_CS | SendOpcode::ATOMIC_FA, S::RC | S::XRC) => {
                (Class::Fetch, RemoteSegment::SIZE + AtomicSegment::SIZE)
            }
            (SendOpcode::NOP, _) => (Class::Local, 0),
            (SendOpcode::UMR, S::RC | S::UC | S::XRC | S::REG_UMR) => {
                (Class::Local, UmrSegment::SIZE + Mkc::SIZE)
            }
            _ => return None,
        };
        let xrc = matches!(service, S::XRC) && !matches!(class, Class::Local);
        let operands_at = ControlSegment::SIZE + xrc as usize * XrcSegment::SIZE;
        let (last, only) = match opcode {
            SendOpcode::SEND_IMM => {
                (Operation::SEND_LAST_WITH_IMMEDIATE, Operation::SEND_ONLY_WITH_IMMEDIATE)
            }
            SendOpcode::SEND_INVAL => {
                (Operation::SEND_LAST_WITH_INVALIDATE, Operation::SEND_ONLY_WITH_INVALIDATE)
            }
            SendOpcode::RDMA_WRITE => (Operation::RDMA_WRITE_LAST, Operation::RDMA_WRITE_ONLY),
            SendOpcode::RDMA_WRITE_IMM => {
                (Operation::RDMA_WRITE_LAST_WITH_IMMEDIATE, Operation::RDMA_WRITE_ONLY_WITH_IMMEDIATE)
            }
            _ => (Operation::SEND_LAST, Operation::SEND_ONLY),
        };
        let packets = match opcode {
            SendOpcode::RDMA_WRITE | SendOpcode::RDMA_WRITE_IMM => {
                [Operation::RDMA_WRITE_MIDDLE, Operation::RDMA_WRITE_FIRST, last, only]
            }
            _ => [Operation::SEND_MIDDLE, Operation::SEND_FIRST, last, only],
        };
        Some(Self { class, operands_at: operands_at as u8, data_at: (operands_at + operands) as u8, packets })
    }
}
