//! The process's record of lent memory. Fork marks and the cache both hang on its entries, under one lock.
//!
//! Nothing is asked of a device while the lock is held: its event thread may need the lock to answer.

#![expect(unsafe_code, reason = "replaces a lock in a forked child")]

use std::any::Any;
use std::cell::UnsafeCell;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Mutex, MutexGuard, PoisonError};

use slab::Slab;

use super::cache::{Cache, Cached};
use super::fork::Forks;
use super::layout::Layout;
use super::pin::LentPages;
use crate::error::Result;
use crate::sys::{PageAligned, ProcessLocal};

/// A local key over all of an entry's pages. Only the layer that made it knows its type.
pub(crate) type SpareKey = Box<dyn Any + Send>;

/// What an entry has on the device, in the order in which it must go.
#[derive(Default)]
pub(super) struct DeviceResources {
    /// One that only reads, and one that also writes.
    pub(super) keys: [Option<SpareKey>; 2],
    pub(super) pages: Option<ProcessLocal<LentPages>>,
}

/// One pin. It is in use, in the cache, or both.
pub(super) struct Entry {
    pub(super) pages: Range<usize>,
    pub(super) users: usize,
    /// Bytes that every user has lent. The rest of the pages may hold other data.
    pub(super) lent: Range<usize>,
    /// What is marked on its behalf.
    pub(super) mark: Option<Range<usize>>,
    pub(super) cached: Option<Cached>,
    pub(super) resources: DeviceResources,
}

pub(super) struct Registry {
    /// Boxed, so that the slab's spare room costs little.
    pub(super) entries: Slab<Box<Entry>>,
    pub(super) forks: Forks,
    pub(super) cache: Cache,
    pub(super) layout: Layout,
    /// Dropped as soon as the lock is released.
    discarded: Vec<DeviceResources>,
}

impl Registry {
    const fn new(forks: Forks, cache: Cache) -> Self {
        Self { entries: Slab::new(), forks, cache, layout: Layout::new(), discarded: Vec::new() }
    }

    /// Enters pages that are about to be pinned, so that no fork finds them pinned and unprotected.
    pub(super) fn enter(&mut self, pages: Range<usize>, lent: Range<usize>) -> Result<usize> {
        let resources = DeviceResources::default();
        let entry = Entry { pages, users: 1, lent, mark: None, cached: None, resources };
        let id = self.entries.insert(Box::new(entry));
        self.apply_policy(id).inspect_err(|_| self.remove(id))?;
        Ok(id)
    }

    /// Ends one use. `key` is kept for the next user who wants the same rights.
    #[inline(always)]
    pub(super) fn release(&mut self, id: usize, writable: bool, key: Option<SpareKey>) {
        let entry = self.entries.get_mut(id).expect("an entry outlives its users");
        entry.users -= 1;
        let rests =
            entry.cached.as_mut().is_some_and(|cached| self.cache.touch(cached)) && entry.mark.is_none();
        match &mut entry.resources.keys[usize::from(writable)] {
            vacancy @ None if rests => *vacancy = key,
            _ => self.release_slowly(id, writable, key),
        }
    }

    #[cold]
    #[inline(never)]
    fn release_slowly(&mut self, id: usize, writable: bool, key: Option<SpareKey>) {
        let entry = &mut *self.entries[id];
        match &mut entry.resources.keys[usize::from(writable)] {
            vacancy @ None => *vacancy = key,
            Some(_) => self.discarded.push(DeviceResources { keys: [key, None], pages: None }),
        }
        if entry.users > 0 {
            return;
        }
        let Some(cached) = &mut entry.cached else { return self.remove(id) };
        self.cache.enqueue(cached, id);
        if entry.mark.is_some() {
            // Idle memory may be freed or moved at any time, so it is never left marked.
            self.unmark(id);
            if !self.forks.kernel().copies_huge_pages() {
                // A raw `clone`, which `Hide` promises to cover, would take the pages unnoticed.
                self.uncache(id);
            }
        }
    }

    /// Removes an entry that is not cached.
    pub(super) fn remove(&mut self, id: usize) {
        self.unmark(id);
        self.discarded.push(self.entries.remove(id).resources);
    }
}

struct Global(UnsafeCell<Mutex<Registry>>);

// SAFETY: the cell is written only in a new child, which has one thread.
unsafe impl Sync for Global {}

static GLOBAL: PageAligned<Global> =
    PageAligned(Global(UnsafeCell::new(Mutex::new(Registry::new(Forks::new(), Cache::new())))));

/// The registry, locked.
pub(super) struct Locked(ManuallyDrop<MutexGuard<'static, Registry>>);

#[inline(always)]
pub(super) fn lock() -> Locked {
    // SAFETY: as for `Sync`.
    let mutex = unsafe { &*GLOBAL.0.0.get() };
    Locked(ManuallyDrop::new(mutex.lock().unwrap_or_else(PoisonError::into_inner)))
}

impl Locked {
    /// Starts afresh with the parent's settings. It touches no heap, and leaks what the parent had.
    ///
    /// # Safety
    ///
    /// The caller is the only thread of a child that has just been forked.
    pub(super) unsafe fn reset(self) {
        let fresh = Registry::new(self.forks.for_child(), self.cache.for_child());
        mem::forget(self);
        // SAFETY: whoever else referred to the lock stayed in the parent.
        unsafe { GLOBAL.0.0.get().write(Mutex::new(fresh)) };
    }
}

impl Deref for Locked {
    type Target = Registry;

    #[inline(always)]
    fn deref(&self) -> &Registry {
        &self.0
    }
}

impl DerefMut for Locked {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Registry {
        &mut self.0
    }
}

impl Drop for Locked {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the guard is not used again.
        let guard = unsafe { ManuallyDrop::take(&mut self.0) };
        if !guard.discarded.is_empty() {
            unlock_and_discard(guard);
        }
    }
}

#[inline(never)]
fn unlock_and_discard(mut guard: MutexGuard<'_, Registry>) {
    let discarded = mem::take(&mut guard.discarded);
    drop(guard);
    drop(discarded);
}
