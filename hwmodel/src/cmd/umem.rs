//! Commands for user memory (UMEM): a list of pages that queues and doorbell records then name by number.

use super::CommandOut;

constants! {
    /// In the low bits of a page's address: the device may read it.
    pub const MTT_READ: u64 = 1 << 0 => Linux "MLX5_MTT_PERM_READ";
    /// In the low bits of a page's address: the device may write it.
    pub const MTT_WRITE: u64 = 1 << 1 => Linux "MLX5_MTT_PERM_WRITE";
}

layout! {
    /// A range of memory. Its page size is relative to 4 KiB, and its offset into the first page is in bytes.
    pub struct Umem[0x20] = Ifc "umem" {
        ats: bool = 0x80, 1;
        log_page_size: u8 = 0x9b, 5;
        page_offset: u32 = 0xa0, 32;
        num_of_mtt: u64 = 0xc0, 64;
    }

    /// Makes a UMEM of the pages that follow.
    pub struct CreateUmemIn[0x30] = Ifc "create_umem_in" {
        umem: Umem = 0x80, 256;
    }

    /// The answer to [`CreateUmemIn`].
    pub struct CreateUmemOut[0x10] = Ifc "create_umem_out" {
        umem_id: u32 = 0x48, 24;
    }

    /// Frees a UMEM.
    pub struct DestroyUmemIn[0x10] = Ifc "destroy_umem_in" {
        umem_id: u32 = 0x48, 24;
    }
}

commands! {
    CREATE_UMEM: CreateUmemIn => CreateUmemOut,
    DESTROY_UMEM: DestroyUmemIn => CommandOut,
}
