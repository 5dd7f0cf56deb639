//! A run of bytes that the driver described by a list of pages: a ring, a record or a memory region.

use std::cell::Cell;
use std::ops::Range;

use hwmodel::Iova;

use super::iommu::{DmaFault, Iommu, Translation, Window};

/// Pages that are next to each other in IOVA space.
#[derive(Clone, Copy, Debug)]
struct Extent {
    /// Where the extent ends, counted from the start of the area.
    end: u64,
    /// The IOVA that offset 0 of the area would have if the extent reached back to it.
    base: Iova,
}

/// Host memory addressed by offset. It remembers the translation of its start, which is usually of all of it.
#[derive(Debug)]
pub(crate) struct Area {
    known: Cell<Translation>,
    extents: Vec<Extent>,
}

impl Area {
    pub(crate) fn contiguous(iova: Iova, len: u64) -> Self {
        Self { known: Cell::new(Translation::NONE), extents: vec![Extent { end: len, base: iova }] }
    }

    /// `len` bytes from `skip` bytes into a list of big-endian page addresses. `None` if the list is too short.
    pub(crate) fn paged(list: &[u8], log_page_size: u8, skip: u64, len: u64) -> Option<Self> {
        let page_size = 1u64.checked_shl(log_page_size.into())?;
        let pages = usize::try_from(skip.checked_add(len)?.div_ceil(page_size)).ok()?;
        let mut extents: Vec<Extent> = Vec::new();
        for (index, &entry) in list.as_chunks().0.get(..pages)?.iter().enumerate() {
            // The low bits of an entry are flags.
            let page = u64::from_be_bytes(entry) & !(hwmodel::PAGE_SIZE as u64 - 1);
            let start = index as u64 * page_size;
            let base = Iova(page.wrapping_sub(start).wrapping_add(skip));
            let end = start.saturating_add(page_size).saturating_sub(skip).min(len);
            match extents.last_mut() {
                Some(last) if last.base == base => last.end = end,
                _ => extents.push(Extent { end, base }),
            }
        }
        Some(Self { known: Cell::new(Translation::NONE), extents })
    }

    #[inline(always)]
    pub(crate) fn read(&self, iommu: &Iommu, offset: u64, into: &mut [u8]) -> Result<(), DmaFault> {
        match iommu.recall(self.known.get(), offset, into.len(), false) {
            Some(window) => window.read(into),
            None => self.read_in_pieces(iommu, offset, into)?,
        }
        Ok(())
    }

    /// Writes so that the last eight bytes become visible after the rest.
    #[inline(always)]
    pub(crate) fn write(&self, iommu: &Iommu, offset: u64, from: &[u8]) -> Result<(), DmaFault> {
        match iommu.recall(self.known.get(), offset, from.len(), true) {
            Some(window) => window.write(from),
            None => self.write_in_pieces(iommu, offset, from)?,
        }
        Ok(())
    }

    /// Like [`write`](Self::write), for a queue entry that is best built in registers.
    #[inline(always)]
    pub(crate) fn write_entry(&self, iommu: &Iommu, offset: u64, entry: [u8; 64]) -> Result<(), DmaFault> {
        match iommu.recall(self.known.get(), offset, entry.len(), true) {
            Some(window) => window.write(&entry),
            None => self.write_in_pieces(iommu, offset, &{ entry })?,
        }
        Ok(())
    }

    /// Writes bytes whose order of arrival nobody watches.
    #[inline(always)]
    pub(crate) fn write_unordered(&self, iommu: &Iommu, offset: u64, from: &[u8]) -> Result<(), DmaFault> {
        match iommu.recall(self.known.get(), offset, from.len(), true) {
            Some(window) => window.write_unordered(from),
            None => self.write_in_pieces(iommu, offset, from)?,
        }
        Ok(())
    }

    /// Reads one of the big-endian counters in a doorbell record.
    #[inline(always)]
    pub(crate) fn load_counter(&self, iommu: &Iommu, offset: usize) -> Result<u32, DmaFault> {
        let window = match iommu.recall(self.known.get(), offset as u64, 4, false) {
            Some(window) => window,
            None => self.window(iommu, offset as u64, 4, false)?,
        };
        window.load_u32().map(u32::from_be).ok_or_else(|| self.misaligned(iommu, offset as u64))
    }

    /// Changes a host-endian word atomically, also against the host's own atomics, and returns its old value.
    pub(crate) fn update(
        &self,
        iommu: &Iommu,
        offset: u64,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, DmaFault> {
        self.window(iommu, offset, 8, true)?.update_u64(change).ok_or_else(|| self.misaligned(iommu, offset))
    }

    #[cold]
    fn misaligned(&self, iommu: &Iommu, offset: u64) -> DmaFault {
        iommu.fault(self.extent(offset).map_or(Iova(0), |e| e.base.offset(offset)), "the word is not aligned")
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        self.extents.get(self.extents.partition_point(|extent| extent.end <= offset)).copied()
    }

    /// The first piece of a range.
    #[inline(never)]
    fn window<'a>(
        &self,
        iommu: &'a Iommu,
        offset: u64,
        len: usize,
        write: bool,
    ) -> Result<Window<'a>, DmaFault> {
        if iommu.recall(self.known.get(), 0, 0, false).is_none()
            && let Some(first) = self.extents.first()
        {
            self.known.set(iommu.remember(first.base, first.end));
        }
        let extent =
            self.extent(offset).ok_or_else(|| iommu.fault(Iova(offset), "past the end of the page list"))?;
        iommu.window(extent.base.offset(offset), (extent.end - offset).min(len as u64) as usize, write)
    }

    fn each_piece(
        &self,
        iommu: &Iommu,
        offset: u64,
        len: usize,
        write: bool,
        mut visit: impl FnMut(Window<'_>, Range<usize>),
    ) -> Result<(), DmaFault> {
        let mut done = 0;
        while done < len {
            let window = self.window(iommu, offset.saturating_add(done as u64), len - done, write)?;
            visit(window, done..done + window.len());
            done += window.len();
        }
        Ok(())
    }

    #[inline(never)]
    fn read_in_pieces(&self, iommu: &Iommu, offset: u64, into: &mut [u8]) -> Result<(), DmaFault> {
        self.each_piece(iommu, offset, into.len(), false, |window, part| window.read(&mut into[part]))
    }

    #[inline(never)]
    fn write_in_pieces(&self, iommu: &Iommu, offset: u64, from: &[u8]) -> Result<(), DmaFault> {
        self.each_piece(iommu, offset, from.len(), true, |window, part| window.write(&from[part]))
    }
}
