//! Reading and decoding send WQEs. Nothing in one is trusted.

use std::fmt;

use hwmodel::context::{Mkc, ServiceType};
use hwmodel::cqe::Syndrome;
use hwmodel::roce::XrcEth;
use hwmodel::wqe::{
    AddressVector, AtomicSegment, BLOCK_BYTES, ControlSegment, INLINE_SEG, InlineSegment, MAX_SEGMENTS,
    RemoteSegment, SEGMENT_BYTES, SendOpcode, UmrSegment, XrcSegment,
};
use hwmodel::{Layout, Mkey, Qpn};

use super::packet::take;
use crate::device::dma::{DmaFault, DmaRegion, Iommu};
use crate::device::{AccessError, ListError, Memory, Umr};

/// The longest message, as a logarithm.
pub(crate) const LOG_MAX_MESSAGE: u8 = 30;

const RC: ServiceType = ServiceType::RC;
const UC: ServiceType = ServiceType::UC;
const UD: ServiceType = ServiceType::UD;
const XRC: ServiceType = ServiceType::XRC;

/// Room for the largest WQE.
#[repr(align(64))]
pub(super) struct WqeBuffer([[u8; BLOCK_BYTES]; (MAX_SEGMENTS * SEGMENT_BYTES).div_ceil(BLOCK_BYTES)]);

impl Default for WqeBuffer {
    fn default() -> Self {
        Self([[0; BLOCK_BYTES]; _])
    }
}

/// What is wrong with a WQE.
#[derive(Debug)]
pub(super) enum WqeError {
    Malformed(&'static str),
    TooLong { len: u64, limit: u32 },
    Buffer(ListError),
    Umr(AccessError),
}

impl WqeError {
    pub(super) fn key(&self) -> Option<Mkey> {
        match self {
            Self::Buffer(ListError::Access(error)) | Self::Umr(error) => error.key(),
            _ => None,
        }
    }

    pub(super) fn syndrome(&self) -> Syndrome {
        match self {
            Self::Malformed(_) => Syndrome::LOCAL_QP_OP_ERR,
            Self::TooLong { .. } | Self::Buffer(ListError::TooShort(_)) => Syndrome::LOCAL_LENGTH_ERR,
            Self::Buffer(ListError::Access(_)) => Syndrome::LOCAL_PROT_ERR,
            Self::Umr(_) => Syndrome::MW_BIND_ERR,
        }
    }
}

impl From<ListError> for WqeError {
    fn from(error: ListError) -> Self {
        Self::Buffer(error)
    }
}

impl From<AccessError> for WqeError {
    fn from(error: AccessError) -> Self {
        Self::Buffer(error.into())
    }
}

impl From<DmaFault> for WqeError {
    fn from(fault: DmaFault) -> Self {
        AccessError::from(fault).into()
    }
}

impl fmt::Display for WqeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed(what) => f.write_str(what),
            Self::TooLong { len, limit } => write!(f, "its {len} bytes are more than the limit of {limit}"),
            Self::Buffer(error) => error.fmt(f),
            Self::Umr(error) => error.fmt(f),
        }
    }
}

/// A decoded send WQE.
pub(super) struct Wqe<'a> {
    pub(super) control: ControlSegment,
    /// The segment that names an XRC request's shared receive queue. Other transports have none.
    xrc: &'a [u8],
    /// The segments between the control segment and the data: remote address, atomic operands, address vector.
    operands: &'a [u8],
    /// The payload itself if `inline`, and otherwise a list of data segments.
    pub(super) data: &'a [u8],
    pub(super) inline: bool,
    pub(super) len: u32,
}

impl Wqe<'_> {
    #[inline(always)]
    pub(super) fn remote(&self) -> RemoteSegment {
        RemoteSegment::from_prefix(self.operands)
    }

    pub(super) fn atomic(&self) -> AtomicSegment {
        AtomicSegment::from_prefix(self.operands.get(RemoteSegment::SIZE..).unwrap_or_default())
    }

    pub(super) fn address_vector(&self) -> AddressVector {
        AddressVector::from_prefix(self.operands)
    }

    /// The header that starts each packet of an XRC request, and nothing for other transports.
    #[inline(always)]
    pub(super) fn xrc_header(&self) -> Option<XrcEth> {
        self.xrc.first_chunk().map(|&segment| *XrcEth::new().set_srqn(XrcSegment(segment).xrc_srqn()))
    }

    pub(super) fn umr(&self) -> Umr<'_> {
        Umr {
            key: Mkey(self.control.imm()),
            control: UmrSegment::from_prefix(self.operands),
            values: Mkc::from_prefix(self.operands.get(UmrSegment::SIZE..).unwrap_or_default()),
            translations: self.data,
        }
    }

    /// Copies the payload from byte `skip` on.
    #[inline(always)]
    pub(super) fn payload(
        &self,
        memory: &Memory,
        pd: u32,
        skip: u32,
        into: &mut [u8],
    ) -> Result<(), WqeError> {
        if !self.inline {
            return Ok(memory.gather(pd, self.data, skip.into(), into)?);
        }
        let from = self.data.get(skip as usize..).and_then(|rest| rest.get(..into.len()));
        copy_inline(from.ok_or(WqeError::Malformed("it changed while it was in flight"))?, into);
        Ok(())
    }
}

/// Copies inline data, without a call if it is one word.
#[inline(always)]
pub(super) fn copy_inline(from: &[u8], into: &mut [u8]) {
    match <&mut [u8; 8]>::try_from(&mut *into) {
        Ok(word) => word.copy_from_slice(from),
        Err(_) => into.copy_from_slice(from),
    }
}

