//! What the kernel lists about this process's mappings.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

/// One of the process's mappings.
pub(super) struct Listed {
    pub(super) range: Range<usize>,
    pub(super) readable: bool,
    pub(super) writable: bool,
    pub(super) shared: bool,
    /// Anonymous shared memory or a System V segment, which unlike a file cannot be cut short.
    pub(super) fixed_size: bool,
}

impl Listed {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let (rights, name) = (fields.next()?, fields.nth(3).unwrap_or_default());
        Some(Self {
            range,
            readable: rights.contains('r'),
            writable: rights.contains('w'),
            shared: rights.contains('s'),
            fixed_size: name == "/dev/zero" || name.starts_with("/SYSV") || name.starts_with("[anon_shmem:"),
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
    let mut mappings = lines("/proc/thread-self/maps").filter_map(|line| Listed::parse(&line));
    mappings.find(|mapping| mapping.range.end > address).filter(|mapping| mapping.range.start <= address)
}

/// The ranges that a fork would make copy-on-write: private, writable and not marked `MADV_DONTFORK`.
pub(super) fn copied_on_write() -> Vec<Range<usize>> {
    let (mut ranges, mut latest) = (Vec::new(), None);
    for line in lines("/proc/thread-self/smaps") {
        match line.strip_prefix("VmFlags:") {
            Some(flags) if flags.split_ascii_whitespace().any(|flag| flag == "dc") => latest = None,
            Some(_) => {
                ranges.extend(latest.take().filter(|m: &Listed| m.writable && !m.shared).map(|m| m.range))
            }
            None => latest = Listed::parse(&line).or(latest),
        }
    }
    ranges
}
