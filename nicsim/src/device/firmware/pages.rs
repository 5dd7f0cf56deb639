//! Host pages that firmware borrows. It writes into each, and notices if the driver does.

use std::collections::BTreeSet;

use hwmodel::cmd::{
    ManagePagesIn, ManagePagesOut, PageOperation, PageStage, QueryPagesIn, QueryPagesOut, Status,
};
use hwmodel::eqe::{Eqe, EventType};
use hwmodel::{Iova, Layout, PAGE_SIZE};

use super::error::{CommandError, refuse, require};
use super::{Executor, Outcome, Reply, Stage};
use crate::device::dma::{DmaFault, DmaRegion, Iommu};
use crate::device::{DiagnosticKind, Quirks};

const BOOT_PAGES: usize = 6;
const INIT_PAGES: usize = 18;
/// In place of those. They pass the usual limit on locked memory, and do not fit one mailbox block.
const MANY_INIT_PAGES: usize = 4500;
const SURPLUS_PAGES: usize = 5;
/// A physical function needs this many more for each [`QPS_PER_REQUEST`] queue pairs.
const PAGES_PER_REQUEST: usize = 4;
const QPS_PER_REQUEST: usize = 64;
/// Where in a page firmware keeps something: at both ends.
const STAMP_OFFSETS: [u64; 2] = [0, PAGE_SIZE as u64 - 8];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Request {
    #[default]
    None,
    /// A page request event has gone out.
    Sent,
    /// The driver has answered that it has no pages.
    Declined,
}

#[derive(Debug, Default)]
pub(super) struct Pages {
    held: BTreeSet<Iova>,
    request: Request,
}

impl Pages {
    pub(super) fn len(&self) -> usize {
        self.held.len()
    }
}

fn stamp_of(page: Iova) -> [u8; 8] {
    (!page.0).to_be_bytes()
}

fn stamp(iommu: &Iommu, page: Iova) -> Result<(), DmaFault> {
    let region = DmaRegion::contiguous(page, PAGE_SIZE as u64);
    STAMP_OFFSETS.iter().try_for_each(|&offset| region.write(iommu, offset, &stamp_of(page)))
}

fn is_stamped(iommu: &Iommu, page: Iova) -> bool {
    let (region, mut found) = (DmaRegion::contiguous(page, PAGE_SIZE as u64), [0; 8]);
    STAMP_OFFSETS
        .iter()
        .all(|&offset| region.read(iommu, offset, &mut found).is_ok() && found == stamp_of(page))
}

