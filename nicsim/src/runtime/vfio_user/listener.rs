//! The server's socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::event::PollFlags;
use rustix::net::{SocketType, listen};

use super::channel::{Ended, wait};
use crate::sys::socket_file::SocketFile;

const BACKLOG: i32 = 8;

pub(super) struct Listener {
    socket: UnixListener,
    pub path: PathBuf,
    _file: SocketFile,
}

impl Listener {
    pub fn bind(path: &Path) -> io::Result<Self> {
        let (socket, _file) = SocketFile::bind(path, SocketType::STREAM)?;
        listen(&socket, BACKLOG)?;
        Ok(Self { socket: socket.into(), path: path.to_owned(), _file })
    }

    pub fn accept(&self, stop: BorrowedFd) -> Result<OwnedFd, Ended> {
        wait(self.socket.as_fd(), PollFlags::IN, stop)?;
        Ok(self.socket.accept().map_err(Ended::Io)?.0.into())
    }
}
