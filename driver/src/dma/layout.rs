//! What is mapped at an address, found at a cost that does not grow with the number of mappings.
//!
//! Linux 6.11 answers directly. Older kernels are probed, except for the bounds of a mapping, which take a scan.

#![expect(unsafe_code, reason = "system calls")]

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use linux_raw_sys::general::procmap_query;
use linux_raw_sys::general::procmap_query_flags::{
    PROCMAP_QUERY_COVERING_OR_NEXT_VMA, PROCMAP_QUERY_VMA_SHARED,
};

use crate::sys::CloseOnFork;
use crate::sys::memory::{Advice, advise, check, host_page_size};

const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<procmap_query>(b'f' as u32, 17);
/// The file behind `MAP_ANONYMOUS | MAP_HUGETLB`.
const ANONYMOUS_HUGE: &[u8] = b"/anon_hugepage (deleted)\0";
const PAGEMAP_PRESENT: u64 = 1 << 63;
const PAGEMAP_FILE_OR_SHARED: u64 = 1 << 61;

pub(super) struct Layout {
    /// The process's list of mappings, if the kernel takes queries on it.
    maps: OnceCell<Option<CloseOnFork<File>>>,
}

impl Layout {
    pub(super) const fn new() -> Self {
        Self { maps: OnceCell::new() }
    }

    /// The unit in which the mapping at `address` can be split. A transparent huge page counts as small.
    pub(super) fn page_size(&self, address: usize) -> usize {
        match self.maps() {
            Some(maps) => {
                query(maps, address, &mut []).map_or(host_page_size(), |area| area.vma_page_size as usize)
            }
            None => probe_page_size(address),
        }
    }

    /// Widens `pages` to the edges of the huge pages, if any, in which it starts and ends.
    pub(super) fn whole_pages(&self, pages: &Range<usize>) -> Range<usize> {
        pages.start & !(self.page_size(pages.start) - 1)
            ..pages.end.next_multiple_of(self.page_size(pages.end - 1))
    }

    /// All of each mapping that has any part in `pages`.
    pub(super) fn mappings(&self, pages: &Range<usize>) -> Vec<Range<usize>> {
        let Some(maps) = self.maps() else { return scan_mappings(pages) };
        let from = |address: usize| {
            let flags = PROCMAP_QUERY_COVERING_OR_NEXT_VMA as u64;
            let area = (address < pages.end).then(|| query_with(maps, flags, address, &mut []))?.ok()?;
            Some(area.vma_start as usize..area.vma_end as usize).filter(|found| found.start < pages.end)
        };
        std::iter::successors(from(pages.start), |last| from(last.end)).collect()
    }

    /// Whether all of `pages`, which are pinned for writing, are known to be private and anonymous.
    pub(super) fn is_private_anonymous(&self, pages: &Range<usize>) -> bool {
        let answer = match self.maps() {
            Some(maps) => query_private_anonymous(maps, pages),
            None => probe_private_anonymous(pages),
        };
        answer.unwrap_or(false)
    }

    fn maps(&self) -> Option<&File> {
        let open = || {
            let maps = File::open("/proc/thread-self/maps")?;
            query(&maps, ANONYMOUS_HUGE.as_ptr().addr(), &mut []).map(|_| maps)
        };
        self.maps.get_or_init(|| CloseOnFork::owning(open).ok()).as_deref()
    }
}

/// Describes the mapping at `address`, and fills `name` unless it is empty.
fn query(maps: &File, address: usize, name: &mut [u8]) -> io::Result<procmap_query> {
    query_with(maps, 0, address, name)
}

fn query_with(maps: &File, flags: u64, address: usize, name: &mut [u8]) -> io::Result<procmap_query> {
    // SAFETY: the structure is all integers.
    let mut area: procmap_query = unsafe { std::mem::zeroed() };
    (area.size, area.query_flags, area.query_addr) = (size_of_val(&area) as u64, flags, address as u64);
    if !name.is_empty() {
        (area.vma_name_addr, area.vma_name_size) = (name.as_mut_ptr() as u64, name.len() as u32);
    }
    // SAFETY: the kernel writes to `area`, and to `name` within its length.
    check(unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &mut area) }).map(|_| area)
}

