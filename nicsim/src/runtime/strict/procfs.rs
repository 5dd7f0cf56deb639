//! What the kernel lists about this process's mappings.

#![allow(unsafe_code, reason = "system calls")]

use std::ffi::CStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use linux_raw_sys::general::procmap_query;
use linux_raw_sys::general::procmap_query_flags::{
    PROCMAP_QUERY_VMA_READABLE, PROCMAP_QUERY_VMA_SHARED, PROCMAP_QUERY_VMA_WRITABLE,
};
use procfs_core::FromBufRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps};

const MAPS: &str = "/proc/thread-self/maps";
const SMAPS: &str = "/proc/thread-self/smaps";
const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<procmap_query>(b'f' as u32, 17);

/// One of the process's mappings.
pub(super) struct Listed {
    pub(super) range: Range<usize>,
    pub(super) readable: bool,
    pub(super) writable: bool,
    pub(super) shared: bool,
    /// Anonymous shared memory or a System V segment, which unlike a file cannot be cut short.
    pub(super) fixed_size: bool,
    inode: u64,
}

fn has_fixed_size(name: &MMapPath) -> bool {
    match name {
        MMapPath::Path(path) => path == "/dev/zero (deleted)",
        MMapPath::Other(name) => name.starts_with("anon_shmem:"),
        name => matches!(name, MMapPath::Vsys(_)),
    }
}

impl Listed {
    /// One line at a time, since a whole `MemoryMaps` fails on a name that is not UTF-8, and cannot stop early.
    fn parse(line: &str) -> Option<Self> {
        let map = MemoryMaps::from_buf_read(line.as_bytes()).ok()?.0.pop()?;
        Some(Self {
            range: map.address.0 as usize..map.address.1 as usize,
            readable: map.perms.contains(MMPermissions::READ),
            writable: map.perms.contains(MMPermissions::WRITE),
            shared: map.perms.contains(MMPermissions::SHARED),
            fixed_size: has_fixed_size(&map.pathname),
            inode: map.inode,
        })
    }

    /// Asks Linux 6.11 or later, at a cost that does not grow with the number of mappings.
    fn query(address: usize) -> Option<Self> {
        let (maps, mut name) = (File::open(MAPS).ok()?, [0; libc::PATH_MAX as usize]);
        // SAFETY: the structure is all integers. The kernel writes to it, and to `name` within its length.
        let area = unsafe {
            let mut area: procmap_query = std::mem::zeroed();
            (area.size, area.query_addr) = (size_of_val(&area) as u64, address as u64);
            (area.vma_name_addr, area.vma_name_size) = (name.as_mut_ptr() as u64, name.len() as u32);
            (libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &mut area) == 0).then_some(area)?
        };
        Some(Self {
            range: area.vma_start as usize..area.vma_end as usize,
            readable: area.vma_flags & PROCMAP_QUERY_VMA_READABLE as u64 != 0,
            writable: area.vma_flags & PROCMAP_QUERY_VMA_WRITABLE as u64 != 0,
            shared: area.vma_flags & PROCMAP_QUERY_VMA_SHARED as u64 != 0,
            fixed_size: has_fixed_size(
                &MMapPath::from(&CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy()).ok()?,
            ),
            inode: area.inode,
        })
    }
}

/// The lines of a file, of which there are none without /proc. Reads are short, because the kernel works for each.
fn lines(path: &str) -> impl Iterator<Item = String> {
    let lines =
        File::open(path).into_iter().flat_map(|file| BufReader::with_capacity(2048, file).split(b'\n'));
    lines.map_while(Result::ok).map(|line| String::from_utf8_lossy(&line).into_owned())
}

/// The mapping that holds `address`.
pub(super) fn mapping_at(address: usize) -> Option<Listed> {
    Listed::query(address).or_else(|| {
        let mut mappings = lines(MAPS).filter_map(|line| Listed::parse(&line));
        mappings.find(|mapping| mapping.range.end > address).filter(|mapping| mapping.range.start <= address)
    })
}

/// What is attached of the System V segment at `start`, which advice may have cut into several mappings.
pub(crate) fn segment_at(start: usize) -> Range<usize> {
    let Some(first) = mapping_at(start) else { return start..start };
    let (inode, mut end) = (first.inode, first.range.end);
    // The same segment attached again next to it would be taken for more of this one, but for its size.
    let limit = start.saturating_add(segment_size(inode as i32));
    while let Some(next) =
        mapping_at(end).filter(|next| end < limit && next.fixed_size && next.inode == inode)
    {
        end = next.range.end;
    }
    start..end
}

/// Zero if there is no such segment.
pub(crate) fn segment_size(id: i32) -> usize {
    // SAFETY: zeros are a valid description, which the call fills.
    unsafe {
        let mut description: libc::shmid_ds = std::mem::zeroed();
        libc::shmctl(id, libc::IPC_STAT, &mut description);
        description.shm_segsz
    }
}

/// Whether any page has a protection key other than the default. The kernel walks every page table to say so.
pub(crate) fn has_protection_keys() -> bool {
    lines(SMAPS).any(|line| line.strip_prefix("ProtectionKey:").is_some_and(|key| key.trim() != "0"))
}

/// The ranges that a fork would make copy-on-write: private, writable and not marked `MADV_DONTFORK`.
pub(super) fn copied_on_write() -> Vec<Range<usize>> {
    let (mut ranges, mut latest) = (Vec::new(), None);
    for line in lines(SMAPS) {
        match line.strip_prefix("VmFlags:") {
            Some(flags) if flags.split_ascii_whitespace().any(|flag| flag == "dc") => latest = None,
            Some(_) => {
                ranges.extend(latest.take().filter(|m: &Listed| m.writable && !m.shared).map(|m| m.range))
            }
            None if latest.is_none() => latest = Listed::parse(&line),
            None => {}
        }
    }
    ranges
}
