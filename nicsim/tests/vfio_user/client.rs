//! A server on a thread, and a vfio-user client that shares no code with it.

use std::fs::File;
use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hwmodel::cmd::{Command, CommandIn, CommandOut, Status};
use hwmodel::cmdq::{CommandEntry, ENTRY_KIND_PCIE};
use hwmodel::{Iova, Layout, init_seg, pci};
use nicsim::vfio_user::{ResetCause, Server};
use nicsim::{Embedded, ResourceCounts};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

pub const VERSION: u16 = 1;
pub const DMA_MAP: u16 = 2;
pub const DMA_UNMAP: u16 = 3;
pub const REGION_INFO: u16 = 5;
pub const SET_IRQS: u16 = 8;
pub const READ: u16 = 9;
pub const WRITE: u16 = 10;
pub const RESET: u16 = 13;
pub const BAR: u32 = 0;
pub const CONFIG: u32 = 7;

/// Where the client's memory appears. Its first page is the command queue, and its second a mailbox.
pub const BASE: u64 = 0x10_0000;
pub const PAGE: u64 = 4096;
pub const PAGES: u64 = 8;
const PATIENCE: Duration = Duration::from_secs(60);

/// Joins integers of any width, in the host's byte order.
macro_rules! body {
    ($($field:expr),*) => { [$(&$field.to_ne_bytes()[..]),*].concat() };
}

pub fn function() -> Embedded {
    Embedded::start(format!("fabric=vfio-user-test-{}", std::process::id()).parse().unwrap()).unwrap()
}

pub struct Running {
    pub path: PathBuf,
    reports: Receiver<(ResetCause, ResourceCounts)>,
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
    _folder: tempfile::TempDir,
}

impl Running {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("nic");
        let server = Server::bind(&path, function()).unwrap();
        let ((stop, stopped), (sender, reports)) = (UnixStream::pair().unwrap(), channel());
        let thread = std::thread::spawn(move || {
            server.run(stopped.as_fd(), |cause, left| sender.send((cause, left)).unwrap()).unwrap();
        });
        Self { path, reports, stop, thread: Some(thread), _folder: folder }
    }

    pub fn next_report(&self) -> (ResetCause, ResourceCounts) {
        self.reports.recv_timeout(PATIENCE).unwrap()
    }

    pub fn connect(&self) -> Client {
        let socket = UnixStream::connect(&self.path).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let memory = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        memory.set_len(PAGES * PAGE).unwrap();
        Client { socket, memory }
    }

    /// A client that has mapped its memory page by page, as QEMU does, and set up the command queue.
    pub fn driver(&self) -> Client {
        let client = self.connect();
        client.call(VERSION, &body![0u16, 0u16], &[]).unwrap();
        (0..PAGES).for_each(|page| client.map(page * PAGE, BASE + page * PAGE, PAGE).unwrap());
        client.write(CONFIG, pci::COMMAND, &(pci::COMMAND_MEMORY | pci::COMMAND_MASTER).to_le_bytes());
        client.write(BAR, init_seg::CMDQ_ADDR_H, &[0; 4]);
        client.write(BAR, init_seg::CMDQ_ADDR_L_SZ, &(BASE as u32).to_be_bytes());
        wait_until(|| client.read(BAR, init_seg::INITIALIZING, 4)[0] & 0x80 == 0);
        client
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.stop.write_all(b"!");
        let ended = self.thread.take().unwrap().join();
        if !std::thread::panicking() {
            ended.expect("the server panicked");
            assert!(!self.path.exists(), "the server left its socket");
        }
    }
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the function does not answer");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub struct Client {
    pub socket: UnixStream,
    pub memory: File,
}

impl Client {
    pub fn send(&self, message: &[u8], descriptors: &[BorrowedFd]) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors)));
        sendmsg(&self.socket, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL).unwrap();
    }

    /// The body of the answer, or its errno.
    pub fn call(&self, command: u16, body: &[u8], descriptors: &[BorrowedFd]) -> Result<Vec<u8>, i32> {
        let header = body![0x1234u16, command, 16 + body.len() as u32, 0u32, 0u32];
        self.send(&[&header, body].concat(), descriptors);
        let mut reply = [0; 16];
        (&self.socket).read_exact(&mut reply).unwrap();
        assert_eq!(reply[..4], header[..4]);
        let [_, len, flags, errno] =
            std::array::from_fn(|word| i32::from_ne_bytes(reply.as_chunks().0[word]));
        let mut answer = vec![0; len as usize - 16];
        (&self.socket).read_exact(&mut answer).unwrap();
        if flags & 0x20 == 0 { Ok(answer) } else { Err(errno) }
    }

    pub fn map(&self, offset: u64, iova: u64, len: u64) -> Result<(), i32> {
        self.call(DMA_MAP, &body![32u32, 3u32, offset, iova, len], &[self.memory.as_fd()]).map(drop)
    }

    pub fn unmap(&self, iova: u64, len: u64) {
        self.call(DMA_UNMAP, &body![24u32, 0u32, iova, len], &[]).unwrap();
    }

    pub fn read(&self, region: u32, offset: u64, count: u32) -> Vec<u8> {
        self.call(READ, &body![offset, region, count], &[]).unwrap().split_off(16)
    }

    pub fn write(&self, region: u32, offset: u64, data: &[u8]) {
        self.call(WRITE, &[&body![offset, region, data.len() as u32], data].concat(), &[]).unwrap();
    }

    pub fn ring(&self) {
        self.write(BAR, init_seg::CMD_DBELL, &1u32.to_be_bytes());
    }

    /// Runs a command of 16 bytes, followed by `tail`.
    pub fn execute<C: Command>(&self, command: &C, tail: &[u8]) -> Status {
        let mut input = CommandIn::from_prefix(command.as_bytes());
        input.set_opcode(C::OPCODE);
        let mut entry = CommandEntry::new();
        entry.set_kind(ENTRY_KIND_PCIE).set_ownership(true).set_output_length(16);
        entry.set_input_inline(input.0).set_input_length(16 + tail.len() as u32);
        entry.set_input_mailbox(Iova(BASE + PAGE));
        self.memory.write_all_at(tail, PAGE).unwrap();
        self.memory.write_all_at(&entry.0, 0).unwrap();
        self.ring();
        wait_until(|| self.memory.read_exact_at(&mut entry.0, 0).is_ok() && !entry.ownership());
        self.memory.read_exact_at(&mut entry.0, 0).unwrap();
        CommandOut(entry.output_inline()).status()
    }

    /// Whether the server has hung up.
    pub fn is_dropped(&self) -> bool {
        match (&self.socket).read(&mut [0]) {
            Ok(count) => count == 0,
            Err(error) => error.kind() == std::io::ErrorKind::ConnectionReset,
        }
    }
}
