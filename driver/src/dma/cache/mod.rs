//! The registration cache, which keeps lent memory pinned for its next use.
//!
//! [`lend`](crate::ProtectionDomain::lend) and [`register_cached`](crate::ProtectionDomain::register_cached) go
//! through it. It keeps the pin, the IOMMU mapping and a local key, and never a key that peers can use. There is
//! one for the process, and an entry goes with its protection domain.
//!
//! Only private anonymous memory is cached, and only while a userfaultfd [`monitor`] reports what is unmapped.
//! Everything else is registered on each use.

mod hints;
mod index;
mod monitor;
mod store;
mod userfaultfd;

pub use monitor::Unavailable;
pub(super) use store::{Cache, Cached};
pub(crate) use store::{CachePartition, with_room};

use super::registry::lock;

/// The most that the cache holds, in use and idle together. By default, 1 GiB in 4,096 entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    bytes: u64,
    entries: u64,
}

impl Limits {
    /// Nothing is cached, and no monitor is started.
    pub const OFF: Self = Self { bytes: 0, entries: 0 };
    const DEFAULT: Self = Self { bytes: 1 << 30, entries: 4096 };

    /// Bounds the pinned bytes.
    #[must_use]
    pub const fn bytes(self, bytes: u64) -> Self {
        Self { bytes, ..self }
    }

    /// Bounds the entries. Each takes one IOMMU mapping.
    #[must_use]
    pub const fn entries(self, entries: u64) -> Self {
        Self { entries, ..self }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// What the cache has done in this process, and what is pinned now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Registrations that found their pages pinned.
    pub hits: u64,
    /// Registrations through the cache that did not.
    pub misses: u64,
    /// Idle entries dropped to make room.
    pub evictions: u64,
    /// Entries dropped because their memory was unmapped, moved or discarded.
    pub invalidations: u64,
    /// The entries now in the cache, in use or idle.
    pub entries: u64,
    /// The IOMMU mappings of lent memory, cached or not.
    pub mappings: u64,
    /// Their bytes.
    pub pinned_bytes: u64,
    /// The part of those that only the cache holds.
    pub idle_bytes: u64,
}

/// Sets the limits, and evicts what is beyond them.
pub fn set_limits(limits: Limits) {
    lock().set_limits(limits);
}

/// The limits in force.
pub fn limits() -> Limits {
    lock().cache.limits
}

/// Reads the counters. It visits every registration.
pub fn counters() -> Counters {
    lock().counters()
}

/// Empties the cache. Idle memory is unpinned now, and the rest when its use ends.
pub fn flush() {
    lock().uncache_all();
}

/// Starts the monitor if need be, or says why there is none.
pub fn monitor() -> Result<(), Unavailable> {
    lock().cache.monitor().map(drop)
}

/// Says whether every hit asks the kernel, with one system call, if an unmap is still under way. By default it does.
///
/// The kernel reports an unmap just after the address has become free. A thread that maps and lends that address
/// before another thread's `munmap` has returned would otherwise be given the old pages, and send stale bytes.
/// Switch it off only if memory is always freed by the thread that lent it, and never replaced with `SHM_REMAP`. A hit
/// then makes no system call, unless the device may write, another thread used the entry last or memory was
/// invalidated lately.
pub fn check_every_hit(check: bool) {
    lock().cache.check_every_hit(check);
}

/// Makes the monitor throw its events away, so that a control can show what they prevent.
///
/// # Safety
///
/// While it is deaf, no cached memory may move, since a loan could then reach the pages at their new address.
#[doc(hidden)]
#[expect(unsafe_code, reason = "a stale pin reaches memory that was not lent")]
pub unsafe fn deafen_monitor(deaf: bool) {
    if let Ok(monitor) = lock().cache.monitor() {
        monitor.deafen(deaf);
    }
}

/// Ends the monitor's thread as a failure would.
#[doc(hidden)]
pub fn kill_monitor() {
    if let Ok(monitor) = lock().cache.monitor() {
        monitor.kill();
    }
}
