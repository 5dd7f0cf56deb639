//! What the kernel says that this process holds.

use std::fs;
use std::ops::Range;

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
    /// `[heap]`, `[stack]`, a path or nothing.
    pub name: String,
    /// Whether it is marked `MADV_DONTFORK`.
    pub marked: bool,
}

pub fn mappings() -> Checked<Vec<Mapping>> {
    let mut found = Vec::<Mapping>::new();
    for line in String::from_utf8_lossy(&fs::read("/proc/self/smaps")?).lines() {
        if let (Some(flags), Some(last)) = (line.strip_prefix("VmFlags:"), found.last_mut()) {
            last.marked = flags.split(' ').any(|flag| flag == "dc");
        } else if !line.starts_with(char::is_uppercase) {
            let mut words = line.split_whitespace();
            let (start, end) = present("a range", words.next().and_then(|range| range.split_once('-')))?;
            let range = usize::from_str_radix(start, 16)?..usize::from_str_radix(end, 16)?;
            found.push(Mapping { range, name: words.nth(4).unwrap_or_default().into(), marked: false });
        }
    }
    Ok(found)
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
