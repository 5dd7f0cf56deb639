//! The modelled IOMMU: which IOVAs lead to which host memory, and the copies themselves.

#![allow(unsafe_code, reason = "copies to and from memory that the host has mapped for the device")]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use hwmodel::{Iova, Qpn};

use super::{Cause, DmaFault, Keeper, Transfer};
use crate::Error;

/// Mapped host memory.
#[derive(Clone, Copy, Debug)]
struct Mapping {
    host: *mut u8,
    len: usize,
    writable: bool,
}

// SAFETY: whoever maps memory promises that any thread may reach it until it is unmapped.
unsafe impl Send for Mapping {}

impl Mapping {
    /// The part from `start` to `end`, which lie inside.
    fn part(self, start: usize, end: usize) -> Self {
        Self { host: self.host.wrapping_add(start), len: end - start, ..self }
    }
}

/// A remembered translation, good until the IOMMU that made it next loses a mapping.
#[derive(Clone, Copy, Debug)]
pub(super) struct Translation {
    mapping: Mapping,
    epoch: u64,
}

impl Translation {
    pub(super) const NONE: Self =
        Self { mapping: Mapping { host: std::ptr::null_mut(), len: 0, writable: false }, epoch: 0 };
}

/// Host memory that stays mapped for as long as the IOMMU is borrowed.
#[derive(Clone, Copy)]
pub(super) struct Window<'a> {
    host: *mut u8,
    len: usize,
    _iommu: std::marker::PhantomData<&'a Iommu>,
}

impl Window<'_> {
    #[inline(always)]
    pub(super) fn read(self, into: &mut [u8]) {
        assert!(into.len() == self.len);
        // SAFETY: the window is mapped, and `into` is the model's own memory, of the same length.
        unsafe { copy(self.host, into.as_mut_ptr(), self.len) }
    }

    /// Writes the last eight bytes after the rest, as programs that poll a buffer's end expect of a card.
    #[inline(always)]
    pub(super) fn write(self, from: &[u8]) {
        assert!(from.len() == self.len);
        // SAFETY: the window is mapped, and was checked to be writable when it was made for writing.
        unsafe {
            match from.split_last_chunk::<8>() {
                Some((head, tail)) => {
                    copy(head.as_ptr(), self.host, head.len());
                    fence(Ordering::Release);
                    self.host.add(head.len()).cast::<[u8; 8]>().write(*tail);
                }
                None => copy(from.as_ptr(), self.host, from.len()),
            }
        }
    }

    /// Like `write`, for bulk data whose order nobody watches.
    #[inline(always)]
    pub(super) fn write_unordered(self, from: &[u8]) {
        assert!(from.len() == self.len);
        // SAFETY: as in `write`.
        unsafe { copy(from.as_ptr(), self.host, self.len) }
    }

    /// Reads a word that the driver publishes after the memory it describes. `None` unless it is one aligned word.
    #[inline(always)]
    pub(super) fn load_u32(self) -> Option<u32> {
        let word = self.host.cast::<u32>();
        // SAFETY: the word is mapped and aligned. A relaxed load is allowed on read-only memory.
        let value = (self.len == 4 && word.is_aligned())
            .then(|| unsafe { AtomicU32::from_ptr(word) }.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        value
    }

    /// Changes a word atomically and returns its old value. `None` unless it is one aligned word.
    pub(super) fn update_u64(self, change: impl Fn(u64) -> u64) -> Option<u64> {
        let word = self.host.cast::<u64>();
        // SAFETY: the word is mapped, writable and aligned.
        (self.len == 8 && word.is_aligned())
            .then(|| unsafe { AtomicU64::from_ptr(word) }.update(Ordering::SeqCst, Ordering::SeqCst, change))
    }
}

/// `memcpy`, without the call for the sizes that small messages have.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each arm copies `len` bytes.
    unsafe {
        match len {
            0 => {}
            8 => from.copy_to_nonoverlapping(to, 8),
            16 => from.copy_to_nonoverlapping(to, 16),
            _ => from.copy_to_nonoverlapping(to, len),
        }
    }
}

/// The function's view of host memory.
#[derive(Debug)]
pub(crate) struct Iommu {
    mappings: BTreeMap<u64, Mapping>,
    bus_master: bool,
    /// Changes whenever a translation may have become wrong. No two IOMMUs ever share a value.
    epoch: u64,
    faults: Cell<u64>,
    keeper: Option<Box<dyn Keeper>>,
    /// The queue pair whose work is being done, for the keeper's explanations.
    pub(crate) serving: Qpn,
}

impl Default for Iommu {
    fn default() -> Self {
        Self {
            mappings: BTreeMap::new(),
            bus_master: false,
            epoch: new_epoch(),
            faults: Cell::new(0),
            keeper: None,
            serving: Qpn(0),
        }
    }
}