/// Blocks that a WQE takes up in its ring.
#[inline(always)]
pub(super) fn blocks(control: ControlSegment) -> u16 {
    u16::from(control.ds()).div_ceil((BLOCK_BYTES / SEGMENT_BYTES) as u16).max(1)
}

/// Whether this is carried out without a packet.
#[inline(always)]
pub(super) fn is_local(opcode: SendOpcode) -> bool {
    matches!(opcode, SendOpcode::NOP | SendOpcode::UMR)
}

/// Whether the peer answers this with data.
#[inline(always)]
pub(super) fn fetches(opcode: SendOpcode) -> bool {
    matches!(opcode, SendOpcode::RDMA_READ | SendOpcode::ATOMIC_CS | SendOpcode::ATOMIC_FA)
}

#[derive(Debug)]
pub(crate) struct SendRing {
    ring: DmaRegion,
    pub(super) dbrec: DmaRegion,
    /// Where the ring starts in the queue pair's buffer.
    start: u64,
    /// Blocks in the ring. Zero if the queue pair cannot send.
    pub(super) size: u32,
}

impl SendRing {
    pub(crate) fn new(ring: DmaRegion, dbrec: DmaRegion, start: u64, size: u32) -> Self {
        Self { ring, dbrec, start, size }
    }

    #[inline(always)]
    fn offset(&self, index: u16) -> u64 {
        self.start + u64::from(u32::from(index) & self.size.wrapping_sub(1)) * BLOCK_BYTES as u64
    }

    #[inline(always)]
    pub(super) fn read(&self, iommu: &Iommu, index: u16, into: &mut [u8]) -> Result<(), DmaFault> {
        self.ring.read(iommu, self.offset(index), into)
    }

    /// The control segment at `index`, or zeroes if it cannot be read.
    pub(super) fn control(&self, iommu: &Iommu, index: u16) -> ControlSegment {
        let mut control = ControlSegment::new();
        self.read(iommu, index, &mut control.0).map_or(ControlSegment::new(), |()| control)
    }

    /// Copies the WQE at `index` out of the ring, and checks that it makes sense for this queue pair.
    #[inline(always)]
    pub(super) fn fetch<'a>(
        &self,
        iommu: &Iommu,
        (qpn, service): (Qpn, ServiceType),
        index: u16,
        buffer: &'a mut WqeBuffer,
    ) -> Result<Wqe<'a>, WqeError> {
        use WqeError::Malformed;

        self.read(iommu, index, &mut buffer.0[0])?;
        let control = ControlSegment::from_prefix(&buffer.0[0]);
        if control.wqe_index() != index || control.qpn() != qpn {
            return Err(Malformed("its control segment has another index or queue pair number"));
        }
        if usize::from(control.ds()) > MAX_SEGMENTS {
            return Err(Malformed("it counts more than 63 segments"));
        }
        for block in 1..blocks(control) {
            self.read(iommu, index.wrapping_add(block), &mut buffer.0[usize::from(block)])?;
        }

        let operand_bytes = match (control.opcode(), service) {
            (SendOpcode::SEND | SendOpcode::SEND_IMM, UD) => AddressVector::SIZE,
            (SendOpcode::SEND | SendOpcode::SEND_IMM, RC | UC | XRC)
            | (SendOpcode::SEND_INVAL, RC | XRC)
            | (SendOpcode::NOP, _) => 0,
            (SendOpcode::RDMA_WRITE | SendOpcode::RDMA_WRITE_IMM, RC | UC | XRC)
            | (SendOpcode::RDMA_READ, RC | XRC) => RemoteSegment::SIZE,
            (SendOpcode::ATOMIC_CS | SendOpcode::ATOMIC_FA, RC | XRC) => {
                RemoteSegment::SIZE + AtomicSegment::SIZE
            }
            (SendOpcode::UMR, RC | UC | XRC | ServiceType::REG_UMR) => UmrSegment::SIZE + Mkc::SIZE,
            (_, ServiceType::QP0) => {
                return Err(Malformed("QP0 is a placeholder: there is no subnet management"));
            }
            _ => return Err(Malformed("this transport has no such opcode")),
        };
        let segments =
            buffer.0.as_flattened().get(ControlSegment::SIZE..usize::from(control.ds()) * SEGMENT_BYTES);
        let xrc_bytes = if service == XRC && !is_local(control.opcode()) { XrcSegment::SIZE } else { 0 };
        let (headers, data) = segments
            .and_then(|segments| segments.split_at_checked(xrc_bytes + operand_bytes))
            .ok_or(Malformed("it has too few segments for its opcode"))?;
        let (xrc, operands) = headers.split_at(xrc_bytes);
        if control.opcode() == SendOpcode::UMR {
            return Ok(Wqe { control, xrc, operands, data, inline: true, len: 0 });
        }

        let mut rest = data;
        if let Some(count) = take::<InlineSegment>(&mut rest).map(|segment| segment.byte_count())
            && count & INLINE_SEG != 0
        {
            if fetches(control.opcode()) {
                return Err(Malformed("a read or atomic cannot have inline data"));
            }
            let len = count & !INLINE_SEG;
            let data = rest.get(..len as usize).ok_or(Malformed("its inline data is longer than the WQE"))?;
            return Ok(Wqe { control, xrc, operands, data, inline: true, len });
        }
        match Memory::list_len(data) {
            len if len > 1 << LOG_MAX_MESSAGE => Err(WqeError::TooLong { len, limit: 1 << LOG_MAX_MESSAGE }),
            len => Ok(Wqe { control, xrc, operands, data, inline: false, len: len as u32 }),
        }
    }
}
