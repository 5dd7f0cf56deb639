//! The server's socket: private to its owner, and gone with the server.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};

use rustix::event::PollFlags;
use rustix::fs::{Mode, fchmod};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, listen, socket_with};

use super::channel::{Ended, wait};

const BACKLOG: i32 = 8;

pub(super) struct Listener {
    socket: UnixListener,
    pub path: PathBuf,
}

/// Removes a socket that a killed server left, and nothing else.
fn clear(path: &Path) -> io::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if !found.file_type().is_socket() {
        return Err(io::Error::other("a file that is not a socket has that name; choose another"));
    }
    // A live stream socket rejects a datagram's type at once, without seeing a client come and go.
    match UnixDatagram::unbound()?.connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => std::fs::remove_file(path),
        _ => Err(io::Error::other("another server has that socket; stop it, or choose another name")),
    }
}

impl Listener {
    pub fn bind(path: &Path) -> io::Result<Self> {
        let address = SocketAddrUnix::new(path).map_err(|_| {
            io::Error::other("a socket's path may have at most 108 bytes; choose a shorter one")
        })?;
        clear(path)?;
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // A client can reach the whole fabric, which is its owner's alone. The file takes the socket's mode.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        bind(&socket, &address)?;
        listen(&socket, BACKLOG)?;
        Ok(Self { socket: socket.into(), path: path.to_owned() })
    }

    pub fn accept(&self, stop: BorrowedFd) -> Result<OwnedFd, Ended> {
        wait(self.socket.as_fd(), PollFlags::IN, stop)?;
        Ok(self.socket.accept().map_err(Ended::Io)?.0.into())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Whoever binds the path next clears it, should this fail.
        let _ = std::fs::remove_file(&self.path);
    }
}
