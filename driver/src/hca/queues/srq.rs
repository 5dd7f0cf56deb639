//! A shared receive queue (SRQ), which firmware calls a receive memory pool (RMP).

use std::sync::Arc;

use hwmodel::cmd::{CreateRmpIn, DestroyRmpIn, MODIFY_RMP_LWM, ModifyRmpIn, QueryRmpIn};
use hwmodel::context::{RmpState, Rmpc, Wq};
use hwmodel::uar::RECORD_RECEIVE;

use super::page_list;
use crate::dma::{DoorbellRecord, RingMemory};
use crate::error::Result;
use crate::hca::Hca;

pub(crate) struct Srq {
    pub(crate) number: u32,
    pub(crate) memory: RingMemory,
    dbrec: DoorbellRecord,
    hca: Arc<Hca>,
}

impl Srq {
    /// Makes one of `entries` WQEs of `stride` bytes, both powers of two. The domain `pd` must outlive it.
    pub(crate) fn create(hca: &Arc<Hca>, pd: u32, entries: u32, stride: u32) -> Result<Self> {
        let (memory, dbrec) = (hca.alloc_ring(entries as usize * stride as usize)?, hca.doorbell_record()?);
        let (log_page_size, pages) = page_list(memory.page_list());
        let mut ring = Wq::new();
        ring.set_pd(pd)
            .set_dbr_addr(dbrec.iova())
            .set_log_wq_stride(stride.ilog2() as u8)
            .set_log_wq_sz(entries.ilog2() as u8)
            .set_log_wq_pg_sz(log_page_size);
        let context = *Rmpc::new().set_state(RmpState::RDY).set_wq(ring);
        let number = hca.execute_with(CreateRmpIn::new().set_ctx(context), &pages)?.rmpn();
        Ok(Self { number, memory, dbrec, hca: hca.clone() })
    }

    /// The place of its [`RqDbrec`](super::RqDbrec).
    pub(crate) fn dbrec(&self) -> *mut u32 {
        self.dbrec.as_ptr().wrapping_add(RECORD_RECEIVE).cast()
    }

    /// Asks for one event when fewer than `limit` receives remain.
    pub(crate) fn arm_limit(&self, limit: u16) -> Result<()> {
        let context = *Rmpc::new().set_state(RmpState::RDY).set_wq(*Wq::new().set_lwm(limit));
        let mut modify = ModifyRmpIn::new();
        modify
            .set_rmp_state(RmpState::RDY)
            .set_rmpn(self.number)
            .set_bitmask(MODIFY_RMP_LWM)
            .set_ctx(context);
        self.hca.execute(&modify).map(drop)
    }

    pub(crate) fn limit(&self) -> Result<u16> {
        Ok(self.hca.execute(QueryRmpIn::new().set_rmpn(self.number))?.rmp_context().wq().lwm())
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        self.hca.destroy(DestroyRmpIn::new().set_rmpn(self.number));
    }
}
