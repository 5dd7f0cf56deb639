//! The page by which a function is found, woken, and known to be alive.

use std::fs::{File, OpenOptions, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use libc::FUTEX_OWNER_DIED;

use super::registry::Identity;
use super::ring::VERSION;
use crate::sys::ipc::{self, Shareable, SharedMemory};
use crate::sys::parker::{Parker, SleepState};

#[repr(C)]
struct Page {
    parker: Parker,
    /// Counts the rings and requests that have been sent to the function's socket.
    notifications: AtomicU32,
    /// A bit for each ring that the function does not poll and that has had frames. Rings may share one.
    notices: AtomicU64,
    identity: Identity,
    /// Tells apart functions that have had the same address.
    incarnation: AtomicU64,
    /// A robust futex, which the function's thread holds. Zero until it does, and the file's lock stands in.
    owner: AtomicU32,
    /// The file was removed, and the function has made another. `owner` then reads as dead here.
    moved: AtomicU8,
    version: AtomicU8,
}

// SAFETY: it is made of atomics, for which any bytes are valid.
#[allow(unsafe_code, reason = "describes shared memory")]
unsafe impl Shareable for Page {}

pub(crate) struct PresencePage {
    page: SharedMemory<Page>,
}

impl PresencePage {
    /// Makes the file and locks it. Only the mapping keeps the lock, so no child inherits it and death releases it.
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let mut file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path)?;
        // Writing takes the space now, where a full file system is an error and not SIGBUS.
        let made = file
            .write_all(&[0; size_of::<Page>()])
            .and_then(|()| file.lock())
            .and_then(|()| Self::map(&file));
        let presence = made.inspect_err(|_| drop(std::fs::remove_file(path)))?;
        presence.page.incarnation.store(RandomState::new().hash_one(std::process::id()), Relaxed);
        presence.page.version.store(VERSION, Release);
        Ok(presence)
    }

    /// Maps the presence page of a function that is alive. One of another version of nicsim is `InvalidData`.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let presence = Self::map(&open_if_locked(path)?).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::ErrorKind::InvalidData.into(),
            _ => error,
        })?;
        match presence.page.version.load(Acquire) {
            VERSION if !presence.has_ended() => Ok(presence),
            VERSION | 0 => Err(io::ErrorKind::NotFound.into()),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Whether the function that had the file is known to have gone.
    pub(super) fn is_gone(path: &Path) -> bool {
        open_if_locked(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    fn map(file: &File) -> io::Result<Self> {
        Ok(Self { page: SharedMemory::map(file)? })
    }

    /// From now on the function counts as alive for just as long as the calling thread, which takes no file to tell.
    ///
    /// # Safety
    /// The presence page must outlive the thread.
    #[allow(unsafe_code, reason = "passes the caller's promise on")]
    pub(crate) unsafe fn live_with_this_thread(&self) {
        // SAFETY: the contract is the same.
        unsafe { ipc::hold_until_exit(&self.page.owner) }
    }

    /// Whether this page is no longer that of a living function. [`is_alive`](Self::is_alive) has the last word.
    #[inline(always)]
    pub(super) fn has_ended(&self) -> bool {
        self.page.owner.load(Acquire) & FUTEX_OWNER_DIED != 0
    }

    /// Whether the function lives. If it has moved to a new file, this follows it.
    pub(super) fn is_alive(&mut self, path: impl FnOnce() -> PathBuf) -> bool {
        let owner = self.page.owner.load(Acquire);
        if owner != 0 && (owner & FUTEX_OWNER_DIED == 0 || self.page.moved.load(Relaxed) == 0) {
            return owner & FUTEX_OWNER_DIED == 0;
        }
        match Self::open(&path()) {
            Ok(found) if found.page.incarnation.load(Relaxed) == self.page.incarnation.load(Relaxed) => {
                if owner != 0 {
                    *self = found;
                    // The old page woke nobody.
                    self.notify();
                }
                true
            }
            Ok(_) => false,
            Err(error) => !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData),
        }
    }

    /// Puts a new file's page in the place of this one, whose file was removed. The model must be held, so that its
    /// thread cannot park meanwhile.
    pub(super) fn move_to(&self, new: Self) -> io::Result<()> {
        let owner = self.page.owner.load(Relaxed);
        new.page.incarnation.store(self.page.incarnation.load(Relaxed), Relaxed);
        new.page.notifications.fetch_add(self.page.notifications.load(Relaxed), Relaxed);
        new.identity().copy_from(self.identity());
        self.parker().unpark(SleepState::Nap);
        self.page.moved.store(1, Relaxed);
        self.page.owner.store(FUTEX_OWNER_DIED, Release);
        let moved = self.page.replace_with(new.page);
        self.page.moved.store(0, Relaxed);
        self.page.owner.store(owner, Release);
        self.notify();
        moved
    }

    /// Tells the function that its socket has a message.
    pub(super) fn notify(&self) {
        self.page.notifications.fetch_add(1, Release);
        self.parker().unpark(SleepState::OnCall);
    }

    /// Tells the function that a ring which it does not poll has frames.
    #[cold]
    pub(super) fn give_notice(&self, bit: u64) {
        self.page.notices.fetch_or(bit, Release);
        self.parker().unpark(SleepState::OnCall);
    }

    #[inline(always)]
    pub(super) fn notices(&self) -> &AtomicU64 {
        &self.page.notices
    }

    #[inline(always)]
    pub(crate) fn parker(&self) -> &Parker {
        &self.page.parker
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.page.identity
    }

    #[inline(always)]
    pub(super) fn notifications(&self) -> &AtomicU32 {
        &self.page.notifications
    }
}

/// A file that nobody has locked counts as not found.
fn open_if_locked(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().read(true).write(true).open(path)?;
    match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => Ok(file),
        Err(TryLockError::Error(error)) => Err(error),
        Ok(()) => Err(io::ErrorKind::NotFound.into()),
    }
}
