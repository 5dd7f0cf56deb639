//! A Unix socket's file: private to its owner, and gone with its user.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, fchmod};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, socket_with};

pub(crate) struct SocketFile {
    path: PathBuf,
    inode: u64,
}

/// Removes a socket that a killed process left, and nothing else.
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

impl SocketFile {
    pub(crate) fn bind(path: &Path, kind: SocketType) -> io::Result<(OwnedFd, Self)> {
        let address = SocketAddrUnix::new(path).map_err(|_| {
            io::Error::other("a socket's path may have at most 108 bytes; choose a shorter one")
        })?;
        clear(path)?;
        let socket = socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?;
        // Whoever can use the socket can reach a function, which is its owner's alone. The file takes this mode.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        bind(&socket, &address)?;
        Ok((socket, Self { path: std::path::absolute(path)?, inode: path.metadata()?.ino() }))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // Another file may have taken the name.
        let is_ours = |found: std::fs::Metadata| found.file_type().is_socket() && found.ino() == self.inode;
        if self.path.symlink_metadata().is_ok_and(is_ours) {
            // Whoever binds the path next clears it, should this fail.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_has_taken_the_name_is_left() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let first = SocketFile::bind(&path, SocketType::DGRAM).unwrap();
        std::fs::remove_file(&path).unwrap();
        let second = SocketFile::bind(&path, SocketType::DGRAM).unwrap();
        drop(first.1);
        assert!(path.exists());
        drop(second);
        assert!(!path.exists());
    }
}
