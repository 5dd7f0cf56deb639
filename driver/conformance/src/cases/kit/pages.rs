//! Memory of each kind that an application might lend.
#![allow(unsafe_code, reason = "mappings")]

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, ptr, slice};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_HUGE_2MB, MAP_HUGETLB, MAP_PRIVATE, PROT_READ, PROT_WRITE};

use super::procfs::free_huge_pages;
use crate::memory::pattern;
use crate::verdict::{Checked, skip_unless};

/// The size of most cases' buffers: whole pages, of any size that a host's small pages have.
pub const LEN: usize = 64 << 10;
pub const HUGE_PAGE: usize = 2 << 20;
pub const READ_WRITE: i32 = PROT_READ | PROT_WRITE;
pub const PRIVATE: i32 = MAP_PRIVATE | MAP_ANONYMOUS;
pub const HUGE: i32 = PRIVATE | MAP_HUGETLB | MAP_HUGE_2MB;

pub fn page_size() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The result of a system call, unless that is -1.
#[track_caller]
pub fn succeeds(call: &str, result: isize) -> Checked<usize> {
    ensure!(result != -1, "{call} failed: {}", io::Error::last_os_error());
    Ok(result.cast_unsigned())
}

/// Writes the pattern that `seed` gives, and returns a copy.
pub fn fill(memory: &mut [u8], seed: usize) -> Vec<u8> {
    let bytes = pattern(seed, memory.len());
    memory.copy_from_slice(&bytes);
    bytes
}

/// Whole pages of a static. There is one such buffer.
pub fn static_buffer() -> &'static mut [u8] {
    static mut BYTES: [u8; 2 * LEN] = [0; _];
    static TAKEN: AtomicBool = AtomicBool::new(false);
    assert!(!TAKEN.swap(true, Ordering::Relaxed));
    let start = (&raw mut BYTES).cast::<u8>();
    // SAFETY: the range lies in the static, and is handed out once.
    unsafe { slice::from_raw_parts_mut(start.add(start.align_offset(LEN)), LEN) }
}

pub fn need_huge_pages(count: usize) -> Checked {
    let why =
        format!("it needs {count} free huge pages of 2 MiB; reserve them with `sysctl vm.nr_hugepages`");
    skip_unless(free_huge_pages() >= count, &why)
}

/// A mapping, which goes on drop.
pub struct Pages {
    start: *mut u8,
    len: usize,
}

impl Pages {
    /// Private anonymous memory, in small pages.
    #[track_caller]
    pub fn private(len: usize) -> Checked<Self> {
        let pages = Self::anonymous(len, PRIVATE)?;
        // SAFETY: the advice changes no contents.
        unsafe { libc::madvise(pages.start.cast(), len, libc::MADV_NOHUGEPAGE) };
        Ok(pages)
    }

    #[track_caller]
    pub fn anonymous(len: usize, flags: i32) -> Checked<Self> {
        Self::map(ptr::null_mut(), len, READ_WRITE, flags, -1)
    }

    /// `mmap`, but never over what is there. Only memory with `PROT_WRITE` may be written.
    #[track_caller]
    pub fn map(hint: *mut u8, len: usize, rights: i32, flags: i32, file: RawFd) -> Checked<Self> {
        // SAFETY: without MAP_FIXED the call replaces nothing.
        let start = unsafe { libc::mmap(hint.cast(), len, rights, flags & !MAP_FIXED, file, 0) };
        succeeds("mmap", start as isize)?;
        Ok(Self { start: start.cast(), len })
    }
}

/// Puts new zeroed pages in the place of `memory`, which is whole pages.
#[track_caller]
pub fn replace(memory: &mut [u8], flags: i32) -> Checked {
    // SAFETY: the caller has the range to itself, and it stays readable and writable.
    let start =
        unsafe { libc::mmap(memory.as_mut_ptr().cast(), memory.len(), READ_WRITE, flags | MAP_FIXED, -1, 0) };
    succeeds("mmap", start as isize).map(drop)
}

/// Like [`replace`], but unmaps the old pages first.
#[track_caller]
pub fn unmap_and_map(memory: &mut [u8], flags: i32) -> Checked {
    // SAFETY: the range is mapped again before it is touched.
    succeeds("munmap", unsafe { libc::munmap(memory.as_mut_ptr().cast(), memory.len()) } as isize)?;
    refill(memory, flags)
}

/// Maps pages where `memory` has just been unmapped.
#[track_caller]
pub fn refill(memory: &mut [u8], flags: i32) -> Checked {
    let pages = Pages::map(memory.as_mut_ptr(), memory.len(), READ_WRITE, flags, -1)?;
    ensure!(pages.start == memory.as_mut_ptr(), "another thread took the address meanwhile");
    std::mem::forget(pages);
    Ok(())
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is this value's own.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this value's own.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}