fn query_private_anonymous(maps: &File, pages: &Range<usize>) -> io::Result<bool> {
    let (mut address, mut name) = (pages.start, [0; ANONYMOUS_HUGE.len()]);
    while address < pages.end {
        let area = query(maps, address, &mut [])?;
        let anonymous = area.inode == 0 || query(maps, address, &mut name).is_ok() && name == ANONYMOUS_HUGE;
        if !anonymous || area.vma_flags & PROCMAP_QUERY_VMA_SHARED as u64 != 0 {
            return Ok(false);
        }
        address = area.vma_end as usize;
    }
    Ok(true)
}

fn scan_mappings(pages: &Range<usize>) -> Vec<Range<usize>> {
    let bounds = |line: Vec<u8>| {
        let mut fields = line.split(|byte| b"- ".contains(byte));
        let mut number = || usize::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
        Some(number()?..number()?)
    };
    let lines =
        File::open("/proc/thread-self/maps").into_iter().flat_map(|maps| BufReader::new(maps).split(b'\n'));
    let all = lines.map_while(|line| bounds(line.ok()?));
    all.skip_while(|found| found.end <= pages.start).take_while(|found| found.start < pages.end).collect()
}

/// The kernel refuses advice that would split a huge page. Of two opposite hints, one at least is a change and so
/// asks for a split. The second restores the default.
fn probe_page_size(address: usize) -> usize {
    let splits_at = |size: &usize| {
        let start = address & !(size - 1);
        [Advice::Random, Advice::Normal]
            .map(|hint| advise(&(start..start.saturating_add(*size)), hint).map_err(|error| error.kind()))
            .iter()
            .all(|outcome| *outcome != Err(io::ErrorKind::InvalidInput))
    };
    // A size that is too small is refused too, so the first to be taken is the page's own.
    let small = host_page_size();
    (small.ilog2()..=34).map(|log| 1 << log).find(splits_at).unwrap_or(small)
}

fn probe_private_anonymous(pages: &Range<usize>) -> io::Result<bool> {
    let (pagemap, size) = (File::open("/proc/thread-self/pagemap")?, host_page_size());
    let mut words = vec![0; pages.len() / size * 8];
    pagemap.read_exact_at(&mut words, (pages.start / size * 8) as u64)?;
    let kind = |word: &[u8; 8]| u64::from_ne_bytes(*word) & (PAGEMAP_PRESENT | PAGEMAP_FILE_OR_SHARED);
    Ok(words.as_chunks().0.iter().all(|word| kind(word) == PAGEMAP_PRESENT))
}

#[cfg(test)]
mod tests {
    use memmap2::{MmapMut, MmapOptions};

    use super::*;

    fn pages_of(memory: &[u8]) -> Range<usize> {
        memory.as_ptr().addr()..memory.as_ptr().addr() + memory.len()
    }

    /// As this kernel is asked, and as an old one is.
    fn layouts() -> [Layout; 2] {
        [Layout::new(), Layout { maps: OnceCell::from(None) }]
    }

    #[test]
    fn only_private_anonymous_memory_is_called_so() {
        let len = 2 * host_page_size();
        let file = tempfile::tempfile().unwrap();
        file.set_len(len as u64).unwrap();
        // SAFETY: nothing else has the file.
        let (mut shared, mut private) =
            (unsafe { MmapMut::map_mut(&file) }.unwrap(), MmapMut::map_anon(len).unwrap());
        shared.fill(1);
        private.fill(1);
        for layout in layouts() {
            assert!(layout.is_private_anonymous(&pages_of(&private)));
            assert!(!layout.is_private_anonymous(&pages_of(&shared)));
            let first_page = pages_of(&shared[..len / 2]);
            assert_eq!(layout.mappings(&first_page), [pages_of(&shared)]);
            assert_eq!(layout.whole_pages(&pages_of(&private)), pages_of(&private));
        }
    }

    #[test]
    fn huge_pages_are_measured() {
        // Unreserved and untouched, they need no pool.
        let mapped =
            [21, 30].map(|log| MmapOptions::new().len(2 << log).huge(Some(log)).no_reserve_swap().map_anon());
        for (memory, layout) in
            mapped.iter().flatten().flat_map(|memory| layouts().map(|layout| (memory, layout)))
        {
            let (all, small) = (pages_of(memory), host_page_size());
            assert_eq!(layout.page_size(all.start + 5 * small + 17), all.len() / 2);
            assert_eq!(layout.whole_pages(&(all.start + small..all.end - small)), all);
        }
    }
}
