//! The page by which a function is found, woken, and known to be alive.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicU32;

use super::roster::Card;
use super::sys::{Shareable, SharedMemory};
use crate::bell::Bell;

#[repr(C)]
struct Page {
    bell: Bell,
    /// Counts the rings and requests that have been sent to the function's socket.
    knocks: AtomicU32,
    card: Card,
}

// SAFETY: it is made of atomics, for which any bytes are valid.
#[allow(unsafe_code, reason = "describes shared memory")]
unsafe impl Shareable for Page {}

/// Tells apart functions that have had the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Incarnation(u64);

pub(crate) struct Beacon {
    page: SharedMemory<Page>,
    pub(super) incarnation: Incarnation,
}

impl Beacon {
    /// Makes the file and locks it. Only the mapping keeps the lock, so no child inherits it and death releases it.
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let mut file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path)?;
        // Writing takes the space now, where a full file system is an error and not SIGBUS.
        let made = file
            .write_all(&[0; size_of::<Page>()])
            .and_then(|()| file.lock())
            .and_then(|()| Self::map(&file));
        made.inspect_err(|_| drop(std::fs::remove_file(path)))
    }

    /// Maps the beacon of a function that is alive.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Self::map(&open_if_locked(path)?)
    }

    /// Whether the function that had the file, or the given incarnation of it, is known to have gone.
    pub(super) fn is_gone(path: &Path, incarnation: Option<Incarnation>) -> bool {
        match open_if_locked(path).and_then(|file| file.metadata()) {
            Ok(found) => incarnation.is_some_and(|known| known.0 != found.ino()),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }

    fn map(file: &File) -> io::Result<Self> {
        Ok(Self { page: SharedMemory::map(file)?, incarnation: Incarnation(file.metadata()?.ino()) })
    }

    #[inline(always)]
    pub(crate) fn bell(&self) -> &Bell {
        &self.page.bell
    }

    pub(super) fn card(&self) -> &Card {
        &self.page.card
    }

    #[inline(always)]
    pub(super) fn knocks(&self) -> &AtomicU32 {
        &self.page.knocks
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
