//! Memory for DMA, between two fences. In this process's mapping any access to a fence faults. A server that maps the
//! file for itself finds guard bytes there.
#![allow(unsafe_code, reason = "maps memory for a function")]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use hwmodel::PAGE_SIZE;
use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MprotectFlags, mprotect};

use crate::input::Input;

/// The IOVA of the first byte after the first fence.
pub const BASE: u64 = 1 << 32;
pub const BYTES: usize = 64 * PAGE_SIZE;
pub const GUARD: u8 = 0xa5;

pub fn fence_bytes() -> usize {
    rustix::param::page_size()
}

pub fn memory_file(len: usize) -> File {
    let file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len as u64).unwrap();
    file
}

pub struct Memory {
    pub file: File,
    map: MmapRaw,
}

impl Memory {
    fn fences() -> [usize; 2] {
        [0, fence_bytes() + BYTES]
    }

    pub fn new() -> Self {
        let file = memory_file(BYTES + 2 * fence_bytes());
        let map = MmapRaw::map_raw(&file).unwrap();
        for fence in Self::fences() {
            file.write_all_at(&vec![GUARD; fence_bytes()], fence as u64).unwrap();
            // SAFETY: the page is part of the mapping, and nothing refers to it.
            unsafe { mprotect(map.as_mut_ptr().add(fence).cast(), fence_bytes(), MprotectFlags::empty()) }
                .unwrap();
        }
        Self { file, map }
    }

    fn pointer(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at + len <= BYTES);
        self.map.as_mut_ptr().wrapping_add(fence_bytes() + at)
    }

    /// Gives `map` the IOVA, address and length. What it maps them for must be dropped first.
    pub fn lend<E: std::fmt::Debug>(&self, map: impl FnOnce(u64, *mut u8, usize) -> Result<(), E>) {
        map(BASE, self.pointer(0, BYTES), BYTES).unwrap();
    }

    pub fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: `pointer` checks the range, and no reference into the mapping exists.
        unsafe { self.pointer(at, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    pub fn read(&self, at: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: as in `write`.
        unsafe { self.pointer(at, len).copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
        bytes
    }

    pub fn fill(&self, range: Range<usize>, byte: u8) {
        self.write(range.start, &vec![byte; range.len()]);
    }

    #[track_caller]
    pub fn assert_filled(&self, range: Range<usize>, byte: u8) {
        assert!(
            self.read(range.start, range.len()) == vec![byte; range.len()],
            "a write strayed into {range:#x?}"
        );
    }

    pub fn check_fences(&self) {
        let mut found = vec![0; fence_bytes()];
        for fence in Self::fences() {
            self.file.read_exact_at(&mut found, fence as u64).unwrap();
            assert!(found == vec![GUARD; fence_bytes()], "a write strayed out of the DMA mapping");
        }
    }
}

/// Shows a read that strayed, by the guard bytes in a frame.
pub struct LeakDetector {
    /// The input holds the guard byte, and so could have put it there itself.
    blind: bool,
}

impl LeakDetector {
    pub fn new(input: &Input) -> Self {
        Self { blind: input.contains(GUARD) }
    }

    pub fn check(&self, frame: &[u8]) {
        assert!(self.blind || !frame.as_rchunks().1.contains(&[GUARD; 4]), "a read strayed outside its key");
    }
}
