//! What the kernel says that this process holds.

use std::fs;
use std::ops::Range;

use procfs_core::FromBufRead;
use procfs_core::process::{MMapPath, MemoryMap, MemoryMaps, VmFlags};

use crate::verdict::{Checked, present, skip_unless};

/// The number on the line of `file` that begins with `name`.
fn field(file: &str, name: &str) -> Checked<usize> {
    let text = fs::read_to_string(file)?;
    let value =
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    present(name, value)
}

/// The bytes that the kernel has pinned. It counts VFIO's as locked, and io_uring's as pinned.
pub fn pinned_bytes() -> Checked<usize> {
    Ok((field("/proc/self/status", "VmLck:")? + field("/proc/self/status", "VmPin:").unwrap_or(0)) << 10)
}

/// Runs `register`, and skips the case unless the kernel then says that `len` more bytes are pinned.
pub fn with_real_pin<T>(len: usize, register: impl FnOnce() -> Checked<T>) -> Checked<T> {
    let before = pinned_bytes()?;
    let registered = register()?;
    let why = "no real pin was held: the model needs io_uring, and room under `ulimit -l`";
    skip_unless(pinned_bytes()? >= before + len, why).map(|()| registered)
}

/// Huge pages of 2 MiB that nobody has taken or reserved.
pub fn free_huge_pages() -> usize {
    let count = |name| {
        let text = fs::read_to_string(format!("/sys/kernel/mm/hugepages/hugepages-2048kB/{name}_hugepages"));
        text.ok().and_then(|text| text.trim().parse::<usize>().ok()).unwrap_or(0)
    };
    count("free").saturating_sub(count("resv"))
}

/// One of the process's mappings.
#[derive(Debug)]
pub struct Mapping {
    pub range: Range<usize>,
    pub path: MMapPath,
    /// Whether it is marked `MADV_DONTFORK`.
    pub marked: bool,
}

pub fn mappings() -> Checked<Vec<Mapping>> {
    // A path need not be UTF-8.
    let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(&fs::read("/proc/self/smaps")?).as_bytes())?;
    let mapping = |map: MemoryMap| Mapping {
        range: map.address.0 as usize..map.address.1 as usize,
        path: map.pathname,
        marked: map.extension.vm_flags.contains(VmFlags::DC),
    };
    Ok(maps.into_iter().map(mapping).collect())
}

/// Whether each page of `memory` is marked.
pub fn marks(memory: &[u8]) -> Checked<Vec<bool>> {
    let mappings = mappings()?;
    let is_marked =
        |address| mappings.iter().any(|mapping| mapping.marked && mapping.range.contains(&address));
    Ok(memory.chunks(super::pages::page_size()).map(|page| is_marked(page.as_ptr().addr())).collect())
}

/// Threads, descriptors, marked bytes and pinned bytes.
pub fn holdings() -> Checked<[usize; 4]> {
    let marked = mappings()?.iter().filter(|mapping| mapping.marked).map(|mapping| mapping.range.len()).sum();
    Ok([
        fs::read_dir("/proc/self/task")?.count(),
        fs::read_dir("/proc/self/fd")?.count(),
        marked,
        pinned_bytes()?,
    ])
}

/// The id of the thread that has this name.
pub fn thread_named(name: &str) -> Checked<i32> {
    let is_it = |task: &fs::DirEntry| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
    };
    let task = present(name, fs::read_dir("/proc/self/task")?.flatten().find(is_it))?;
    Ok(task.file_name().to_string_lossy().parse()?)
}
