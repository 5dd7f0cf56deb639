//! A pcap file, which functions in any number of processes can share.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

/// Little-endian words: time in nanoseconds, version 2.4, two unused, the longest frame, and Ethernet.
const HEADER: [u32; 6] = [0xa1b2_3c4d, 0x0004_0002, 0, 0, 65_535, 1];
/// How the captures that may be replaced begin: ours, tcpdump's and Wireshark's.
const MAGIC_NUMBERS: [u32; 3] = [HEADER[0], 0xa1b2_c3d4, 0x0a0d_0d0a];

pub(super) struct Capture {
    file: File,
    pub(super) inode: u64,
    record: Vec<u8>,
    failed: bool,
}

impl Capture {
    /// Starts the file afresh, unless another function has it open or the caller would `append`.
    pub(super) fn open(path: &Path, append: bool) -> io::Result<Self> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        // Whoever has locked it need not be a function. A function may be emptying it meanwhile.
        let mut start = [0; 4];
        let known = if append { &HEADER[..1] } else { &MAGIC_NUMBERS };
        if file.metadata()?.len() > 0
            && file.read(&mut start)? > 0
            && !known.contains(&u32::from_le_bytes(start))
        {
            return Err(io::Error::other("it holds something else; remove it, or choose another name"));
        }
        match file.try_lock() {
            Ok(()) => {
                let is_empty = file.metadata()?.len() == 0;
                if !append && !is_empty {
                    file.set_len(0)?;
                }
                if !append || is_empty {
                    file.write_all(HEADER.map(u32::to_le_bytes).as_flattened())?;
                }
            }
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error),
        }
        file.lock_shared()?;
        Ok(Self { inode: file.metadata()?.ino(), file, record: Vec::new(), failed: false })
    }

    /// Appends a frame in one write, so that writers do not mix and a killed one loses nothing.
    pub(super) fn write(&mut self, frame: &[u8]) {
        if self.failed {
            return;
        }
        let (time, len) =
            (SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default(), frame.len() as u32);
        self.record.clear();
        self.record.extend(
            [time.as_secs() as u32, time.subsec_nanos(), len, len].map(u32::to_le_bytes).as_flattened(),
        );
        self.record.extend(frame);
        if let Err(error) = self.file.write_all(&self.record) {
            crate::outlet::warn(format_args!("the capture ends here: {error}"));
            self.failed = true;
        }
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}
