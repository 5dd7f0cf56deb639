//! One mapping of a strict function: how its pages are held, and the copies to and from them.

#![allow(unsafe_code, reason = "copies to memory that the host has mapped for the device")]

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use super::pins::{Pins, Slot};
use super::second_mapping::SecondMapping;
use super::{CHUNK, by_address, valgrind};
use crate::device::dma::Transfer;
use crate::runtime::unmaps::Watch;

/// Memory is pinned and let go in pieces that end at multiples of this, and the function runs in between.
const PIECE: usize = 16 << 20;

/// The pieces of a range.
pub(super) fn pieces(address: usize, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let end = address + len;
    (address / PIECE..end.div_ceil(PIECE))
        .map(move |index| address.max(index * PIECE)..end.min((index + 1) * PIECE))
}

pub(super) enum Grip {
    /// The IOMMU has a pointer, to a second mapping or to the driver's own pages, and makes the copies itself.
    Mapped { _second: Option<SecondMapping> },
    /// The pinned pieces, by their address. Elsewhere the function follows the process to whatever is there.
    Pieces(BTreeMap<usize, Slot>),
}

pub(super) struct Holding {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) writable: bool,
    pub(super) grip: Grip,
    /// Set if the process may unmap it.
    pub(super) watch: Option<Watch>,
    /// Chunks that a fork has left with the device alone, by their address.
    taken: BTreeMap<usize, Box<[u8; CHUNK]>>,
    /// The process and the device have been seen to disagree, which is explained once.
    pub(super) diverged: bool,
}

impl Holding {
    pub(super) fn new(address: usize, len: usize, writable: bool) -> Self {
        let grip = Grip::Pieces(BTreeMap::new());
        Self { address, len, writable, grip, watch: None, taken: BTreeMap::new(), diverged: false }
    }

    pub(super) fn slots(&mut self) -> Option<&mut BTreeMap<usize, Slot>> {
        if let Grip::Pieces(slots) = &mut self.grip { Some(slots) } else { None }
    }

    fn slot(&self, address: usize) -> Option<Slot> {
        let Grip::Pieces(slots) = &self.grip else { return None };
        slots.get(&self.address.max(address - address % PIECE)).copied()
    }

    /// Whether the process is known to have unmapped any of the range.
    pub(super) fn has_lost(&self, bytes: &Range<usize>) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.has_lost(bytes))
    }

    /// Does a transfer that lies in this holding and in one chunk.
    pub(super) fn transfer(
        &mut self,
        pins: Option<&mut Pins>,
        address: usize,
        transfer: Transfer<'_>,
    ) -> io::Result<()> {
        assert!(self.writable || !transfer.is_write());
        assert!(address >= self.address && address - self.address + transfer.len() <= self.len);
        let within = address % CHUNK..address % CHUNK + transfer.len();
        let written = transfer.is_write().then_some(transfer.len());
        let pin = pins.zip(self.slot(address));
        match (self.taken.get_mut(&(address - within.start)), transfer, pin, &self.watch) {
            (Some(chunk), Transfer::Read(into), ..) => into.copy_from_slice(&chunk[within]),
            (Some(chunk), Transfer::Write(from), ..) => chunk[within].copy_from_slice(from),
            // SAFETY: the host mapped the range, and as writable if this is a write.
            (None, transfer, Some((pins, slot)), _) => unsafe { pins.transfer(slot, address, transfer) }?,
            // SAFETY: as above.
            (None, transfer, None, Some(watch)) => unsafe { watch.transfer(address, transfer) }?,
            // SAFETY: as above.
            (None, transfer, None, None) => unsafe { by_address::transfer(address, transfer) }?,
        }
        if let Some(len) = written {
            valgrind::note_written(address, len);
        }
        Ok(())
    }

    /// Says why the process does not see `bytes` at `address`, where the device has just read or written them.
    /// It says so once, and keeps quiet if the process may merely have written there since.
    pub(super) fn divergence(
        &mut self,
        pins: Option<&mut Pins>,
        address: usize,
        bytes: &[u8],
    ) -> Option<&'static str> {
        let taken = self.taken.contains_key(&(address - address % CHUNK));
        if self.diverged || !(taken || self.slot(address).is_some()) {
            return None;
        }
        let seen = &mut [0; CHUNK][..bytes.len()];
        // SAFETY: it is a read.
        let present = unsafe { by_address::transfer(address, Transfer::Read(seen)) }.is_ok();
        if present && seen == bytes {
            return None;
        }
        self.transfer(pins, address, Transfer::Read(seen)).ok()?;
        self.diverged = seen == bytes;
        self.diverged.then_some(match (taken, present) {
            (true, _) => "a fork took the page from the process, because it was not marked MADV_DONTFORK",
            (false, true) => {
                "the process has other pages there now; it replaced or discarded those that it registered"
            }
            (false, false) => "the process unmapped or protected it while it was still registered",
        })
    }

    /// Leaves the device with its own copy of every page of `part` that is in `ranges`, which are in order.
    pub(super) fn part_from_process(
        &mut self,
        mut pins: Option<&mut Pins>,
        part: Range<usize>,
        ranges: &[Range<usize>],
    ) {
        let (start, end) = (part.start.next_multiple_of(CHUNK), part.end / CHUNK * CHUNK);
        let overlapping = &ranges[ranges.partition_point(|range| range.end <= start)..];
        for range in overlapping.iter().take_while(|range| range.start < end) {
            for address in (range.start.max(start)..range.end.min(end)).step_by(CHUNK) {
                let mut chunk = Box::new([0; CHUNK]);
                if self.transfer(pins.as_deref_mut(), address, Transfer::Read(&mut *chunk)).is_ok() {
                    self.taken.insert(address, chunk);
                }
            }
        }
    }
}
