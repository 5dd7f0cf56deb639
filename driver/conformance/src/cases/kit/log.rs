//! The warnings of the driver and the model, kept for a case to read.
#![allow(unsafe_code, reason = "makes a file in memory")]

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use crate::verdict::Checked;

/// A file needs no lock that a forked child could inherit, and takes the child's lines too.
static LOG: OnceLock<Arc<File>> = OnceLock::new();

pub fn start() -> Checked {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"log".as_ptr(), libc::MFD_CLOEXEC) };
    ensure!(descriptor >= 0, "no file for the log: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    let file = LOG.get_or_init(|| Arc::new(unsafe { File::from_raw_fd(descriptor) }));
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .without_time()
        .with_writer(file.clone())
        .init();
    Ok(())
}

pub fn lines() -> Vec<String> {
    let Some(file) = LOG.get() else { return Vec::new() };
    let mut bytes = vec![0; file.metadata().map_or(0, |metadata| metadata.len() as usize)];
    let len = file.read_at(&mut bytes, 0).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..len]).lines().map(|line| line.trim().to_owned()).collect()
}

/// How many lines have all of `words`.
pub fn count(words: &[&str]) -> usize {
    lines().iter().filter(|line| words.iter().all(|word| line.contains(word))).count()
}

/// Nothing has been logged, except that the model could not pin something.
#[track_caller]
pub fn is_quiet() -> Checked {
    let line = lines().into_iter().find(|line| !(line.contains("nicsim") && line.contains(" pin")));
    ensure!(line.is_none(), "a warning was logged: {}", line.unwrap_or_default());
    Ok(())
}
