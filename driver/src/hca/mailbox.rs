//! A chain of mailbox blocks, which carries what does not fit in a command's entry.

use std::sync::Arc;

use hwmodel::Iova;
use hwmodel::cmdq::{BLOCK_ALIGN, BLOCK_DATA_BYTES, MailboxBlock};

use crate::dma::{DmaMemory, DmaSpace};
use crate::error::Result;

/// Memory for one chain, which grows to fit the longest message.
#[derive(Default)]
pub(super) struct Mailbox(Option<DmaMemory>);

impl Mailbox {
    /// Lays `data` out as a chain, and returns the address for the entry: null if there is no data.
    pub(super) fn fill(&mut self, space: &Arc<DmaSpace>, data: &[u8], token: u8) -> Result<Iova> {
        let blocks = data.len().div_ceil(BLOCK_DATA_BYTES);
        if blocks == 0 {
            return Ok(Iova(0));
        }
        let memory = match self.0.take().filter(|memory| memory.len() >= blocks * BLOCK_ALIGN) {
            Some(memory) => memory,
            None => DmaMemory::new(space, blocks * BLOCK_ALIGN)?,
        };
        for (index, chunk) in data.chunks(BLOCK_DATA_BYTES).enumerate() {
            let mut block = MailboxBlock::new();
            block.0[..chunk.len()].copy_from_slice(chunk);
            block.set_block_num(index as u32).set_token(token);
            if index + 1 < blocks {
                block.set_next(memory.iova().offset(((index + 1) * BLOCK_ALIGN) as u64));
            }
            memory.write(index * BLOCK_ALIGN, &block.0);
        }
        Ok(self.0.insert(memory).iova())
    }

    /// Reads back as much as was filled. It follows its own layout, not the links, which the device can write.
    pub(super) fn read(&self, data: &mut [u8]) {
        let Some(memory) = &self.0 else { return };
        for (index, chunk) in data.chunks_mut(BLOCK_DATA_BYTES).enumerate() {
            memory.read(index * BLOCK_ALIGN, chunk);
        }
    }
}
