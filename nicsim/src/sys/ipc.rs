//! The system calls under the fabric: shared mappings, sealed memory files and passing descriptors.

#![allow(unsafe_code, reason = "shared mappings and system calls")]

use std::cell::Cell;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};

pub(crate) fn user_id() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

/// A type that can lie in memory which another process writes.
///
/// # Safety
/// Any bytes must be a valid value, every field must be an atomic or an `UnsafeCell`, and a page's alignment must
/// be enough.
pub(crate) unsafe trait Shareable {}

/// A file's contents as a `T`, which a forked child does not get.
pub(crate) struct SharedMemory<T> {
    map: MmapRaw,
    _type: PhantomData<fn() -> T>,
}

impl<T: Shareable> SharedMemory<T> {
    pub(crate) fn map(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() < size_of::<T>() as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let map = MmapOptions::new().len(size_of::<T>()).map_raw(file)?;
        map.advise(Advice::DontFork)?;
        Ok(Self { map, _type: PhantomData })
    }

    /// Zeroed memory that takes no room in any file system, cannot shrink, and goes when its last user does.
    pub(crate) fn anonymous() -> io::Result<(Self, File)> {
        let file = File::from(rustix::fs::memfd_create(
            "nicsim-ring",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        file.set_len(size_of::<T>() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok((Self::map(&file)?, file))
    }

    /// Maps what [`anonymous`](Self::anonymous) made in another process.
    pub(crate) fn map_sealed(file: &File) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Self::map(file)
    }

    /// Frees the whole pages from `offset` on, which then read as zeroes in every process.
    pub(crate) fn discard_from(&self, offset: usize) {
        let start = offset.next_multiple_of(rustix::param::page_size());
        if start >= self.map.len() {
            return;
        }
        // SAFETY: to a reference into the mapping, this is another process's write. If it fails, the pages stay.
        let _ = unsafe {
            self.map.unchecked_advise_range(UncheckedAdvice::Remove, start, self.map.len() - start)
        };
    }

    /// Moves another mapping to this one's address, in its place.
    pub(crate) fn replace_with(&self, other: Self) -> io::Result<()> {
        let (from, to, len) = (other.map.as_mut_ptr().cast(), self.map.as_mut_ptr(), size_of::<T>());
        // SAFETY: both are whole mappings of ours. To a reference into this one, the change is another process's write.
        if unsafe { libc::mremap(from, len, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, to) }
            == libc::MAP_FAILED
        {
            return Err(io::Error::last_os_error());
        }
        std::mem::forget(other);
        Ok(())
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

/// A file with these bytes, which is in no file system.
pub(crate) fn memory_file(bytes: &[u8]) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("nicsim-backlog", MemfdFlags::CLOEXEC)?);
    file.write_all_at(bytes, 0).map(|()| file)
}

/// Stores the calling thread's id in `word`, which the kernel changes to `FUTEX_OWNER_DIED` however the thread ends.
///
/// # Safety
/// The word must outlive the thread.
pub(crate) unsafe fn hold_until_exit(word: &AtomicU32) {
    thread_local! {
        /// The kernel's `robust_list_head`: the list, the offset from an entry to its word, and a pending entry.
        static HEAD: Cell<[usize; 3]> = const { Cell::new([0; 3]) };
    }
    HEAD.with(|head| {
        head.set([head.as_ptr().addr(), 0, word.as_ptr().addr()]);
        // SAFETY: the head lasts as long as the thread, and the caller vouches for the word.
        if unsafe { libc::syscall(libc::SYS_set_robust_list, head.as_ptr(), size_of_val(head)) } == 0 {
            // SAFETY: it takes nothing and cannot fail.
            word.store(unsafe { libc::gettid() } as u32, Ordering::Release);
        }
    });
}

/// Whether the process or the machine is out of descriptors or of memory, which may pass.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}

/// A descriptor that is given up for a moment when the process has no other. A card needs none to meet a new peer.
#[derive(Default)]
pub(crate) struct SpareDescriptor(Option<File>);

impl SpareDescriptor {
    pub(crate) fn refill(&mut self) {
        self.0 = self.0.take().or_else(|| File::open("/").ok());
    }

    /// Runs `work`, which has one descriptor open at a time, and runs it again if it found none.
    pub(crate) fn lend<T>(&mut self, mut work: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let result = match work() {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) && self.0.take().is_some() => {
                work()
            }
            result => result,
        };
        self.refill();
        result
    }
}

/// An exclusive lock. It is released explicitly, because a child forked meanwhile shares the descriptor.
pub(crate) struct FileLock(File);

impl FileLock {
    pub(crate) fn wait_for(file: File) -> io::Result<Self> {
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
pub(crate) fn send_file(socket: &UnixDatagram, to: &Path, message: &[u8], file: &File) -> io::Result<()> {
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

/// Reads a waiting message without taking it, and returns its length and its descriptor. Taking it would lose the
/// descriptor for good if the process had no room for one.
pub(crate) fn peek_file(socket: &UnixDatagram, message: &mut [u8]) -> io::Result<(usize, Option<File>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(message)], &mut control, flags)?;
    let file = control.drain().find_map(|part| match part {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    if file.is_none() && received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    Ok((received.bytes, file.map(File::from)))
}

pub(crate) fn discard_message(socket: &UnixDatagram) -> io::Result<()> {
    rustix::net::recv(socket, &mut [0; 0], RecvFlags::DONTWAIT)?;
    Ok(())
}
