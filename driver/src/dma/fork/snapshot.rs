//! Does for one fork what an old kernel does not: leaves pinned pages with the parent, and copies them for the child.

#![expect(unsafe_code, reason = "copies pages, and maps the copies in a forked child")]

use std::io;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};

use super::smaps::{Vma, copy_on_write_areas};
use crate::dma::counts::RangeCounts;
use crate::dma::registry::Registry;
use crate::sys::memory::{Advice, advise, host_page_size};

/// Whole pages of one mapping.
#[derive(Clone, Copy)]
struct Piece {
    start: usize,
    len: usize,
    executable: bool,
}

impl Piece {
    fn pages(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// A mapping that holds a table of pieces and then their copies. The child reads it before it has its heap.
pub(super) struct ForkSnapshot {
    memory: MmapRaw,
    pieces: usize,
}

impl ForkSnapshot {
    /// Hides the pinned pages that the kernel would not copy, if there are any.
    pub(super) fn hide(registry: &mut Registry) -> Option<Self> {
        if registry.entries.is_empty() || registry.forks.kernel().copies_huge_pages() {
            return None;
        }
        let snapshot = pieces_at_risk(registry).and_then(|pieces| {
            warn_of_shared_page(registry, &pieces);
            if pieces.is_empty() { Ok(None) } else { Self::new(pieces).map(Some) }
        });
        snapshot.unwrap_or_else(|error| {
            // The parent's safety wins.
            registry.forks.warnings.push(format!(
                "cannot copy registered memory for a child ({error}); the fork policy is now Hide"
            ));
            let failure = registry.switch_policy(super::Policy::Hide).err()?;
            registry
                .forks
                .warnings
                .push(format!("{failure}; after this fork the device may use stale pages"));
            None
        })
    }

    fn new(pieces: Vec<Piece>) -> io::Result<Self> {
        let len = table_bytes(pieces.len()) + pieces.iter().map(|piece| piece.len).sum::<usize>();
        let snapshot = Self { memory: MmapOptions::new().len(len).map_anon()?.into(), pieces: pieces.len() };
        // SAFETY: the mapping is new, and starts with room for the table.
        unsafe { snapshot.memory.as_mut_ptr().cast::<Piece>().copy_from(pieces.as_ptr(), pieces.len()) };
        // The heap must not change after parts of it have been copied.
        drop(pieces);
        for (piece, copy) in snapshot.copies() {
            // SAFETY: the piece is mapped, and registered memory stays so. Other threads may be writing to it, so
            // the copy is never read here: the child takes it as it takes any page that a fork caught mid-write.
            unsafe { libc::memcpy(copy.cast(), piece.start as _, piece.len) };
            advise(&piece.pages(), Advice::DontFork)?;
        }
        Ok(snapshot)
    }

    fn copies(&self) -> impl Iterator<Item = (Piece, *mut u8)> {
        let table = self.memory.as_mut_ptr();
        (0..self.pieces).scan(table_bytes(self.pieces), move |offset, index| {
            // SAFETY: `new` wrote the table.
            let piece = unsafe { table.cast::<Piece>().add(index).read() };
            *offset += piece.len;
            Some((piece, table.wrapping_add(*offset - piece.len)))
        })
    }

    /// Moves the copies into the holes that the hidden pages left.
    ///
    /// # Safety
    ///
    /// The caller is the only thread of a child that has just been forked.
    pub(super) unsafe fn restore(self) {
        for (piece, copy) in self.copies() {
            let (place, flags) =
                (piece.start as *mut libc::c_void, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
            // SAFETY: the place held these bytes in the parent. If the move fails the child lacks them, as under Hide.
            unsafe {
                libc::mremap(copy.cast(), piece.len, piece.len, flags, place);
                if piece.executable {
                    libc::mprotect(place, piece.len, libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC);
                }
            }
        }
    }
}

impl Drop for ForkSnapshot {
    fn drop(&mut self) {
        // In the child the pieces are unmarked already, and the table is still mapped.
        self.copies().for_each(|(piece, _)| drop(advise(&piece.pages(), Advice::DoFork)));
    }
}

/// The child cannot ask for the page size, which is kept in a static that may be hidden.
fn table_bytes(pieces: usize) -> usize {
    const LARGEST_SMALL_PAGE: usize = 64 << 10;
    (pieces * size_of::<Piece>()).next_multiple_of(LARGEST_SMALL_PAGE)
}

fn pieces_at_risk(registry: &Registry) -> io::Result<Vec<Piece>> {
    let mut pinned = RangeCounts::new();
    registry.entries.iter().for_each(|(_, entry)| pinned.add(&entry.pages));
    let pinned: Vec<_> = pinned.covered().collect();
    let only_huge = registry.forks.kernel().copies_small_pages();
    let mut pieces: Vec<Piece> = Vec::new();
    for Vma { range, page_size, executable } in copy_on_write_areas()? {
        if only_huge && page_size == host_page_size() {
            continue;
        }
        let first = pieces.len();
        let from_here = &pinned[pinned.partition_point(|pages| pages.end <= range.start)..];
        for pages in from_here.iter().take_while(|pages| pages.start < range.end) {
            let start = pages.start.max(range.start) & !(page_size - 1);
            let end = pages.end.min(range.end).next_multiple_of(page_size);
            match pieces[first..].last_mut().filter(|last| last.pages().end >= start) {
                Some(last) => last.len = end - last.start,
                None => pieces.push(Piece { start, len: end - start, executable }),
            }
        }
    }
    Ok(pieces)
}

/// The C library uses the heap and the stack before any handler can give the child its copies.
fn warn_of_shared_page(registry: &mut Registry, pieces: &[Piece]) {
    if registry.forks.warned || registry.forks.kernel().copies_small_pages() {
        return;
    }
    let is_hidden = |pages: &Range<usize>| {
        let next = pieces.get(pieces.partition_point(|piece| piece.pages().end <= pages.start));
        next.is_some_and(|piece| piece.start < pages.end)
    };
    if let Some((_, entry)) =
        registry.entries.iter().find(|(_, entry)| entry.lent != entry.pages && is_hidden(&entry.pages))
    {
        registry.forks.warnings.push(format!(
            "registered memory in {:#x}..{:#x} shares a page with other data, and this kernel does not copy pinned \
             pages, so the child of this fork may crash; register whole pages, or run Linux 5.9 or later",
            entry.pages.start, entry.pages.end
        ));
        registry.forks.warned = true;
    }
}
