//! Reads which mappings a fork would make copy-on-write. It is slow, so only a fork on an old kernel asks.
//!
//! procfs-core would panic on some paths that begin with `/SYSV`, and a panic in a fork handler aborts the program.

use std::ops::Range;
use std::{fs, io, iter};

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Vma {
    pub(super) range: Range<usize>,
    pub(super) page_size: usize,
    pub(super) executable: bool,
}

/// The mappings that are private, writable and not marked, in order.
pub(super) fn copy_on_write_areas() -> io::Result<Vec<Vma>> {
    Ok(parse(&String::from_utf8_lossy(&fs::read("/proc/thread-self/smaps")?)))
}

fn parse(smaps: &str) -> Vec<Vma> {
    let mut lines = smaps.lines();
    let next = || {
        let (start, end) = lines.next()?.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let kib = lines.find_map(|line| line.strip_prefix("KernelPageSize:"))?;
        let page_size = kib.split_whitespace().next()?.parse::<usize>().ok()? << 10;
        let flags = lines.find_map(|line| line.strip_prefix("VmFlags:"))?;
        let has = |flag| flags.split(' ').any(|found| found == flag);
        Some((has("wr") && !has("ms") && !has("dc")).then_some(Vma {
            range,
            page_size,
            executable: has("ex"),
        }))
    };
    iter::from_fn(next).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_marked_and_read_only_areas_are_left_out() {
        let area = |start: usize, kib: usize, flags: &str| {
            format!(
                "{start:x}-{:x} rw-p 0 00:00 0\nKernelPageSize: {kib:8} kB\nVmFlags: {flags} \n",
                start * 2
            )
        };
        let areas =
            [area(1, 4, "rd wr sh ms"), area(2, 4, "rd wr dc"), area(4, 4, "rd"), area(8, 2048, "rd wr ht")];
        assert_eq!(parse(&areas.concat()), [Vma { range: 8..16, page_size: 2 << 20, executable: false }]);
    }
}
