//! BAR0, mapped into the process.

use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use vfio_bindings::bindings::vfio::VFIO_PCI_BAR0_REGION_INDEX;
use vfio_ioctls::VfioDevice;
use volatile_register::{RO, WO};

use crate::sys::ProcessLocal;

/// The function's registers. Touching them while its memory space is off raises SIGBUS.
pub(super) struct Bar(MmapRaw);

impl Bar {
    pub(super) fn map(device: &VfioDevice) -> io::Result<Self> {
        let len = device.get_region_size(VFIO_PCI_BAR0_REGION_INDEX).try_into().map_err(io::Error::other)?;
        let offset = device.get_region_offset(VFIO_PCI_BAR0_REGION_INDEX);
        let mapping = MmapOptions::new().offset(offset).len(len).map_raw(device.as_raw_fd())?;
        mapping.advise(Advice::DontFork)?;
        Ok(Self(mapping))
    }

    pub(super) fn len(&self) -> u64 {
        self.0.len() as u64
    }

    pub(super) fn read(&self, offset: u64) -> u32 {
        // SAFETY: `register` gives an aligned place inside the mapping, which `self` keeps.
        u32::from_be(unsafe { self.register::<RO<u32>>(offset).as_ref() }.read())
    }

    pub(super) fn write(&self, offset: u64, value: u32) {
        // SAFETY: as in `read`. Whatever DMA the write starts, the IOMMU confines to mapped memory.
        unsafe { self.register::<WO<u32>>(offset).as_ref().write(value.to_be()) }
    }

    fn register<R>(&self, offset: u64) -> NonNull<R> {
        let size = size_of::<R>() as u64;
        assert!(
            offset.is_multiple_of(size) && offset / size < self.len() / size,
            "no register at {offset:#x}"
        );
        NonNull::new(self.0.as_mut_ptr().wrapping_add(offset as usize).cast())
            .expect("a mapping is not at null")
    }
}

/// A write-only register that takes 8 bytes in one store.
pub(crate) struct Register64 {
    register: NonNull<WO<u64>>,
    _bar: Arc<ProcessLocal<Bar>>,
}

// SAFETY: the pointer is into a mapping that `_bar` keeps, and any thread may store to a register.
unsafe impl Send for Register64 {}
// SAFETY: as above; each store is a single access.
unsafe impl Sync for Register64 {}

const _: () = assert!(usize::BITS == 64, "a doorbell needs a 64-bit store");

impl Register64 {
    pub(super) fn new(bar: Arc<ProcessLocal<Bar>>, offset: u64) -> Self {
        Self { register: bar.register(offset), _bar: bar }
    }

    #[inline(always)]
    pub(crate) fn store(&self, bytes: [u8; 8]) {
        // SAFETY: as in `Bar::write`.
        unsafe { self.register.as_ref().write(u64::from_ne_bytes(bytes)) }
    }
}
