//! Set-up that the tests share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bareverbs::{Completion, Connection, Device, ProtectionDomain, cache, fork, raw};
use procfs_core::FromRead;
use procfs_core::process::{MemoryMaps, VmFlags};

/// A connected pair, and the sole use of the process's policy and cache, which start from their defaults.
pub struct Rig {
    pub alice: Connection,
    pub bob: Connection,
    pub domain: ProtectionDomain,
    _turn: MutexGuard<'static, ()>,
}

pub fn rig() -> Rig {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    fork::set_policy(fork::Policy::Auto).unwrap();
    fork::assume_legacy_kernel(false);
    cache::set_limits(cache::Limits::default());
    let domain = open("");
    let (alice, bob) = domain.loopback().unwrap();
    Rig { alice, bob, domain, _turn }
}

pub fn open(options: &str) -> ProtectionDomain {
    let spec = format!("sim:fabric=lent-{}{options}", std::process::id());
    Device::open(&spec).unwrap().protection_domain().unwrap()
}

/// The next completion, whatever its status.
#[track_caller]
pub fn next(connection: &mut Connection) -> Completion {
    connection.queues().1.wait(Duration::from_secs(60)).unwrap().expect("no completion came")
}

pub fn page() -> usize {
    raw::page_size((&raw const *Box::new(0u8)).cast())
}

/// For each of `pages` pages at `start`, whether it is mapped with `MADV_DONTFORK`.
pub fn marks(start: *const u8, pages: usize) -> Vec<bool> {
    let mut marked = MemoryMaps::from_file("/proc/self/smaps").unwrap().0;
    marked.retain(|map| map.extension.vm_flags.contains(VmFlags::DC));
    let addresses = (start.addr() as u64..).step_by(page()).take(pages);
    addresses
        .map(|address| marked.iter().any(|map| (map.address.0..map.address.1).contains(&address)))
        .collect()
}

/// Whether `check` holds in a forked child.
pub fn in_child(check: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: the child never returns into the test harness, and `status` outlives the call.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!catch_unwind(AssertUnwindSafe(check)).unwrap_or(false))),
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    status == 0
}
