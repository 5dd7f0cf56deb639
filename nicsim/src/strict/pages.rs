//! Every mapping of a strict function: the limits on making one, and what is found when it is used.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use hwmodel::{Iova, Qpn};

use super::holding::{Grip, Holding};
use super::pins::{Pins, Slot};
use super::second_mapping::SecondMapping;
use super::{CHUNK, Strictness, by_address, fork, lock, procfs};
use crate::Error;
use crate::dma::{Cause, DmaFault, Keeper, Transfer};

/// Released mappings that are remembered, so that a late access can be told whose it was.
const REMEMBERED: usize = 256;
/// The end of a write lands after the rest, as programs that poll a buffer's last word expect.
const TAIL: usize = 8;

#[derive(Clone)]
pub(crate) struct Pages(Arc<Mutex<Ledger>>);

#[derive(Default)]
pub(super) struct Ledger {
    strictness: Strictness,
    held: BTreeMap<u64, Holding>,
    held_bytes: u64,
    /// The IOVA, address and length of each, newest first.
    released: VecDeque<(u64, usize, usize)>,
    /// Made for the first mapping that needs it.
    pins: Option<Pins>,
    unpinned: u64,
    findings: Vec<String>,
}

impl Pages {
    pub(crate) fn new(strictness: Strictness) -> Self {
        let ledger = Arc::new(Mutex::new(Ledger { strictness, ..Ledger::default() }));
        fork::enrol(&ledger);
        Self(ledger)
    }

    /// What has been noticed since the last call and was no fault, one line each.
    pub(crate) fn take_findings(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.0).findings)
    }

    /// Like `take_findings`, with the totals of a function that is closing.
    pub(crate) fn last_findings(&self) -> Vec<String> {
        let unpinned = lock(&self.0).unpinned;
        let total = (unpinned > 1).then(|| format!("in all, {unpinned} regions could not be pinned"));
        self.take_findings().into_iter().chain(total).collect()
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").finish_non_exhaustive()
    }
}

impl Keeper for Pages {
    fn hold(&self, iova: u64, host: *mut u8, len: usize, writable: bool) -> Result<Option<*mut u8>, Error> {
        let _no_fork = fork::hold_off();
        let held = lock(&self.0).hold(iova, host, len, writable);
        held.map_err(|source| Error::System { action: format!("map {len} bytes at IOVA {iova:#x}"), source })
    }

    fn release(&self, iova: u64, len: u64) -> Option<(u64, u64)> {
        let ledger = &mut *lock(&self.0);
        let iova = ledger.overlapping(iova, len)?;
        let Holding { address, len, grip, .. } = ledger.held.remove(&iova)?;
        if let (Grip::Pinned(slot), Some(pins)) = (grip, &mut ledger.pins) {
            pins.unpin(slot);
        }
        ledger.held_bytes -= len as u64;
        ledger.released.truncate(REMEMBERED - 1);
        ledger.released.push_front((iova, address, len));
        Some((iova, len as u64))
    }

    fn transfer(&self, iova: Iova, mut transfer: Transfer<'_>, qpn: Qpn) -> Result<usize, DmaFault> {
        let ledger = &mut *lock(&self.0);
        let found = ledger.held.range_mut(..=iova.0).next_back();
        let Some((start, holding)) = found.filter(|(start, holding)| iova.0 - **start < holding.len as u64)
        else {
            return Err(ledger.miss(iova));
        };
        let (region, region_len, offset) = (holding.address, holding.len, (iova.0 - start) as usize);
        let fault = |cause| DmaFault::new(iova, cause).in_region(region, region_len);
        let (address, is_write) = (region + offset, transfer.is_write());
        if is_write && !holding.writable {
            return Err(fault(Cause::ReadOnly));
        }
        let wanted = if is_write && transfer.len() > TAIL { transfer.len() - TAIL } else { transfer.len() };
        let len = wanted.min(region_len - offset).min(CHUNK - address % CHUNK);
        holding
            .transfer(ledger.pins.as_mut(), address, transfer.first(len))
            .map_err(|_| fault(Cause::Gone))?;

        let (verb, bytes) = match transfer.first(len) {
            Transfer::Read(bytes) => ("read", &*bytes),
            Transfer::Write(bytes) => ("wrote", bytes),
        };
        if let Some(why) = holding.divergence(ledger.pins.as_mut(), address, bytes) {
            let kib = region_len.div_ceil(1024);
            ledger.findings.push(format!(
                "QP {qpn}: {verb} bytes that the process does not see at {address:#x}, in the region of {kib} KiB \
                 at {region:#x}: {why}"
            ));
        }
        Ok(len)
    }

