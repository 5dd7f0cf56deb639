//! Decoding a queue pair's send WQEs. Nothing in one is trusted.

use hwmodel::context::{Mkc, Qpc, ServiceType};
use hwmodel::roce::XrcEth;
use hwmodel::wqe::{
    AddressVector, AtomicSegment, ControlSegment, DataSegment, INLINE_SEG, InlineSegment, RemoteSegment,
    SEGMENT_BYTES, SendOpcode, UMR_INLINE, UMR_LIST_ALIGN, UmrSegment, XrcSegment,
};
use hwmodel::{Layout, Mkey, Qpn};

use super::packet::take;
use crate::device::dma::Iommu;
pub(super) use crate::device::queues::{SendRing, WqeBuffer, WqeError, blocks};
use crate::device::{Memory, Umr};

/// The longest message, as a logarithm.
pub(crate) const LOG_MAX_MESSAGE: u8 = 30;

const RC: ServiceType = ServiceType::RC;
const UC: ServiceType = ServiceType::UC;
const UD: ServiceType = ServiceType::UD;
const XRC: ServiceType = ServiceType::XRC;

/// A decoded send WQE.
pub(super) struct Wqe<'a> {
    pub(super) control: ControlSegment,
    /// The segment that names an XRC request's shared receive queue. Other transports have none.
    xrc: &'a [u8],
    /// The segments between the control segment and the data: remote address, atomic operands, address vector.
    operands: &'a [u8],
    /// The start of the payload, or all of it, if the WQE carries that itself.
    inline: &'a [u8],
    /// The data segments that point to the rest.
    pub(super) data: &'a [u8],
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

    /// Carries out a UMR for the queue pair with this context.
    #[cold]
    pub(super) fn change_key(&self, memory: &mut Memory, qp: &Qpc) -> Result<(), WqeError> {
        let control = UmrSegment::from_prefix(self.operands);
        let values = Mkc::from_prefix(self.operands.get(UmrSegment::SIZE..).unwrap_or_default());
        let translations = match usize::from(control.xlt_octowords()) * SEGMENT_BYTES {
            len if len == 0 || control.flags() & UMR_INLINE != 0 => {
                self.data.get(..len).ok_or(WqeError::Malformed("its list is longer than the WQE"))?.into()
            }
            len => self.fetch_translations(memory, qp, len)?.into(),
        };
        let change = Umr { key: Mkey(self.control.imm()), control, values, translations };
        memory.apply_umr(qp, &change).map_err(WqeError::Umr)
    }

    fn fetch_translations(&self, memory: &Memory, qp: &Qpc, len: usize) -> Result<Vec<u8>, WqeError> {
        let pointer = self.data.try_into().map(DataSegment);
        let pointer =
            pointer.or(Err(WqeError::Malformed("a list that is not inline needs one data segment")))?;
        if !pointer.addr().is_multiple_of(UMR_LIST_ALIGN) {
            return Err(WqeError::Malformed("its list is not aligned to 2 KiB"));
        }
        // A queue pair that is only for UMRs has no domain, and reads through a key of any.
        let owner = memory.keys.get(pointer.lkey().index()).filter(|_| qp.st() == ServiceType::REG_UMR);
        let mut list = vec![0; len];
        memory.gather(owner.map_or(qp.pd(), |key| key.pd), self.data, 0, &mut list)?;
        Ok(list)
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
        if self.inline.is_empty() {
            return Ok(memory.gather(pd, self.data, skip.into(), into)?);
        }
        let inline = self.inline.get(skip as usize..).unwrap_or_default();
        if let Some(from) = inline.get(..into.len()) {
            copy_inline(from, into);
            return Ok(());
        }
        let (start, rest) = into.split_at_mut(inline.len());
        start.copy_from_slice(inline);
        Ok(memory.gather(pd, self.data, u64::from(skip).saturating_sub(self.inline.len() as u64), rest)?)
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

impl SendRing {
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

        let control = self.copy(iommu, qpn, index, buffer)?;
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
        let segments = buffer.segments(control);
        let xrc_bytes = if service == XRC && !is_local(control.opcode()) { XrcSegment::SIZE } else { 0 };
        let (headers, data) = segments
            .and_then(|segments| segments.split_at_checked(xrc_bytes + operand_bytes))
            .ok_or(Malformed("it has too few segments for its opcode"))?;
        let (xrc, operands) = headers.split_at(xrc_bytes);
        if control.opcode() == SendOpcode::UMR {
            return Ok(Wqe { control, xrc, operands, inline: &[], data, len: 0 });
        }

        let (mut inline, mut data, mut rest) = (&[][..], data, data);
        if let Some(count) = take::<InlineSegment>(&mut rest).map(|segment| segment.byte_count())
            && count & INLINE_SEG != 0
        {
            if fetches(control.opcode()) {
                return Err(Malformed("a read or atomic cannot have inline data"));
            }
            let len = (count & !INLINE_SEG) as usize;
            inline = rest.get(..len).ok_or(Malformed("its inline data is longer than the WQE"))?;
            // UCX puts its header inline, and points to the payload behind it.
            data =
                data.get((InlineSegment::SIZE + len).next_multiple_of(SEGMENT_BYTES)..).unwrap_or_default();
        }
        match inline.len() as u64 + Memory::list_len(data) {
            len if len > 1 << LOG_MAX_MESSAGE => Err(WqeError::TooLong { len, limit: 1 << LOG_MAX_MESSAGE }),
            len => Ok(Wqe { control, xrc, operands, inline, data, len: len as u32 }),
        }
    }
}
