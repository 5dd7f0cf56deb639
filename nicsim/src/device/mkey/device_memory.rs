//! Memory on the card (MEMIC). The host reaches it through the BAR, and work requests through keys, with no DMA.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::device::BAR_BYTES;

/// Where it lies in the BAR: in the place of the last UAR, which is never given out.
pub(crate) const DEVICE_MEMORY: Range<u64> = BAR_BYTES - (64 << 10)..BAR_BYTES;

#[derive(Debug, Default)]
pub(crate) struct DeviceMemory {
    /// Each allocation, by its offset in the BAR.
    blocks: BTreeMap<u64, RefCell<Box<[u8]>>>,
}

impl DeviceMemory {
    pub(crate) fn len(&self) -> usize {
        self.blocks.len()
    }

    /// Takes the first free `len` bytes in `within` that start at a multiple of `align`.
    pub(crate) fn allocate(&mut self, within: Range<u64>, len: u64, align: u64) -> Option<u64> {
        let mut start = within.start.next_multiple_of(align);
        for (&at, block) in &self.blocks {
            let end = at + block.borrow().len() as u64;
            if start < end && at < start + len {
                start = end.next_multiple_of(align);
            }
        }
        (start + len <= within.end).then(|| {
            self.blocks.insert(start, RefCell::new(vec![0; len as usize].into()));
            start
        })
    }

    /// Says whether there was such an allocation.
    pub(crate) fn free(&mut self, start: u64, len: u64) -> bool {
        let exact = self.blocks.get(&start).is_some_and(|block| block.borrow().len() as u64 == len);
        exact && self.blocks.remove(&start).is_some()
    }

    /// Uses the `len` bytes at `start`, if one allocation holds them all.
    pub(crate) fn with<R>(&self, start: u64, len: usize, access: impl FnOnce(&mut [u8]) -> R) -> Option<R> {
        let (at, block) = self.blocks.range(..=start).next_back()?;
        block.borrow_mut().get_mut(usize::try_from(start - at).ok()?..)?.get_mut(..len).map(access)
    }
}
