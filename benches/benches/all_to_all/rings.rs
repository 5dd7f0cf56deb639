//! Finds the pages that rings hold.
#![allow(unsafe_code, reason = "system calls")]

use std::{fs, io};

use bareverbs_benches::command::Result;

/// A file's inode, a page of it, and how many pages from there on.
pub type Extent = (u64, usize, usize);

pub fn page_size() -> usize {
    // SAFETY: the call takes no pointer, and this name cannot fail.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// What is in memory of the rings that this process maps, whichever process touched it.
pub fn resident() -> Result<Vec<Extent>> {
    let mut extents = Vec::new();
    for line in
        fs::read_to_string("/proc/self/maps")?.lines().filter(|line| line.contains("memfd:nicsim-ring"))
    {
        let fields: Vec<_> = line.split([' ', '-']).collect();
        let hex = |text| usize::from_str_radix(text, 16);
        // The rights may have dashes too, so the rest is counted from the device's number.
        let device = fields.iter().position(|field| field.contains(':')).ok_or("no device in maps")?;
        let (start, end, inode) = (hex(fields[0])?, hex(fields[1])?, fields[device + 1].parse()?);
        let mut states = vec![0u8; (end - start) / page_size()];
        // SAFETY: the kernel checks the range, and writes a byte for each of its pages.
        if unsafe { libc::mincore(start as _, end - start, states.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error().into());
        }
        let mut page = hex(fields[device - 1])? / page_size();
        for run in states.chunk_by(|a, b| a & 1 == b & 1) {
            extents.extend((run[0] & 1 == 1).then_some((inode, page, run.len())));
            page += run.len();
        }
    }
    Ok(extents)
}

/// All memory files and `tmpfs` together.
pub fn machine_shared_bytes() -> Result<u64> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let kib = text.lines().find_map(|line| line.strip_prefix("Shmem:")?.trim().strip_suffix(" kB"));
    Ok(kib.ok_or("/proc/meminfo has no Shmem")?.parse::<u64>()? << 10)
}
