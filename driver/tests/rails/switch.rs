//! A switch between simulated functions, whose fault a test starts and ends when it likes.

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use bareverbs::rails::Rail;
use bareverbs::testing::Fabric;
use tempfile::TempDir;

use crate::support::sim;

pub const SERVER: u8 = 1;
/// Where the transport header starts, after those of Ethernet, IPv4 and UDP.
const OPCODE: usize = 42;
/// Where a read request has its key, and the top of its address.
pub const KEY: usize = OPCODE + 20;
pub const ADDRESS: usize = OPCODE + 12;

pub struct Frame(Vec<u8>);

impl Frame {
    /// A function's MAC ends as its address does.
    pub fn is_from(&self, host: u8) -> bool {
        self.0[11] == host
    }

    pub fn is_read_request(&self) -> bool {
        self.0[OPCODE] == 0x0c
    }

    pub fn is_read_response(&self) -> bool {
        (0x0d..=0x10).contains(&self.0[OPCODE])
    }

    pub fn is_long(&self) -> bool {
        self.0.len() > 1000
    }

    /// Changes a byte, and the invariant CRC by as much as that changes it.
    fn spoil(&mut self, offset: usize) {
        let (bytes, icrc) = self.0.split_last_chunk_mut().unwrap();
        let before = crc32fast::hash(bytes);
        bytes[offset] ^= 0x55;
        *icrc = (u32::from_le_bytes(*icrc) ^ before ^ crc32fast::hash(bytes)).to_le_bytes();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Pass,
    Lose,
    /// Until the switch is mended.
    Hold,
    Spoil(usize),
}

type Fault = Box<dyn FnMut(&Frame) -> Fate + Send>;

#[derive(Default)]
struct State {
    fault: Option<Fault>,
    fired: usize,
    held: Vec<Frame>,
}

pub struct Switch {
    folder: TempDir,
    socket: UnixDatagram,
    state: Arc<Mutex<State>>,
}

fn forward(socket: &UnixDatagram, folder: &Path, frame: &Frame) {
    // The function may have gone.
    _ = socket.send_to(&frame.0, folder.join(frame.0[5].to_string()));
}

impl Switch {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (path, state) = (folder.path().to_owned(), Arc::<Mutex<State>>::default());
        let socket = UnixDatagram::bind(path.join("switch")).unwrap();
        let switch = Self { folder, socket: socket.try_clone().unwrap(), state: state.clone() };
        thread::spawn(move || {
            let mut bytes = [0; 9000];
            while let Ok(len @ 1..) = socket.recv(&mut bytes) {
                let (mut frame, mut state) = (Frame(bytes[..len].to_vec()), state.lock().unwrap());
                let fate = state.fault.as_mut().map_or(Fate::Pass, |fault| fault(&frame));
                state.fired += usize::from(fate != Fate::Pass);
                match fate {
                    Fate::Pass => forward(&socket, &path, &frame),
                    Fate::Lose => {}
                    Fate::Hold => state.held.push(frame),
                    Fate::Spoil(offset) => {
                        frame.spoil(offset);
                        forward(&socket, &path, &frame);
                    }
                }
            }
        });
        switch
    }

    /// A function named `host{host}`. Those that share a fabric reach each other without the switch.
    pub fn rail(&self, fabric: &Fabric, host: u8) -> Rail {
        let folder = self.folder.path().display();
        sim(
            fabric,
            &format!("name=host{host},address=127.9.9.{host},unix={folder}/{host},peer={folder}/switch"),
        )
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn set_fault(&self, fault: impl FnMut(&Frame) -> Fate + Send + 'static) {
        *self.state() = State { fault: Some(Box::new(fault)), ..State::default() };
    }

    /// The frames that the last fault did not let pass untouched.
    pub fn fired(&self) -> usize {
        self.state().fired
    }

    pub fn mend(&self) {
        let mut state = self.state();
        state.fault = None;
        state.held.drain(..).for_each(|frame| forward(&self.socket, self.folder.path(), &frame));
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        self.socket.shutdown(std::net::Shutdown::Read).unwrap();
    }
}
