//! Memory that an application lends to the device.

#![expect(unsafe_code, reason = "hands memory to a device")]

use std::sync::Arc;

use hwmodel::Iova;

use super::space::{DmaSpace, Mapping};
use super::system::host_page_size;
use crate::bus::ProcessLocal;
use crate::error::{Error, Result};

/// The pages under a range of lent memory, pinned and mapped for the device.
pub(crate) struct Pin {
    pages: ProcessLocal<LentPages>,
    /// Bytes from the first page's start to the range's.
    offset: usize,
}

/// Lent memory cannot be leaked, so the drop unmaps it whatever state the device is in.
struct LentPages(Mapping);

impl Pin {
    /// Pins the pages under `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// The range must stay mapped, and must bear the device's accesses, until the pin is dropped.
    pub(crate) unsafe fn new(
        space: &Arc<DmaSpace>,
        start: *mut u8,
        len: usize,
        writable: bool,
    ) -> Result<Self> {
        let page = host_page_size();
        let offset = start.addr() % page;
        let first = start.wrapping_sub(offset);
        let end = (start.addr().checked_add(len))
            .and_then(|end| end.checked_next_multiple_of(page))
            .filter(|_| len != 0 && !first.is_null())
            .ok_or(Error::Unpinnable { address: start.addr(), len })?;
        // SAFETY: the caller answers for the range, and memory keys keep the device off the rest of its pages.
        let mapping = unsafe { space.map(first, end - first.addr(), writable) }?;
        Ok(Self { pages: ProcessLocal::new(LentPages(mapping)), offset })
    }

    /// Where the device finds the range's first byte.
    pub(crate) fn iova(&self) -> Iova {
        self.pages.0.iova().offset(self.offset as u64)
    }
}

impl Drop for LentPages {
    fn drop(&mut self) {
        self.0.unmap();
    }
}
