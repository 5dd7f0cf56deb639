//! Memory that an application lends to the device.

#![expect(unsafe_code, reason = "hands memory to a device")]

use std::ops::Range;
use std::sync::Arc;

use hwmodel::Iova;

use super::cache::{Tenant, with_room};
use super::registry::{Entry, SpareKey, lock};
use super::space::{DmaSpace, Mapping};
use super::system::host_page_size;
use crate::bus::{ProcessLocal, fork_generation};
use crate::error::{Error, Result};

/// One use of the pages under a range of lent memory, which are pinned and mapped for the device.
pub(crate) struct Pin {
    /// A local key over all the [`pages`](Self::pages), with the rights that this pin was asked for. It stays with
    /// them in the cache, so leave one here only if no request can name it.
    pub(crate) key: Option<SpareKey>,
    entry: usize,
    pages: (Iova, usize),
    /// Bytes from the first page's start to the range's.
    offset: usize,
    forks: u32,
    writable: bool,
}

/// Lent memory cannot be leaked, so the drop unmaps it whatever state the device is in.
pub(super) struct LentPages(Mapping);

impl Pin {
    /// Pins the pages under `len` bytes at `start`, through `tenant`'s part of the cache if there is one.
    ///
    /// # Safety
    ///
    /// The range must stay mapped, and must bear the device's accesses, until the pin is dropped. No key to the
    /// pages may be used after that.
    #[inline(always)]
    pub(crate) unsafe fn new(
        space: &Arc<DmaSpace>,
        tenant: Option<&Tenant>,
        start: *mut u8,
        len: usize,
        writable: bool,
    ) -> Result<Self> {
        let mask = host_page_size() - 1;
        let (first, end) = (start.addr() & !mask, start.addr().saturating_add(len));
        // No process has memory at null or in the upper half.
        if len == 0 || first == 0 || end > isize::MAX as usize {
            return Err(Error::Unpinnable { address: start.addr(), len });
        }
        let (pages, ragged) = (first..(end + mask) & !mask, (start.addr() | end) & mask != 0);
        if let Some(tenant) = tenant {
            let mut registry = lock();
            if let Some((id, entry)) = registry.hit(tenant, pages.clone(), ragged) {
                return Ok(Self::of(id, entry, start, writable));
            }
        }
        // SAFETY: the caller makes the same promise.
        unsafe { Self::afresh(space, tenant, start, pages, ragged, writable) }
    }

    #[inline(always)]
    fn of(id: usize, entry: &mut Entry, start: *mut u8, writable: bool) -> Self {
        Self {
            key: entry.holdings.keys[usize::from(writable)].take(),
            entry: id,
            pages: (entry.iova, entry.pages.end - entry.pages.start),
            offset: start.addr() - entry.pages.start,
            forks: fork_generation(),
            writable,
        }
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new).
    #[inline(never)]
    unsafe fn afresh(
        space: &Arc<DmaSpace>,
        tenant: Option<&Tenant>,
        start: *mut u8,
        pages: Range<usize>,
        ragged: bool,
        writable: bool,
    ) -> Result<Self> {
        let (id, epoch) = {
            let mut registry = lock();
            (registry.enter(pages.clone(), ragged)?, registry.forks.epoch())
        };
        let map = |writable| {
            // SAFETY: the caller answers for the range, and memory keys keep the device off the rest of its pages.
            with_room(|| unsafe { space.map(start.with_addr(pages.start), pages.len(), writable) })
        };
        // A read-only pin of private memory stays behind when the process next writes to the page.
        let (mapping, lasting) = match map(true) {
            Err(Error::Unpinnable { .. }) if !writable => (map(false), false),
            outcome => (outcome, true),
        };
        let mut registry = lock();
        let mapping = mapping.inspect_err(|_| registry.remove(id))?;
        let entry = &mut registry.entries[id];
        entry.iova = mapping.iova();
        entry.holdings.pages = Some(ProcessLocal::new(LentPages(mapping)));
        let pin = Self::of(id, entry, start, writable);
        if let Some(tenant) = tenant
            && lasting
            && registry.forks.is_quiet_since(epoch)
        {
            registry.admit(tenant, id);
        }
        Ok(pin)
    }

    /// Where the device finds the range's first byte.
    pub(crate) fn iova(&self) -> Iova {
        self.pages.0.offset(self.offset as u64)
    }

    /// Where the device finds the pinned pages, which may be more than the range needs, and their bytes.
    pub(crate) fn pages(&self) -> (Iova, usize) {
        self.pages
    }

    /// Bytes from the start of the [`pages`](Self::pages) to the range's.
    pub(crate) fn offset(&self) -> usize {
        self.offset
    }
}

impl Drop for Pin {
    #[inline]
    fn drop(&mut self) {
        // A child's registry knows nothing of its parent's entries.
        if self.forks == fork_generation() {
            lock().release(self.entry, self.writable, self.key.take());
        }
    }
}

impl Drop for LentPages {
    fn drop(&mut self) {
        self.0.unmap();
    }
}

/// The size of the page at `address`: the host's small page, or that of a hugetlb mapping.
///
/// Its cost does not depend on how many mappings the process has. A transparent huge page counts as small, because
/// the kernel splits it on demand.
pub fn page_size(address: *const u8) -> usize {
    lock().layout.page_size(address.addr())
}
