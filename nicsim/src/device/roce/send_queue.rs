//! Decoding a queue pair's send WQEs. Nothing in one is trusted.

use std::num::NonZeroU16;

use hwmodel::context::{Mkc, Qpc, ServiceType};
use hwmodel::roce::{Reth, XrcEth};
use hwmodel::wqe::{
    AddressVector, AtomicSegment, CTRL_CQ_UPDATE, ControlSegment, DataSegment, INLINE_SEG, InlineSegment,
    RemoteSegment, SEGMENT_BYTES, SendOpcode, UMR_INLINE, UMR_LIST_ALIGN, UmrSegment, XrcSegment,
};
use hwmodel::{Layout, Mkey};

use super::opcodes::{Class, WqeType};
use super::qp::QueuePair;
use crate::device::dma::Iommu;
pub(super) use crate::device::queues::{SendRing, WqeBuffer, WqeError, blocks};
use crate::device::{ListError, Memory, Umr};

/// The longest message, as a logarithm.
pub(crate) const LOG_MAX_MESSAGE: u8 = 30;

/// Where in a WQE its payload is described.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Payload {
    /// The start of the payload, or all of it, if the WQE carries that itself.
    inline: (u16, u16),
    /// The data segments that point to the rest.
    list: (u16, u16),
}

impl Payload {
    #[inline(always)]
    fn part(buffer: &WqeBuffer, (at, len): (u16, u16)) -> &[u8] {
        &buffer.bytes()[at.into()..][..len.into()]
    }

    /// Where its byte `skip` is, if the WQE carries all of it.
    #[inline(always)]
    pub(super) fn all_inline(&self, skip: u32) -> Option<NonZeroU16> {
        NonZeroU16::new(self.inline.0).filter(|_| self.list.1 == 0)?.checked_add(skip as u16)
    }

    /// Copies it from byte `skip` on.
    #[inline(always)]
    pub(super) fn read(
        &self,
        buffer: &WqeBuffer,
        memory: &Memory,
        pd: u32,
        skip: u32,
        into: &mut [u8],
    ) -> Result<(), ListError> {
        if self.inline.1 == 0 {
            return memory.gather(pd, Self::part(buffer, self.list), skip.into(), into);
        }
        self.read_mixed(buffer, memory, pd, skip, into)
    }

    /// UCX puts its header inline, and points to the payload behind it.
    #[inline(never)]
    fn read_mixed(
        &self,
        buffer: &WqeBuffer,
        memory: &Memory,
        pd: u32,
        skip: u32,
        into: &mut [u8],
    ) -> Result<(), ListError> {
        let inline = Self::part(buffer, self.inline).get(skip as usize..).unwrap_or_default();
        let (start, rest) = into.split_at_mut(inline.len().min(into.len()));
        start.copy_from_slice(&inline[..start.len()]);
        memory.gather(
            pd,
            Self::part(buffer, self.list),
            skip.saturating_sub(self.inline.1.into()).into(),
            rest,
        )
    }
}

impl WqeBuffer {
    #[inline(always)]
    pub(super) fn is_signalled(&self) -> bool {
        self.control().fm_ce_se() & CTRL_CQ_UPDATE != 0
    }

    /// The RDMA header for a message of `len` bytes.
    #[inline(always)]
    pub(super) fn reth(&self, kind: &WqeType, len: u32) -> Reth {
        let remote: RemoteSegment = self.segment(kind.operands_at.into());
        *Reth::new().set_vaddr(remote.raddr()).set_rkey(remote.rkey()).set_length(len)
    }

    /// The header that starts each packet of an XRC request.
    #[inline(always)]
    pub(super) fn xrc_header(&self) -> XrcEth {
        *XrcEth::new().set_srqn(self.segment::<XrcSegment>(ControlSegment::SIZE).xrc_srqn())
    }
}

/// A decoded send WQE.
pub(super) struct Wqe<'a> {
    pub(super) buffer: &'a WqeBuffer,
    pub(super) kind: &'static WqeType,
    pub(super) payload: Payload,
    pub(super) len: u32,
}

