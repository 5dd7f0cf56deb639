//! The function's identity, and the parts of PCI config space that a driver uses.

constants! {
    /// Mellanox, now NVIDIA.
    pub const VENDOR_MELLANOX: u16 = 0x15b3 => Linux "PCI_VENDOR_ID_MELLANOX";
    /// A ConnectX-5 physical function.
    pub const DEVICE_CONNECTX5: u16 = 0x1017 => Unconfirmed "Linux's mlx5 main.c";
    /// A ConnectX-5 virtual function.
    pub const DEVICE_CONNECTX5_VF: u16 = 0x1018 => Unconfirmed "Linux's mlx5 main.c";

    /// Offset of the little-endian vendor id.
    pub const VENDOR_ID: u64 = 0x00 => Linux "PCI_VENDOR_ID";
    /// Offset of the little-endian device id.
    pub const DEVICE_ID: u64 = 0x02 => Linux "PCI_DEVICE_ID";
    /// Offset of the little-endian command register.
    pub const COMMAND: u64 = 0x04 => Linux "PCI_COMMAND";
    /// Command register: the BAR answers.
    pub const COMMAND_MEMORY: u16 = 0x2 => Linux "PCI_COMMAND_MEMORY";
    /// Command register: the function may do DMA and raise interrupts.
    pub const COMMAND_MASTER: u16 = 0x4 => Linux "PCI_COMMAND_MASTER";
}
