//! The function's identity, and the parts of PCI config space that a driver uses.

/// Mellanox, now NVIDIA.
pub const VENDOR_MELLANOX: u16 = 0x15b3;
/// A ConnectX-5 physical function.
pub const DEVICE_CONNECTX5: u16 = 0x1017;
/// A ConnectX-5 virtual function.
pub const DEVICE_CONNECTX5_VF: u16 = 0x1018;

/// Offset of the little-endian vendor id.
pub const VENDOR_ID: u64 = 0x00;
/// Offset of the little-endian device id.
pub const DEVICE_ID: u64 = 0x02;
/// Offset of the little-endian command register.
pub const COMMAND: u64 = 0x04;
/// Command register: the BAR answers.
pub const COMMAND_MEMORY: u16 = 0x2;
/// Command register: the function may do DMA and raise interrupts.
pub const COMMAND_MASTER: u16 = 0x4;