impl Executor<'_> {
    /// Pages that firmware needs in order to run with this many queue pairs.
    fn pages_needed(&self, qps: usize) -> usize {
        let on_demand =
            if self.nic.pages_on_demand { qps.div_ceil(QPS_PER_REQUEST) * PAGES_PER_REQUEST } else { 0 };
        BOOT_PAGES + on_demand + if self.has(Quirks::MANY_PAGES) { MANY_INIT_PAGES } else { INIT_PAGES }
    }

    pub(super) fn query_pages(&mut self, command: QueryPagesIn, _: &[u8]) -> Outcome<QueryPagesOut> {
        let needed = match PageStage(command.op_mod()) {
            PageStage::BOOT if self.has(Quirks::SURPLUS_PAGES) => self.pages_needed(0) + SURPLUS_PAGES,
            PageStage::BOOT => BOOT_PAGES,
            PageStage::INIT => self.pages_needed(0),
            PageStage::REGULAR => self.pages_needed(self.engine.qps.len() + 1),
            other => refuse!(Status::BAD_OP_ERR, "there is no op_mod {other}"),
        };
        let missing = needed as i32 - self.firmware.pages.len() as i32;
        Ok(*QueryPagesOut::new().set_num_pages(if self.has(Quirks::SURPLUS_PAGES) {
            missing
        } else {
            missing.max(0)
        }))
    }

    pub(super) fn require_startup_pages(&self) -> Outcome<()> {
        let (held, needed) = (self.firmware.pages.len(), self.pages_needed(0));
        if held < needed {
            refuse!(Status::NO_RES_ERR, "firmware has {held} pages and needs {needed}");
        }
        Ok(())
    }

    /// Makes the command wait, and asks the driver for pages, unless there are enough for one more queue pair.
    pub(super) fn reserve_pages_for_qp(&mut self) -> Outcome<()> {
        let missing = self.pages_needed(self.engine.qps.len() + 1).saturating_sub(self.firmware.pages.len());
        let event = *Eqe::new().set_kind(EventType::PAGE_REQUEST).set_pages(missing as i32);
        let request = &mut self.firmware.pages.request;
        match std::mem::take(request) {
            _ if missing == 0 => return Ok(()),
            Request::Declined => {
                refuse!(Status::NO_RES_ERR, "the driver declined to give {missing} more pages")
            }
            Request::None if !self.nic.raise(event) => {
                refuse!(
                    Status::NO_RES_ERR,
                    "firmware needs {missing} more pages, and no EQ takes page requests"
                )
            }
            Request::None | Request::Sent => *request = Request::Sent,
        }
        Err(CommandError::NeedsPages)
    }

    pub(super) fn manage_pages(
        &mut self,
        command: ManagePagesIn,
        list: &[u8],
        output_len: usize,
    ) -> Outcome<Reply<ManagePagesOut>> {
        let count = command.input_num_entries() as usize;
        match PageOperation(command.op_mod()) {
            PageOperation::GIVE => self.accept_pages(list, count)?,
            PageOperation::CANNOT_GIVE => self.firmware.pages.request = Request::Declined,
            PageOperation::TAKE => {
                let list = self.return_pages(count.min(output_len.saturating_sub(ManagePagesOut::SIZE) / 8));
                return Ok(Reply(*ManagePagesOut::new().set_output_num_entries(list.len() as u32 / 8), list));
            }
            other => refuse!(Status::BAD_OP_ERR, "there is no op_mod {other}"),
        }
        Ok(ManagePagesOut::new().into())
    }

    fn accept_pages(&mut self, list: &[u8], count: usize) -> Outcome<()> {
        let Some(entries) = list.as_chunks().0.get(..count) else {
            refuse!(Status::BAD_INP_LEN_ERR, "the input lists {} pages, not {count}", list.len() / 8);
        };
        let mut given = BTreeSet::new();
        for page in entries.iter().map(|&entry| Iova(u64::from_be_bytes(entry))) {
            require!(page.0.is_multiple_of(PAGE_SIZE as u64), "page {page} is not aligned");
            require!(
                !self.firmware.pages.held.contains(&page) && given.insert(page),
                "page {page} was given twice"
            );
            if let Err(fault) = stamp(&self.nic.memory.iommu, page) {
                refuse!(Status::BAD_PARAM_ERR, "cannot use page {page}: {fault}");
            }
        }
        self.firmware.pages.held.append(&mut given);
        self.firmware.pages.request = Request::None;
        Ok(())
    }

    /// Gives back up to `count` pages that firmware can spare, as a list of addresses.
    fn return_pages(&mut self, count: usize) -> Vec<u8> {
        let in_use = if self.firmware.stage == Stage::Initialised {
            self.pages_needed(self.engine.qps.len())
        } else {
            0
        };
        let held = &mut self.firmware.pages.held;
        let spare = held.len().saturating_sub(in_use);
        let mut list = Vec::new();
        for page in std::iter::from_fn(|| held.pop_first()).take(count.min(spare)) {
            if !is_stamped(&self.nic.memory.iommu, page) {
                self.nic.signals.explain(
                    DiagnosticKind::Teardown,
                    format_args!("page {page} was changed or unmapped while firmware held it"),
                );
            }
            list.extend(page.0.to_be_bytes());
        }
        list
    }
}
