//! The bus to a PCI function that Linux's vfio-pci holds.

#![expect(unsafe_code, reason = "system calls and MMIO")]

mod bar;
mod claim;
mod iommu;

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bar::Bar;
pub(super) use bar::Register64;
use claim::Claim;
use hwmodel::Iova;
use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX;

use super::{Bus, Doorbell, Progress};
use crate::error::{Error, Result};
use crate::host::{Host, PciAddress};
use crate::sys::{CloseOnFork, EventFd, ProcessLocal};

/// A function taken through VFIO. The kernel resets it on the way in and on the way out.
pub(super) struct VfioBus {
    // The mapping holds the device open, so it goes first.
    bar: Arc<ProcessLocal<Bar>>,
    claim: CloseOnFork<Claim>,
    iova_ranges: Vec<RangeInclusive<u64>>,
}

impl VfioBus {
    pub(super) fn open(address: PciAddress) -> Result<Self> {
        let host = Host::system();
        let claim = CloseOnFork::open(|| Claim::take(&host, address), Claim::descriptors)?;
        let iova_ranges = iommu::iova_ranges(claim.container()).map_err(Error::system("query the IOMMU"))?;
        // VFIO does not leave these out, but a switch sends them to a peer device before they reach the IOMMU.
        let iova_ranges = super::iova::without(iova_ranges, &host.pci_windows());
        let bar = Bar::map(claim.device()).map_err(Error::system("map the function's registers"))?;
        Ok(Self { bar: Arc::new(ProcessLocal::new(bar)), claim, iova_ranges })
    }
}

impl Drop for VfioBus {
    fn drop(&mut self) {
        if self.claim.is_local() && self.command_register().is_none() {
            self.claim.close_in_background();
        }
    }
}

impl Bus for VfioBus {
    fn config_read(&self, offset: u64) -> u16 {
        // A failed read leaves the buffer as it was.
        let mut bytes = [0xff; 2];
        self.claim.device().region_read(VFIO_PCI_CONFIG_REGION_INDEX, &mut bytes, offset);
        u16::from_le_bytes(bytes)
    }

    fn config_write(&self, offset: u64, value: u16) {
        self.claim.device().region_write(VFIO_PCI_CONFIG_REGION_INDEX, &value.to_le_bytes(), offset);
    }

    fn bar_len(&self) -> u64 {
        self.bar.len()
    }

    fn bar_read(&self, offset: u64) -> u32 {
        self.bar.read(offset)
    }

    fn bar_write(&self, offset: u64, value: u32) {
        self.bar.write(offset, value);
    }

    fn doorbell(&self, offset: u64) -> Doorbell {
        Doorbell::Mmio(Register64::new(self.bar.clone(), offset))
    }

    fn progress(&self) -> Progress {
        Progress::default()
    }

    fn iova_ranges(&self) -> Vec<RangeInclusive<u64>> {
        self.iova_ranges.clone()
    }

    unsafe fn dma_map(&self, iova: Iova, host: *mut u8, len: usize, writable: bool) -> io::Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { iommu::map(self.claim.container(), iova, host, len, writable) }
    }

    fn dma_unmap(&self, iova: Iova, len: usize) -> io::Result<()> {
        self.claim.container().vfio_dma_unmap(iova.0, len).map_err(io::Error::other)
    }

    fn set_interrupts(&self, vectors: &[&EventFd]) -> io::Result<()> {
        self.claim
            .device()
            .enable_msix(vectors.iter().map(|vector| vector.inner()).collect())
            .map_err(io::Error::other)
    }

    fn reset(&self) {
        self.claim.device().reset();
    }
}
