//! The system calls under the fabric: shared mappings, sealed memory files and passing descriptors.

#![allow(unsafe_code, reason = "shared mappings and system calls")]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketAddrUnix,
};

pub(super) fn user_id() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

/// A type that can lie in memory which another process writes.
///
/// # Safety
/// Any bytes must be a valid value, every field must be an atomic or an `UnsafeCell`, and a page's alignment must
/// be enough.
pub(super) unsafe trait Shareable {}

/// A file's contents as a `T`, which a forked child does not get.
pub(super) struct SharedMemory<T> {
    map: MmapRaw,
    _type: PhantomData<fn() -> T>,
}

impl<T: Shareable> SharedMemory<T> {
    pub(super) fn map(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() < size_of::<T>() as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let map = MmapOptions::new().len(size_of::<T>()).map_raw(file)?;
        map.advise(Advice::DontFork)?;
        Ok(Self { map, _type: PhantomData })
    }

    /// Zeroed memory that takes no room in any file system, cannot shrink, and goes when its last user does.
    pub(super) fn anonymous() -> io::Result<(Self, File)> {
        let file = File::from(rustix::fs::memfd_create(
            "nicsim-ring",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        file.set_len(size_of::<T>() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps what [`anonymous`](Self::anonymous) made in another process.
    pub(super) fn map_sealed(file: &File) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Self::map(file)
    }
}

impl<T: Shareable> Deref for SharedMemory<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and as long as a `T`, which is `Shareable`.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

/// An exclusive lock. It is released explicitly, because a child forked meanwhile shares the descriptor.
pub(super) struct FileLock(File);

impl FileLock {
    pub(super) fn wait_for(file: File) -> io::Result<Self> {
        loop {
            match file.lock() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                locked => return locked.map(|()| Self(file)),
            }
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Sends a message with a descriptor, without waiting.
pub(super) fn send_file(socket: &UnixDatagram, to: &Path, message: &[u8], file: &File) -> io::Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg_addr(
        socket,
        &SocketAddrUnix::new(to)?,
        &[IoSlice::new(message)],
        &mut control,
        flags,
    )?;
    Ok(())
}

/// Takes a waiting message, and returns its length and its descriptor.
pub(super) fn receive_file(socket: &UnixDatagram, message: &mut [u8]) -> io::Result<(usize, Option<File>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let len = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(message)], &mut control, flags)?.bytes;
    let file = control.drain().find_map(|part| match part {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((len, file.map(File::from)))
}