    fn census(&self) -> (usize, u64) {
        let ledger = lock(&self.0);
        (ledger.held.len(), ledger.unpinned)
    }
}

impl Ledger {
    /// The IOVA of a mapping that overlaps the range.
    fn overlapping(&self, iova: u64, len: u64) -> Option<u64> {
        let (&start, holding) = self.held.range(..iova.saturating_add(len)).next_back()?;
        (len > 0 && start + holding.len as u64 > iova).then_some(start)
    }

    /// The error number with which VFIO would refuse a mapping.
    fn objection(&self, iova: u64, address: usize, len: u64) -> Option<i32> {
        let inside = |range: &std::ops::RangeInclusive<u64>| {
            range.contains(&iova) && range.contains(&(iova + len - 1))
        };
        let limits = &self.strictness;
        if self.overlapping(iova, len).is_some() {
            Some(libc::EEXIST)
        } else if self.held.len() as u64 >= limits.mapping_limit() {
            Some(libc::ENOSPC)
        } else if address.checked_add(len as usize).is_none()
            || limits.iova_window().is_some_and(|window| !window.iter().any(inside))
        {
            Some(libc::EINVAL)
        } else {
            limits
                .locked_memory
                .filter(|&limit| self.held_bytes.saturating_add(len) > limit)
                .map(|_| libc::ENOMEM)
        }
    }

    fn hold(&mut self, iova: u64, host: *mut u8, len: usize, writable: bool) -> io::Result<Option<*mut u8>> {
        let address = host.expose_provenance();
        if let Some(number) = self.objection(iova, address, len as u64) {
            return Err(io::Error::from_raw_os_error(number));
        }
        let grip = match SecondMapping::of(host, len, writable) {
            Some(second) => Grip::Mapped(second),
            None => match self.pin(address, len) {
                Ok(slot) => Grip::Pinned(slot),
                Err(why) => {
                    by_address::fault_in(address, len, writable)?;
                    self.note_unpinned(address, len, &why);
                    Grip::ByAddress
                }
            },
        };
        let pointer = if let Grip::Mapped(second) = &grip { Some(second.as_ptr()) } else { None };
        self.held.insert(iova, Holding::new(address, len, writable, grip));
        self.held_bytes += len as u64;
        Ok(pointer)
    }

    fn pin(&mut self, address: usize, len: usize) -> io::Result<Slot> {
        let pins = self.pins.take().map_or_else(Pins::new, Ok)?;
        self.pins.insert(pins).pin(address, len)
    }

    fn note_unpinned(&mut self, address: usize, len: usize, error: &io::Error) {
        self.unpinned += 1;
        if self.unpinned == 1 {
            let why = match error.raw_os_error() {
                Some(libc::ENOMEM) => "this user's processes have used up `ulimit -l`".into(),
                _ if self.pins.is_none() => {
                    format!("io_uring is blocked, or older than Linux 5.19 ({error})")
                }
                Some(libc::EFAULT) => {
                    "io_uring takes no read-only memory, disk file or range over 1 GiB".into()
                }
                _ => error.to_string(),
            };
            self.findings.push(format!(
                "cannot pin the region of {} KiB at {address:#x}: {why}. It is reached by address, so stale pages \
                 in it go unnoticed; more such regions are only counted",
                len.div_ceil(1024)
            ));
        }
    }

    fn miss(&self, iova: Iova) -> DmaFault {
        match self.released.iter().find(|&&(start, _, len)| iova.0.wrapping_sub(start) < len as u64) {
            Some(&(_, address, len)) => DmaFault::new(iova, Cause::Released).in_region(address, len),
            None => DmaFault::new(iova, Cause::Unmapped),
        }
    }

    /// Does to the mappings what the fork that is about to happen would, and lists what its child must close.
    pub(super) fn before_fork(&mut self) -> impl Iterator<Item = RawFd> {
        let private = |holding: &Holding| !matches!(holding.grip, Grip::Mapped(_));
        if self.strictness.legacy_kernel && self.held.values().any(private) {
            let ranges = procfs::copied_on_write();
            for holding in self.held.values_mut().filter(|holding| private(holding)) {
                holding.part_from_process(self.pins.as_mut(), &ranges);
            }
        }
        self.pins.iter().flat_map(Pins::descriptors)
    }
}
