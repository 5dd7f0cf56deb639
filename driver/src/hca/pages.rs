//! The host memory that firmware borrows for its own tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hwmodel::cmd::{ManagePagesIn, Opcode, PageOperation, PageStage, QueryPagesIn};
use hwmodel::{Iova, PAGE_SIZE};

use super::command::CommandQueue;
use crate::dma::DmaMemory;
use crate::error::{DeviceFailure, Error, Result};
use crate::sys::{contain_panic, lock};

/// Pages are mapped this many at a time at most, so that they can go back to the kernel piecemeal.
const PAGES_PER_CHUNK: usize = 512;
/// 16 GiB. A request for more is taken for garbage.
const LARGEST_REQUEST: u32 = 1 << 22;
const LARGEST_RECLAIM: u32 = 4096;
/// How long firmware may return nothing at tear-down.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct FirmwarePages {
    commands: Arc<CommandQueue>,
    pool: Mutex<PagePool>,
    /// Why the last request could not be met.
    shortage: Mutex<Option<Error>>,
}

#[derive(Default)]
struct PagePool {
    chunks: BTreeMap<Iova, DmaMemory>,
    spare: BTreeSet<Iova>,
    /// The pages that firmware has, and the function that each is for. A PF also lends for its VFs.
    lent: BTreeMap<Iova, u16>,
}

impl FirmwarePages {
    pub(super) fn new(commands: Arc<CommandQueue>) -> Arc<Self> {
        Arc::new(Self { commands, pool: Mutex::default(), shortage: Mutex::default() })
    }

    /// Gives firmware what it needs for a stage of its start, or takes back what it has too much of.
    pub(super) fn satisfy(&self, stage: PageStage) -> Result<()> {
        let wanted = self.commands.execute(QueryPagesIn::new().set_op_mod(stage.0))?;
        match wanted.num_pages().unsigned_abs() {
            0 => Ok(()),
            count if wanted.num_pages() < 0 => self.take(wanted.function_id(), count).map(drop),
            count @ ..=LARGEST_REQUEST => self.give(wanted.function_id(), count),
            count => Err(self.bad_answer(Opcode::QUERY_PAGES, format!("{count} pages wanted"))),
        }
    }

    /// Serves a request from the event queue: to give pages, or when `count` is negative, to take them back.
    pub(super) fn serve(&self, function: u16, count: i32) {
        let outcome = match count.unsigned_abs() {
            0 => Ok(()),
            pages if count < 0 => self.take(function, pages).map(drop),
            pages @ ..=LARGEST_REQUEST => self.give(function, pages),
            _ => {
                let detail = format!("a request for {count} pages");
                Err(self.commands.function().fail(DeviceFailure::BadEvent { detail }))
            }
        };
        match outcome {
            // Firmware may refuse the answer to a request that has gone stale.
            Ok(()) | Err(Error::Command { .. } | Error::DeviceFailed(_)) => {}
            Err(shortage) => {
                contain_panic(|| {
                    tracing::warn!("cannot serve firmware's request for {count} pages: {shortage}")
                });
                if count > 0 {
                    *lock(&self.shortage) = Some(shortage);
                    // If this fails too, the command that waits for the pages times out.
                    let _ = self.commands.execute(&manage(PageOperation::CANNOT_GIVE, function, 0));
                }
            }
        }
    }

    /// If a command failed after firmware was denied pages, gives the reason for that instead.
    pub(super) fn explain_shortage(&self, error: Error) -> Error {
        match error {
            Error::Command { .. } => lock(&self.shortage).take().unwrap_or(error),
            error => error,
        }
    }

    /// Takes every page back.
    pub(super) fn reclaim_all(&self) -> Result<()> {
        let next_borrower = || lock(&self.pool).lent.values().next().copied();
        while let Some(function) = next_borrower() {
            let some_returned = || Ok(self.take(function, LARGEST_RECLAIM)? > 0);
            if !self.commands.function().wait(RECLAIM_TIMEOUT, some_returned)? {
                let detail = format!("it keeps {} pages", lock(&self.pool).lent.len());
                return Err(self.commands.function().fail(DeviceFailure::NotReleased { detail }));
            }
        }
        Ok(())
    }

    #[cfg(all(test, feature = "sim"))]
    pub(super) fn lent_and_chunks(&self) -> (usize, usize) {
        let pool = lock(&self.pool);
        (pool.lent.len(), pool.chunks.len())
    }

    fn give(&self, function: u16, count: u32) -> Result<()> {
        let mut pool = lock(&self.pool);
        let outcome = self.lend(&mut pool, function, count);
        pool.free_idle_chunks();
        outcome
    }

    fn lend(&self, pool: &mut PagePool, function: u16, count: u32) -> Result<()> {
        while let missing @ 1.. = (count as usize).saturating_sub(pool.spare.len()) {
            let chunk =
                DmaMemory::new(self.commands.function().space(), missing.min(PAGES_PER_CHUNK) * PAGE_SIZE)?;
            pool.spare.extend(pages_of(&chunk));
            pool.chunks.insert(chunk.iova(), chunk);
        }
        let pages: Vec<Iova> = pool.spare.iter().copied().take(count as usize).collect();
        let list: Vec<u8> = pages.iter().flat_map(|page| page.0.to_be_bytes()).collect();
        self.commands.execute_with(&manage(PageOperation::GIVE, function, count), &list)?;
        for page in pages {
            pool.spare.remove(&page);
            pool.lent.insert(page, function);
        }
        *lock(&self.shortage) = None;
        Ok(())
    }

    /// Asks for up to `count` pages back, and returns how many came.
    fn take(&self, function: u16, count: u32) -> Result<u32> {
        let mut pool = lock(&self.pool);
        let count = count.min(LARGEST_RECLAIM).min(pool.lent.len() as u32);
        let command = manage(PageOperation::TAKE, function, count);
        let (output, list) = self.commands.exchange(&command, &[], count as usize * size_of::<Iova>())?;
        let returned = output.output_num_entries();
        if returned > count {
            return Err(
                self.bad_answer(Opcode::MANAGE_PAGES, format!("{returned} pages of {count} returned"))
            );
        }
        for address in &list.as_chunks().0[..returned as usize] {
            let page = Iova(u64::from_be_bytes(*address));
            if pool.lent.remove(&page).is_none() {
                return Err(self.bad_answer(Opcode::MANAGE_PAGES, format!("page {page} was never lent")));
            }
            pool.spare.insert(page);
        }
        pool.free_idle_chunks();
        Ok(returned)
    }

    fn bad_answer(&self, opcode: Opcode, detail: String) -> Error {
        self.commands.function().fail(DeviceFailure::BadAnswer { opcode, detail })
    }
}

impl PagePool {
    fn free_idle_chunks(&mut self) {
        self.chunks.retain(|&start, chunk| {
            let in_use = self.lent.range(start..start.offset(chunk.len() as u64)).next().is_some();
            if !in_use {
                pages_of(chunk).for_each(|page| _ = self.spare.remove(&page));
            }
            in_use
        });
    }
}

fn pages_of(chunk: &DmaMemory) -> impl Iterator<Item = Iova> {
    (0..chunk.len() as u64).step_by(PAGE_SIZE).map(|offset| chunk.iova().offset(offset))
}

fn manage(operation: PageOperation, function: u16, count: u32) -> ManagePagesIn {
    *ManagePagesIn::new().set_op_mod(operation.0).set_function_id(function).set_input_num_entries(count)
}