fn new_epoch() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Iommu {
    /// Leaves it to `keeper` to hold whatever is mapped from now on.
    pub(crate) fn set_keeper(&mut self, keeper: Box<dyn Keeper>) {
        self.keeper = Some(keeper);
    }

    /// # Safety
    /// See [`Function::dma_map`](crate::Function::dma_map).
    pub(crate) unsafe fn map(
        &mut self,
        iova: u64,
        host: *mut u8,
        len: usize,
        writable: bool,
    ) -> Result<(), Error> {
        let is_free =
            |end| self.mappings.range(..end).next_back().is_none_or(|(at, m)| at + m.len as u64 <= iova);
        if len == 0 || !iova.checked_add(len as u64).is_some_and(is_free) {
            return Err(Error::BadMapping { iova, len });
        }
        let direct = match &self.keeper {
            Some(keeper) => keeper.hold(iova, host, len, writable)?,
            None => Some(host),
        };
        self.mappings.extend(direct.map(|host| (iova, Mapping { host, len, writable })));
        Ok(())
    }

    /// Removes whatever is mapped in the range, splitting mappings that straddle its ends. A keeper, like
    /// VFIO, splits none: all of such a mapping goes.
    pub(crate) fn unmap(&mut self, iova: u64, len: u64) {
        while let Some((iova, len)) = self.keeper.as_ref().and_then(|keeper| keeper.release(iova, len)) {
            self.forget(iova, len);
        }
        self.forget(iova, len);
    }

    fn forget(&mut self, iova: u64, len: u64) {
        let end = iova.saturating_add(len);
        while let Some((&at, &mapping)) = self.mappings.range(..end).next_back()
            && at + mapping.len as u64 > iova
            && len > 0
        {
            self.mappings.remove(&at);
            if at < iova {
                self.mappings.insert(at, mapping.part(0, (iova - at) as usize));
            }
            if at + mapping.len as u64 > end {
                self.mappings.insert(end, mapping.part((end - at) as usize, mapping.len));
            }
        }
        self.epoch = new_epoch();
    }

    pub(crate) fn set_bus_master(&mut self, enabled: bool) {
        self.bus_master = enabled;
        self.epoch = new_epoch();
    }

    pub(crate) fn mappings(&self) -> usize {
        self.keeper.as_ref().map_or(self.mappings.len(), |keeper| keeper.census().0)
    }

    pub(crate) fn unpinned(&self) -> u64 {
        self.keeper.as_ref().map_or(0, |keeper| keeper.census().1)
    }

    pub(crate) fn faults(&self) -> u64 {
        self.faults.get()
    }

    #[cold]
    pub(super) fn fault(&self, iova: Iova, cause: Cause) -> DmaFault {
        self.count(DmaFault::new(iova, cause))
    }

    fn count(&self, fault: DmaFault) -> DmaFault {
        // With bus mastering off the function asks for nothing, so no IOMMU sees a fault.
        self.faults.set(self.faults.get() + u64::from(self.bus_master));
        fault
    }

    /// As much of the range as one mapping holds.
    fn find(&self, iova: Iova, len: u64) -> Option<Mapping> {
        let (&at, mapping) = self.mappings.range(..=iova.0).next_back().filter(|_| self.bus_master)?;
        let start = usize::try_from(iova.0 - at).ok().filter(|&start| start < mapping.len)?;
        Some(mapping.part(start, start + len.min((mapping.len - start) as u64) as usize))
    }

    /// Translates as much of the range as one mapping holds, for use with [`recall`](Self::recall).
    pub(super) fn remember(&self, iova: Iova, len: u64) -> Translation {
        self.find(iova, len).map_or(Translation::NONE, |mapping| Translation { mapping, epoch: self.epoch })
    }

    /// A window into a remembered translation, if that is still good and holds all of it.
    #[inline(always)]
    pub(super) fn recall(
        &self,
        known: Translation,
        offset: u64,
        len: usize,
        write: bool,
    ) -> Option<Window<'_>> {
        let Mapping { host, len: mapped, writable } = known.mapping;
        let fits = (mapped as u64).checked_sub(offset).is_some_and(|room| len as u64 <= room);
        (known.epoch == self.epoch && fits && (writable || !write)).then(|| Window {
            host: host.wrapping_add(offset as usize),
            len,
            _iommu: std::marker::PhantomData,
        })
    }

    /// A window onto the start of the range, if a pointer leads there. It is shorter than `len` if the mapping ends
    /// first.
    pub(super) fn window(&self, iova: Iova, len: usize, write: bool) -> Option<Window<'_>> {
        let known = self.remember(iova, len as u64);
        self.recall(known, 0, known.mapping.len, write)
    }

    /// Does as much of a transfer as one mapping holds, and says how many bytes that was.
    pub(super) fn transfer(&self, iova: Iova, mut transfer: Transfer<'_>) -> Result<usize, DmaFault> {
        if let Some(window) = self.window(iova, transfer.len(), transfer.is_write()) {
            match transfer.first(window.len) {
                Transfer::Read(into) => window.read(into),
                Transfer::Write(from) => window.write(from),
            }
            return Ok(window.len);
        }
        let fault = match &self.keeper {
            _ if !self.bus_master => DmaFault::new(iova, Cause::NoBusMaster),
            Some(keeper) => {
                return keeper.transfer(iova, transfer, self.serving).map_err(|fault| self.count(fault));
            }
            None if self.find(iova, 1).is_some() => DmaFault::new(iova, Cause::ReadOnly),
            None => DmaFault::new(iova, Cause::Unmapped),
        };
        Err(self.count(fault))
    }
}
