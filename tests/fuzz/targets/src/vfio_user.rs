//! Messages from a vfio-user client that has brought the function up, and has traffic running in loopback.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::Duration;

use hwmodel::PAGE_SIZE;
use nicsim::vfio_user::Server;
use nicsim::{Config, Embedded};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::Reached;
use crate::card::{ADDRESS, Bus, Card, Network, PLAIN};
use crate::input::Input;
use crate::memory::{BASE, BYTES, Memory, fence_bytes, memory_file};
use crate::work::Quality;

const HEADER_BYTES: usize = 16;
const VERSION: u16 = 1;
const DMA_MAP: u16 = 2;
const DMA_UNMAP: u16 = 3;
const SET_IRQS: u16 = 8;
const READ: u16 = 9;
const WRITE: u16 = 10;
const BAR: u32 = 0;
const CONFIG: u32 = 7;
const MOST_DESCRIPTORS: usize = 20;

/// Joins integers of any width, in the host's byte order.
macro_rules! fields {
    ($($field:expr),*) => { [$(&$field.to_ne_bytes()[..]),*].concat() };
}

/// One server takes every input in turn, as it would take clients.
struct Serving {
    path: PathBuf,
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
    _folder: tempfile::TempDir,
}

impl Serving {
    fn start() -> Self {
        let folder = tempfile::Builder::new().prefix("fuzz-").tempdir().unwrap();
        let (path, name) = (folder.path().join("nic"), folder.path().file_name().unwrap().to_string_lossy());
        let function = Embedded::start(Config::default().fabric(name).address(ADDRESS)).unwrap();
        let (server, (stop, stopped)) = (Server::bind(&path, function).unwrap(), UnixStream::pair().unwrap());
        let thread = std::thread::spawn(move || server.run(stopped.as_fd(), |_, _| ()).unwrap());
        Self { path, stop, thread: Some(thread), _folder: folder }
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        _ = self.stop.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

thread_local!(static SERVER: Serving = Serving::start());

fn message(command: u16, body: &[u8]) -> Vec<u8> {
    [&fields![7u16, command, (HEADER_BYTES + body.len()) as u32, 0u64], body].concat()
}

struct Client(UnixStream);

impl Client {
    fn send(&self, message: &[u8], descriptors: &[BorrowedFd]) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors)));
        sendmsg(&self.0, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL).unwrap();
    }

    /// Whatever its body, a message that is well framed must be answered.
    fn call(&mut self, command: u16, body: &[u8], descriptors: &[BorrowedFd]) {
        let (message, mut header) = (message(command, body), [0; HEADER_BYTES]);
        self.send(&message, descriptors);
        self.0.read_exact(&mut header).expect("the server did not answer");
        assert_eq!(header[..4], message[..4]);
        let len = u32::from_ne_bytes(header.as_chunks().0[1]) as usize;
        self.0.read_exact(&mut vec![0; len - HEADER_BYTES]).unwrap();
    }

    fn write(&mut self, region: u32, offset: u64, data: &[u8]) {
        self.call(WRITE, &[&fields![offset, region, data.len() as u32], data].concat(), &[]);
    }

    /// Waits until the server has finished with this client.
    fn leave(&mut self) {
        _ = self.0.shutdown(Shutdown::Write);
        if let Err(error) = io::copy(&mut self.0, &mut io::sink()) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
    }
}

impl Bus for Client {
    fn config_write(&mut self, offset: u64, data: &[u8]) {
        self.write(CONFIG, offset, data);
    }

    fn bar_write(&mut self, offset: u64, data: &[u8]) {
        self.write(BAR, offset, data);
    }
}

fn request(input: &mut Input) -> (u16, Vec<u8>) {
    let page = |input: &mut Input| (input.below(20) * PAGE_SIZE) as u64;
    let (iova, len) = (BASE + page(input), page(input));
    let (offset, region, data) = (input.below(0x1100) as u64, input.pick(&[BAR, CONFIG]), input.bytes(8));
    let (command, mut body) = match input.below(6) {
        0 => (DMA_MAP, fields![32u32, input.pick(&[3u32, 1]), 0u64, iova, len]),
        1 => (DMA_UNMAP, fields![24u32, 0u32, iova, len]),
        2 => (SET_IRQS, fields![20u32, input.pick(&[0x24u32, 0x21]), 2u32, 0u32, input.below(3) as u32]),
        3 => (READ, fields![offset, region, data.len() as u32]),
        4 => (WRITE, [&fields![offset, region, data.len() as u32], data].concat()),
        _ => (input.below(16) as u16, fields![0u64, input.below(10) as u64]),
    };
    let word = input.below(body.len() / 8) * 8;
    match input.below(6) {
        3 => input.damage(&mut body),
        4 => body[word..word + 8].copy_from_slice(&input.edge().to_ne_bytes()),
        5 => body.truncate(input.below(body.len())),
        _ => {}
    }
    (command, body)
}

pub fn run(input: &mut Input) -> Reached {
    let mut client = Client(SERVER.with(|server| UnixStream::connect(&server.path)).unwrap());
    client.0.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let memory = Memory::new();
    client.call(VERSION, &[0; 4], &[]);
    client.call(
        DMA_MAP,
        &fields![32u32, 3u32, fence_bytes() as u64, BASE, BYTES as u64],
        &[memory.file.as_fd()],
    );
    let mut card = Card::start(client, memory, Network::Ipv4, PLAIN, ADDRESS);

    // Messages can map only this file, so none has a right to the fences of the other.
    let spare = memory_file(16 * PAGE_SIZE);
    let descriptors = [spare.as_fd(); MOST_DESCRIPTORS];
    while let Some(step) = input.step(32) {
        if step < 12 {
            card.post(input, Quality::Sound);
            card.poll();
            continue;
        }
        let (command, body) = request(input);
        if step < 31 {
            card.bus.call(command, &body, &descriptors[..input.pick(&[1, 0, 2])]);
        } else {
            let mut last = message(command, &body);
            input.damage(&mut last[..HEADER_BYTES]);
            card.bus.send(&last, &descriptors[..input.below(MOST_DESCRIPTORS + 1)]);
            break;
        }
    }
    card.bus.leave();
    card.poll();
    card.memory.check_fences();
    card.reached
}
