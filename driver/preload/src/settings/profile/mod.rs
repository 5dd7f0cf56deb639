//! Profiles each device that the program opens, and keeps the process's file up to date.
//!
//! The file is written when a device closes, at exit, and each second, for a program that ends by a signal.

mod file;

use std::ops::Deref;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, process, ptr, thread};

use bareverbs::profile::{Profiler, Report};
use bareverbs::{Device, Result};

use self::file::ProfileFile;
use super::variables;
use crate::ffi::guard;

const WRITE_EVERY: Duration = Duration::from_secs(1);

/// The profile of one device, from when it is opened until this is dropped.
pub struct Profile {
    profiler: Arc<Profiler>,
    journal: &'static Journal,
}

/// The profiles of one process. A forked child makes its own, and never takes the lock of its parent's.
struct Journal {
    pid: u32,
    entries: Mutex<Entries>,
}

struct Entries {
    closed: Vec<(usize, Report)>,
    open: Vec<(usize, Arc<Profiler>)>,
    has_writer: bool,
    /// `None` once the process has begun to exit, or the file has failed.
    file: Option<ProfileFile>,
}

static JOURNAL: AtomicPtr<Journal> = AtomicPtr::new(ptr::null_mut());

impl Profile {
    pub(super) fn start(index: usize, device: &Device) -> Result<Option<Self>> {
        let Some(path) = env::var_os(variables::PROFILE).filter(|path| !path.is_empty()) else {
            return Ok(None);
        };
        let profiler = Arc::new(Profiler::new(device)?);
        let journal = Journal::of_this_process(ProfileFile::new(path.into()));
        if let Some(mut entries) = journal.entries() {
            entries.open.push((index, profiler.clone()));
            entries.has_writer = entries.has_writer || journal.start_writer();
        }
        Ok(Some(Self { profiler, journal }))
    }
}

impl Deref for Profile {
    type Target = Profiler;

    fn deref(&self) -> &Profiler {
        &self.profiler
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        let Some(mut entries) = self.journal.entries() else { return };
        let Entries { open, closed, .. } = &mut *entries;
        let this = open.extract_if(.., |(_, profiler)| Arc::ptr_eq(profiler, &self.profiler));
        closed.extend(this.filter_map(|entry| report_if_used(&entry)));
        entries.write();
    }
}

/// Many programs open a device once only to ask what it is.
fn report_if_used((index, profiler): &(usize, Arc<Profiler>)) -> Option<(usize, Report)> {
    Some((*index, profiler.report()))
        .filter(|(_, report)| report.counts.requests + report.counts.receives > 0)
}

impl Journal {
    fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or to a journal that is never freed.
        unsafe { JOURNAL.load(Ordering::Acquire).as_ref() }
    }

    fn of_this_process(file: ProfileFile) -> &'static Self {
        let entries = Entries { closed: Vec::new(), open: Vec::new(), has_writer: false, file: Some(file) };
        let old = Self::current();
        if let Some(own) = old.filter(|journal| journal.pid == process::id()) {
            return own;
        }
        let new = Box::leak(Box::new(Self { pid: process::id(), entries: Mutex::new(entries) }));
        let old = old.map_or(ptr::null_mut(), |old| ptr::from_ref(old).cast_mut());
        if JOURNAL.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_ok() && old.is_null() {
            // SAFETY: the handler is a function of this library, which is never unloaded.
            unsafe { libc::atexit(Self::at_exit) };
        }
        Self::current().unwrap_or(new)
    }

    fn entries(&self) -> Option<MutexGuard<'_, Entries>> {
        (self.pid == process::id()).then(|| self.entries.lock().unwrap_or_else(PoisonError::into_inner))
    }

    extern "C" fn at_exit() {
        guard::status(|| {
            if let Some(mut entries) = Self::current().and_then(Self::entries) {
                entries.write();
                entries.file = None;
            }
            Ok(())
        });
    }

    /// Starts a thread that ends when no device is open.
    fn start_writer(&'static self) -> bool {
        let write = move || {
            loop {
                thread::sleep(WRITE_EVERY);
                let Some(mut entries) = self.entries() else { return };
                entries.has_writer = !entries.open.is_empty();
                if !entries.has_writer {
                    return;
                }
                entries.write();
            }
        };
        thread::Builder::new().name("bareverbs-prof".into()).spawn(write).is_ok()
    }
}

impl Entries {
    fn write(&mut self) {
        let Some(file) = &mut self.file else { return };
        let reports: Vec<_> =
            self.closed.iter().cloned().chain(self.open.iter().filter_map(report_if_used)).collect();
        if !reports.is_empty()
            && let Err(error) = file.write(reports)
        {
            tracing::warn!(target: "bareverbs", "cannot write the profile {}: {error}", file.path().display());
            self.file = None;
        }
    }
}