impl Wqe<'_> {
    #[inline(always)]
    pub(super) fn control(&self) -> ControlSegment {
        self.buffer.control()
    }

    /// Whether its first byte count gives its length.
    #[inline(always)]
    pub(super) fn has_one_length(&self) -> bool {
        let Payload { inline, list } = self.payload;
        // An entry with the terminating key counts for nothing.
        list.1 == 0 || usize::from(list.1) == DataSegment::SIZE && inline.0 == 0 && self.len > 0
    }

    /// Its data segments.
    #[inline(always)]
    pub(super) fn list(&self) -> &[u8] {
        Payload::part(self.buffer, self.payload.list)
    }

    /// The segment that starts `at` bytes into the operands.
    #[inline(always)]
    fn operand<S: Layout>(&self, at: usize) -> S {
        self.buffer.segment(usize::from(self.kind.operands_at) + at)
    }

    pub(super) fn atomic(&self) -> AtomicSegment {
        self.operand(RemoteSegment::SIZE)
    }

    pub(super) fn address_vector(&self) -> AddressVector {
        self.operand(0)
    }

    /// Carries out a UMR for the queue pair with this context.
    #[cold]
    pub(super) fn change_key(&self, memory: &mut Memory, qp: &Qpc) -> Result<(), WqeError> {
        let (control, values): (UmrSegment, Mkc) = (self.operand(0), self.operand(UmrSegment::SIZE));
        let translations = match usize::from(control.xlt_octowords()) * SEGMENT_BYTES {
            len if len == 0 || control.flags() & UMR_INLINE != 0 => {
                self.list().get(..len).ok_or(WqeError::Malformed("its list is longer than the WQE"))?.into()
            }
            len => self.fetch_translations(memory, qp, len)?.into(),
        };
        let change = Umr { key: Mkey(self.control().imm()), control, values, translations };
        memory.apply_umr(qp, &change).map_err(WqeError::Umr)
    }

    fn fetch_translations(&self, memory: &Memory, qp: &Qpc, len: usize) -> Result<Vec<u8>, WqeError> {
        let pointer = self.list().try_into().map(DataSegment);
        let pointer =
            pointer.or(Err(WqeError::Malformed("a list that is not inline needs one data segment")))?;
        if !pointer.addr().is_multiple_of(UMR_LIST_ALIGN) {
            return Err(WqeError::Malformed("its list is not aligned to 2 KiB"));
        }
        // A queue pair that is only for UMRs has no domain, and reads through a key of any.
        let owner =
            memory.keys.table().get(pointer.lkey().index()).filter(|_| qp.st() == ServiceType::REG_UMR);
        let mut list = vec![0; len];
        memory.gather(owner.map_or(qp.pd(), |key| key.pd), self.list(), 0, &mut list)?;
        Ok(list)
    }
}

impl QueuePair {
    /// Copies the WQE at `index` out of the ring, and checks that it makes sense for this queue pair.
    #[inline(always)]
    pub(super) fn fetch<'a>(
        &self,
        iommu: &Iommu,
        index: u16,
        buffer: &'a mut WqeBuffer,
    ) -> Result<Wqe<'a>, WqeError> {
        use WqeError::Malformed;

        let control = self.sends.copy(iommu, self.identity.qpn, index, buffer)?;
        let Some(kind) = &self.wqe_types[usize::from(control.opcode().0)] else {
            return Err(Malformed(match self.service {
                ServiceType::QP0 => "QP0 is a placeholder: there is no subnet management",
                _ => "this transport has no such opcode",
            }));
        };
        let (at, end) = (u16::from(kind.data_at), u16::from(control.ds()) * SEGMENT_BYTES as u16);
        let Some(room) = end.checked_sub(at) else {
            return Err(Malformed("it has too few segments for its opcode"));
        };
        let mut wqe = Wqe { buffer, kind, payload: Payload { inline: (0, 0), list: (at, room) }, len: 0 };
        if control.opcode() == SendOpcode::UMR {
            return Ok(wqe);
        }
        let count = buffer.segment::<InlineSegment>(at.into()).byte_count();
        if room > 0 && count & INLINE_SEG != 0 {
            if kind.class == Class::Fetch {
                return Err(Malformed("a read or atomic cannot have inline data"));
            }
            let (start, len) = (at + InlineSegment::SIZE as u16, count & !INLINE_SEG);
            let Some(rest) = u32::from(end - start).checked_sub(len) else {
                return Err(Malformed("its inline data is longer than the WQE"));
            };
            let list = (rest - rest % SEGMENT_BYTES as u32) as u16;
            wqe.payload = Payload { inline: (start, len as u16), list: (end - list, list) };
        }
        match u64::from(wqe.payload.inline.1) + Memory::list_len(wqe.list()) {
            len if len > 1 << LOG_MAX_MESSAGE => Err(WqeError::TooLong { len, limit: 1 << LOG_MAX_MESSAGE }),
            len => Ok(Wqe { len: len as u32, ..wqe }),
        }
    }
}
