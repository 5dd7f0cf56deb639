//! A pcap file, which functions in any number of processes can share.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use hwmodel::Mac;
use hwmodel::neighbour::Frame;
use hwmodel::roce::{EthernetHeader, ICRC_BYTES};

use crate::port::frame::{header, seal};
use crate::port::probe::Probe;
use crate::port::{MAX_FRAME_BYTES, Port, Presence};

/// Beyond this many, what is known about senders' captures is forgotten.
const MAX_SENDERS: usize = 4096;
/// Little-endian words: time in nanoseconds, version 2.4, two unused, the longest frame, and Ethernet.
const HEADER: [u32; 6] = [0xa1b2_3c4d, 0x0004_0002, 0, 0, 65_535, 1];
/// How the captures that may be replaced begin: ours, tcpdump's and Wireshark's.
const MAGIC_NUMBERS: [u32; 3] = [HEADER[0], 0xa1b2_c3d4, 0x0a0d_0d0a];

pub(crate) struct Capture {
    file: File,
    pub(crate) inode: u64,
    record: Vec<u8>,
    failed: bool,
    /// For each sender, whether it writes its frames to this file itself.
    shared_with: HashMap<Mac, bool>,
    /// The frame that is being built.
    reserved: Vec<u8>,
}

impl Capture {
    /// Starts the file afresh, unless another function has it open or the caller would `append`.
    pub(crate) fn open(path: &Path, append: bool) -> io::Result<Self> {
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
        Ok(Self {
            inode: file.metadata()?.ino(),
            file,
            record: Vec::new(),
            failed: false,
            shared_with: HashMap::new(),
            reserved: Vec::new(),
        })
    }

    /// Appends a frame in one write, so that writers do not mix and a killed one loses nothing.
    fn write(&mut self, frame: &[u8]) {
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
            crate::sys::warn(format_args!("the capture ends here: {error}"));
            self.failed = true;
        }
    }

    pub(crate) fn wrap<'a>(&'a mut self, inner: &'a mut dyn Port) -> Captured<'a> {
        Captured { capture: self, inner }
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

/// A port whose frames are written to a [`Capture`], each RoCE frame with its invariant CRC.
pub(crate) struct Captured<'a> {
    capture: &'a mut Capture,
    inner: &'a mut dyn Port,
}

impl Port for Captured<'_> {
    fn reserve(&mut self, to: Mac, len: usize) -> Option<&mut [u8]> {
        self.inner.reserve(to, MAX_FRAME_BYTES.min(len + ICRC_BYTES))?;
        self.capture.reserved.resize(len, 0);
        Some(&mut self.capture.reserved)
    }

    fn send(&mut self) {
        let mut frame = std::mem::take(&mut self.capture.reserved);
        seal(&mut frame);
        // Before it is sent, so that no answer comes before it in a shared file.
        self.capture.write(&frame);
        self.inner.enqueue(&frame);
        self.capture.reserved = frame;
    }

    fn enqueue(&mut self, frame: &[u8]) {
        if Probe::parse(frame).is_some() {
            return self.inner.enqueue(frame);
        }
        frame.clone_into(&mut self.capture.reserved);
        self.send();
    }

    fn receive(&mut self, budget: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        let (capture, mut frames) = (&mut *self.capture, Vec::new());
        self.inner.receive(budget, &mut |frame| frames.push(frame.to_vec()));
        for frame in &mut frames {
            let sender = header::<EthernetHeader>(frame, 0).unwrap_or_default().source();
            if capture.shared_with.len() >= MAX_SENDERS {
                capture.shared_with.clear();
            }
            let shares = || self.inner.capture_of(sender) == Some(capture.inode);
            if Probe::parse(frame).is_none() && !*capture.shared_with.entry(sender).or_insert_with(shares) {
                seal(frame);
                capture.write(frame);
            }
            deliver(frame);
        }
        frames.len()
    }

    fn answer(&mut self, frame: &[u8]) -> Option<Frame> {
        self.inner.answer(frame)
    }

    fn presence(&mut self, of: Mac) -> Presence {
        self.inner.presence(of)
    }

    fn window(&self) -> Option<u32> {
        self.inner.window()
    }
}
