//! One event queue.

use std::sync::Arc;

use hwmodel::Layout;
use hwmodel::cmd::{CreateEqIn, DestroyEqIn};
use hwmodel::context::Eqc;
use hwmodel::eqe::{self, Eqe, EventType};
use hwmodel::uar::{EQ_DOORBELL_ARM, EQ_DOORBELL_UPDATE, eq_update_word};

use crate::bus::barrier;
use crate::dma::DmaMemory;
use crate::error::Result;
use crate::hca::command::CommandQueue;
use crate::hca::uar::Uar;

/// Entries that may be read before the device is told so.
const BATCH: u32 = 64;

pub(in crate::hca) struct EventQueue {
    commands: Arc<CommandQueue>,
    uar: Arc<Uar>,
    ring: DmaMemory,
    number: u8,
    entries: u32,
    consumer: u32,
}

impl EventQueue {
    /// A queue on vector 0 for the events of `types`. Completion events need no mention: CQs name their queue.
    pub(in crate::hca) fn create(
        commands: Arc<CommandQueue>,
        uar: Arc<Uar>,
        log_entries: u8,
        types: &[EventType],
    ) -> Result<Self> {
        let ring = DmaMemory::new(commands.function().space(), Eqe::SIZE << log_entries)?;
        (0..1 << log_entries).for_each(|index| ring.write(index * Eqe::SIZE + eqe::OWNER, &[1]));
        let (log_page_size, pages) = super::page_list(ring.page_list());

        let mut context = Eqc::new();
        context.set_log_eq_size(log_entries).set_uar_page(uar.index()).set_log_page_size(log_page_size);
        let mut mask = [0; 32];
        mask[..8].copy_from_slice(&types.iter().fold(0_u64, |mask, kind| mask | 1 << kind.0).to_be_bytes());
        let command = *CreateEqIn::new().set_eq_context_entry(context).set_event_bitmask(mask);
        let number = commands.execute_with(&command, &pages)?.eq_number();

        let queue = Self { commands, uar, ring, number, entries: 1 << log_entries, consumer: 0 };
        queue.update(EQ_DOORBELL_ARM);
        Ok(queue)
    }

    pub(in crate::hca) fn number(&self) -> u8 {
        self.number
    }

    /// Hands over the events that have come, and asks for an interrupt at the next. True if there were any.
    ///
    /// It stops after one lap, so that a flood here cannot starve another queue.
    pub(in crate::hca) fn drain(&mut self, mut handle: impl FnMut(&Eqe) -> Result<()>) -> Result<bool> {
        let mut count = 0;
        while count < self.entries
            && let Some(event) = self.next()
        {
            handle(&event)?;
            count += 1;
            if count % BATCH == 0 {
                self.update(EQ_DOORBELL_UPDATE);
            }
        }
        if count > 0 {
            self.update(EQ_DOORBELL_ARM);
        }
        Ok(count > 0)
    }

    fn next(&mut self) -> Option<Eqe> {
        let at = (self.consumer % self.entries) as usize * Eqe::SIZE;
        let mut event = Eqe::new();
        self.ring.read(at + eqe::OWNER, &mut event.0[eqe::OWNER..]);
        if (event.owner() & 1 != 0) != (self.consumer & self.entries != 0) {
            return None;
        }
        barrier::dma_read();
        self.ring.read(at, &mut event.0);
        self.consumer = self.consumer.wrapping_add(1);
        Some(event)
    }

    fn update(&self, register: u64) {
        barrier::dma_release();
        self.uar.write(register, eq_update_word(self.number, self.consumer));
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        self.commands.destroy(DestroyEqIn::new().set_eq_number(self.number));
    }
}
