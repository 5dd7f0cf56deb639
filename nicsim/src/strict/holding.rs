//! One mapping of a strict function: how its pages are held, and the copies to and from them.

#![allow(unsafe_code, reason = "copies to memory that the host has mapped for the device")]

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use super::pins::{Pins, Slot};
use super::second_mapping::SecondMapping;
use super::{CHUNK, by_address, valgrind};
use crate::dma::Transfer;

pub(super) enum Grip {
    /// The IOMMU has a pointer, and makes the copies itself.
    Mapped(SecondMapping),
    Pinned(Slot),
    /// The pages are not held, and the function follows the process to whatever is at the address.
    ByAddress,
}

pub(super) struct Holding {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) writable: bool,
    pub(super) grip: Grip,
    /// Chunks that a fork has left with the device alone, by their address.
    taken: BTreeMap<usize, Box<[u8; CHUNK]>>,
    /// The process and the device have been seen to disagree, which is explained once.
    diverged: bool,
}

impl Holding {
    pub(super) fn new(address: usize, len: usize, writable: bool, grip: Grip) -> Self {
        Self { address, len, writable, grip, taken: BTreeMap::new(), diverged: false }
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
        match (self.taken.get_mut(&(address - within.start)), transfer, &self.grip, pins) {
            (Some(chunk), Transfer::Read(into), ..) => into.copy_from_slice(&chunk[within]),
            (Some(chunk), Transfer::Write(from), ..) => chunk[within].copy_from_slice(from),
            (None, transfer, Grip::Pinned(slot), Some(pins)) => {
                // SAFETY: the host mapped the range, and as writable if this is a write.
                unsafe { pins.transfer(slot, address, transfer) }?
            }
            // SAFETY: as above.
            (None, transfer, ..) => unsafe { by_address::transfer(address, transfer) }?,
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
        if self.diverged || !(taken || matches!(self.grip, Grip::Pinned(_))) {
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

    /// Leaves the device with its own copy of every page in `ranges`, which are in order.
    pub(super) fn part_from_process(&mut self, mut pins: Option<&mut Pins>, ranges: &[Range<usize>]) {
        let (start, end) = (self.address.next_multiple_of(CHUNK), (self.address + self.len) / CHUNK * CHUNK);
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
