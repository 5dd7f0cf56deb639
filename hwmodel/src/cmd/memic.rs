//! Commands for memory on the card (MEMIC). Its addresses are offsets in the BAR.

use super::CommandOut;

constants! {
    /// Logarithm of the unit in which device memory is allocated and aligned.
    pub const LOG_MEMIC_UNIT: u8 = 6 => Unconfirmed "Linux's mlx5_ib.h";
}

layout! {
    /// Allocates device memory somewhere in a range.
    pub struct AllocMemicIn[0x20] = Ifc "alloc_memic_in" {
        /// Relative to the unit.
        log_memic_addr_alignment: u8 = 0x78, 8;
        range_start_addr: u64 = 0x80, 64;
        range_size: u32 = 0xc0, 32;
        memic_size: u32 = 0xe0, 32;
    }

    /// The answer to [`AllocMemicIn`].
    pub struct AllocMemicOut[0x10] = Ifc "alloc_memic_out" {
        memic_start_addr: u64 = 0x40, 64;
    }

    /// Frees device memory.
    pub struct DeallocMemicIn[0x20] = Ifc "dealloc_memic_in" {
        memic_start_addr: u64 = 0x80, 64;
        memic_size: u32 = 0xc0, 32;
    }
}

commands! {
    ALLOC_MEMIC: AllocMemicIn => AllocMemicOut,
    DEALLOC_MEMIC: DeallocMemicIn => CommandOut,
}
