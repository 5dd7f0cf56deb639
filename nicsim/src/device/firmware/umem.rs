//! User memory (UMEM): page lists that queues name by number, in place of bringing their own.

use std::collections::BTreeMap;

use hwmodel::cmd::{
    CreateCqIn, CreateQpIn, CreateUmemIn, CreateUmemOut, DestroyUmemIn, MTT_READ, MTT_WRITE, Status, XrcSrqc,
};
use hwmodel::context::Wq;
use hwmodel::{Iova, LOG_PAGE_SIZE};

use super::error::{add, doorbell_record, no_reserved_bits, paged, queue_buffer, refuse, remove, require};
use super::{DONE, Executor, Outcome};
use crate::device::Table;
use crate::device::dma::DmaRegion;

const LOG_MAX_UMEMS: u8 = 18;
const RECORD_BYTES: u64 = 8;

struct Umem {
    pages: Vec<u8>,
    log_page_size: u8,
    /// Bytes of the first page that come before the memory.
    skip: u64,
    /// The rights that all its pages have.
    rights: u64,
}

/// A queue that may lie in UMEMs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Queue {
    Cq(u32),
    Qp(u32),
    Srq(u32),
    Wq(u32),
}

/// Where a command puts a new queue's buffer and its doorbell record.
pub(super) struct Placement<'a> {
    pages: &'a [u8],
    log_page_size: u8,
    page_offset: u8,
    /// A UMEM that overrules the page list, and an offset in it.
    buffer_umem: Option<(u32, u64)>,
    /// What the device does with the buffer.
    buffer_rights: u64,
    /// An offset, if the record is in a UMEM.
    dbrec: Iova,
    record_umem: Option<u32>,
}

impl<'a> Placement<'a> {
    pub(super) fn of_cq(command: &CreateCqIn, pages: &'a [u8]) -> Self {
        let context = command.cq_context();
        Self {
            pages,
            log_page_size: context.log_page_size(),
            page_offset: context.page_offset(),
            buffer_umem: command.cq_umem_valid().then(|| (command.cq_umem_id(), command.cq_umem_offset())),
            buffer_rights: MTT_WRITE,
            dbrec: context.dbr_addr(),
            record_umem: context.dbr_umem_valid().then(|| context.dbr_umem_id()),
        }
    }

    pub(super) fn of_qp(command: &CreateQpIn, pages: &'a [u8]) -> Self {
        let context = command.qpc();
        Self {
            pages,
            log_page_size: context.log_page_size(),
            page_offset: context.page_offset(),
            buffer_umem: command.wq_umem_valid().then(|| (command.wq_umem_id(), command.wq_umem_offset())),
            buffer_rights: MTT_READ,
            dbrec: context.dbr_addr(),
            record_umem: context.dbr_umem_valid().then(|| context.dbr_umem_id()),
        }
    }

    pub(super) fn of_xrc_srq(context: &XrcSrqc, pages: &'a [u8]) -> Self {
        Self {
            pages,
            log_page_size: context.log_page_size(),
            page_offset: context.page_offset(),
            buffer_umem: None,
            buffer_rights: MTT_READ,
            dbrec: context.record(),
            record_umem: None,
        }
    }

    pub(super) fn of_wq(wq: &Wq, pages: &'a [u8]) -> Self {
        Self {
            pages,
            log_page_size: wq.log_wq_pg_sz(),
            page_offset: wq.page_offset(),
            buffer_umem: wq.wq_umem_valid().then(|| (wq.wq_umem_id(), wq.wq_umem_offset())),
            buffer_rights: MTT_READ,
            dbrec: wq.dbr_addr(),
            record_umem: wq.dbr_umem_valid().then(|| wq.dbr_umem_id()),
        }
    }
}

pub(super) struct Umems {
    table: Table<Umem>,
    /// The UMEMs that each queue keeps from being destroyed.
    held: BTreeMap<Queue, Vec<u32>>,
}

impl Umems {
    pub(super) fn new(salt: u32) -> Self {
        Self { table: Table::new(24, LOG_MAX_UMEMS, salt), held: BTreeMap::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn clear(&mut self) {
        self.table.clear();
        self.held.clear();
    }

    fn region(&self, id: u32, offset: u64, len: u64, rights: u64) -> Outcome<DmaRegion> {
        let Some(umem) = self.table.get(id) else {
            refuse!(Status::BAD_RES_ERR, "UMEM {id:#x} does not exist")
        };
        require!(
            umem.rights & rights == rights,
            "UMEM {id:#x} does not grant the access that the queue needs"
        );
        let start = umem.skip.saturating_add(offset);
        require!(start.is_multiple_of(4), "offset {offset:#x} in UMEM {id:#x} is not aligned");
        paged(&umem.pages, umem.log_page_size, start, len)
    }

    pub(super) fn buffer(&self, place: &Placement, len: u64) -> Outcome<DmaRegion> {
        match place.buffer_umem {
            Some((id, offset)) => self.region(id, offset, len, place.buffer_rights),
            None => queue_buffer(place.pages, place.log_page_size, place.page_offset, len),
        }
    }

    pub(super) fn dbrec(&self, place: &Placement) -> Outcome<DmaRegion> {
        match place.record_umem {
            Some(id) => self.region(id, place.dbrec.0, RECORD_BYTES, MTT_READ),
            None => doorbell_record(place.dbrec),
        }
    }

    pub(super) fn hold(&mut self, queue: Queue, place: &Placement) {
        for id in place.buffer_umem.map(|(id, _)| id).into_iter().chain(place.record_umem) {
            self.table.retain(id);
            self.held.entry(queue).or_default().push(id);
        }
    }

    pub(super) fn release(&mut self, queue: Queue) {
        self.held.remove(&queue).into_iter().flatten().for_each(|id| self.table.release(id));
    }
}

impl Executor<'_> {
    pub(super) fn create_umem(&mut self, command: CreateUmemIn, list: &[u8]) -> Outcome<CreateUmemOut> {
        let context = command.umem();
        no_reserved_bits(&context, 0)?;
        require!(!context.ats(), "address translation services are not offered");
        let (log_page_size, skip) =
            (context.log_page_size() + LOG_PAGE_SIZE, u64::from(context.page_offset()));
        require!(skip >> log_page_size == 0, "page_offset {skip} lies beyond the first page");
        let count = context.num_of_mtt();
        let Some(entries) = list.as_chunks::<8>().0.get(..count as usize).filter(|_| count > 0) else {
            refuse!(
                Status::BAD_INP_LEN_ERR,
                "num_of_mtt is {count}, and the input lists {} pages",
                list.len() / 8
            );
        };
        let rights =
            entries.iter().fold(MTT_READ | MTT_WRITE, |rights, &entry| rights & u64::from_be_bytes(entry));
        let umem = Umem { pages: entries.concat(), log_page_size, skip, rights };
        Ok(*CreateUmemOut::new().set_umem_id(add(&mut self.firmware.umems.table, "UMEM", |_| umem)?))
    }

    pub(super) fn destroy_umem(&mut self, command: DestroyUmemIn, _: &[u8]) -> Outcome {
        remove(&mut self.firmware.umems.table, "UMEM", command.umem_id()).and(DONE)
    }
}
