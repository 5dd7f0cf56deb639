//! PCI config space: a PCI Express endpoint with one 64-bit BAR, MSI-X and function-level reset.

use hwmodel::pci::{
    COMMAND, COMMAND_MASTER, COMMAND_MEMORY, DEVICE_CONNECTX5, DEVICE_CONNECTX5_VF, VENDOR_MELLANOX,
};

use super::BAR_BYTES;
use crate::device::DeviceOptions;
use crate::port::LinkLayer;

/// Bytes of config space.
pub const CONFIG_BYTES: usize = 4096;
/// MSI-X vectors.
pub const INTERRUPT_VECTORS: u16 = 32;
/// Where in the BAR the MSI-X table and its pending bits are. The host emulates both.
const MSIX_TABLE: u32 = 0x2000;
const MSIX_PENDING: u32 = 0x3000;

const EXPRESS: usize = 0x60;
const MSIX: usize = 0x9c;
/// A PF's gateway to its internal address spaces. The model has the gateway's lock, and no space.
const GATEWAY: usize = 0xc0;
/// The high byte of the device control register, and the bit in it that starts a reset.
const RESET_BYTE: usize = EXPRESS + 9;
const RESET_BIT: u8 = 0x80;

/// Whether a write asks for a function-level reset.
pub(crate) fn starts_reset(offset: u64, data: &[u8]) -> bool {
    let byte = (RESET_BYTE as u64).checked_sub(offset).and_then(|index| data.get(index as usize));
    byte.is_some_and(|byte| byte & RESET_BIT != 0)
}

pub(in crate::device) struct ConfigSpace {
    bytes: [u8; 256],
    writable: [u8; 256],
}

impl ConfigSpace {
    pub(in crate::device) fn new(options: &DeviceOptions) -> Self {
        let device = u32::from(if options.physical { DEVICE_CONNECTX5 } else { DEVICE_CONNECTX5_VF });
        let class = if options.link_layer == LinkLayer::InfiniBand { 0x02_07_00 } else { 0x02_00_00 };
        let gateway = if options.physical { GATEWAY as u32 } else { 0 };
        // Offset, value, and the bits that a write can change.
        let words: [(usize, u32, u32); _] = [
            (0x00, device << 16 | u32::from(VENDOR_MELLANOX), 0),
            (0x04, 0x0010_0000, 0x0546), // Has capabilities. Memory, bus master, parity, SERR, INTx off.
            (0x08, class << 8, 0),
            (0x0c, 0, 0xff),                      // Cache line size.
            (0x10, 0xc, !(BAR_BYTES as u32 - 1)), // 64-bit and prefetchable.
            (0x14, 0, u32::MAX),
            (0x2c, 0x0001_0000 | u32::from(VENDOR_MELLANOX), 0),
            (0x34, EXPRESS as u32, 0),
            (0x3c, 0, 0xff),
            (EXPRESS, 0x0002_0010 | (MSIX as u32) << 8, 0), // Version 2 endpoint.
            (EXPRESS + 0x04, 0x1000_8022, 0), // Reset, role-based errors, extended tags, 512 bytes.
            (EXPRESS + 0x08, 0x2810, 0x7fff), // Device control.
            (EXPRESS + 0x0c, 0x0103, 0),      // Can do 16 lanes at 8 GT/s,
            (EXPRESS + 0x10, 0x0103_0000, 0x00cb), // and does.
            (EXPRESS + 0x28, 0, 0xffff),      // Device control 2.
            (EXPRESS + 0x2c, 0x0e, 0),        // Link speeds.
            (MSIX, u32::from(INTERRUPT_VECTORS - 1) << 16 | gateway << 8 | 0x11, 0xc000_0000),
            (MSIX + 4, MSIX_TABLE, 0),
            (MSIX + 8, MSIX_PENDING, 0),
            (GATEWAY, 0x0018_0009, 0),     // Vendor-specific, and 24 bytes long.
            (GATEWAY + 0x04, 0, 0xffff),   // The chosen space. Its status stays zero.
            (GATEWAY + 0x08, 1, 0),        // The ticket,
            (GATEWAY + 0x0c, 0, u32::MAX), // and the lock that takes it.
        ];
        let mut space = Self { bytes: [0; _], writable: [0; _] };
        for (at, value, writable) in words {
            space.bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
            space.writable[at..at + 4].copy_from_slice(&writable.to_le_bytes());
        }
        space
    }

    /// Extended config space reads as zero, which means that it has no capabilities.
    pub(in crate::device) fn read(&self, offset: u64, into: &mut [u8]) {
        let stored =
            self.bytes.iter().skip(offset.try_into().unwrap_or(usize::MAX)).chain(std::iter::repeat(&0));
        into.iter_mut().zip(stored).for_each(|(byte, stored)| *byte = *stored);
    }

    pub(in crate::device) fn write(&mut self, offset: u64, data: &[u8]) {
        for (at, &byte) in (offset.try_into().unwrap_or(usize::MAX)..self.bytes.len()).zip(data) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
        }
    }

    #[inline(always)]
    pub(in crate::device) fn decodes_memory(&self) -> bool {
        u16::from(self.bytes[COMMAND as usize]) & COMMAND_MEMORY != 0
    }

    pub(in crate::device) fn bus_master(&self) -> bool {
        u16::from(self.bytes[COMMAND as usize]) & COMMAND_MASTER != 0
    }
}
