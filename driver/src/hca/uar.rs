//! Doorbell pages (user access regions), which are recycled until the function closes.

use std::sync::{Arc, Mutex, PoisonError};

use hwmodel::PAGE_SIZE;
use hwmodel::cmd::{AllocUarIn, DeallocUarIn, Opcode};
use hwmodel::init_seg::HEALTH_COUNTER;

use super::caps::Capabilities;
use super::command::CommandQueue;
use crate::bus::Doorbell;
use crate::error::{DeviceFailure, Result};
use crate::sys::{ProcessLocal, lock};

pub(super) struct UarPool {
    commands: Arc<CommandQueue>,
    stride: u64,
    free: Mutex<Vec<u32>>,
}

impl UarPool {
    pub(super) fn new(commands: Arc<CommandQueue>, capabilities: &Capabilities) -> Arc<Self> {
        Arc::new(Self { commands, stride: capabilities.uar_stride(), free: Mutex::default() })
    }

    pub(super) fn take(self: &Arc<Self>) -> Result<Uar> {
        let recycled = lock(&self.free).pop();
        let index = recycled.map_or_else(|| self.allocate(), Ok)?;
        Ok(Uar(ProcessLocal::new(Lease { pool: self.clone(), index })))
    }

    fn allocate(&self) -> Result<u32> {
        let index = self.commands.execute(&AllocUarIn::new())?.uar();
        let (function, start) = (self.commands.function(), u64::from(index) * self.stride);
        if start <= HEALTH_COUNTER || start + PAGE_SIZE as u64 > function.bus().bar_len() {
            let detail = format!("doorbell page {index} is not in the BAR's doorbell area");
            return Err(function.fail(DeviceFailure::BadAnswer { opcode: Opcode::ALLOC_UAR, detail }));
        }
        Ok(index)
    }
}

impl Drop for UarPool {
    fn drop(&mut self) {
        for &index in &*self.free.get_mut().unwrap_or_else(PoisonError::into_inner) {
            self.commands.destroy(DeallocUarIn::new().set_uar(index));
        }
    }
}

/// A page of doorbell registers.
pub(super) struct Uar(ProcessLocal<Lease>);

struct Lease {
    pool: Arc<UarPool>,
    index: u32,
}

impl Uar {
    /// The number by which queue contexts name the page.
    pub(super) fn index(&self) -> u32 {
        self.0.index
    }

    /// The 64-bit register at `offset` in the page.
    pub(super) fn doorbell(&self, offset: u64) -> Doorbell {
        self.0.pool.commands.function().bus().doorbell(self.start() + offset)
    }

    /// Writes the 32-bit register at `offset` in the page.
    pub(super) fn write(&self, offset: u64, value: u32) {
        self.0.pool.commands.function().bus().bar_write(self.start() + offset, value);
    }

    fn start(&self) -> u64 {
        u64::from(self.0.index) * self.0.pool.stride
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.pool.free).push(self.index);
    }
}
