//! The `pthread_atfork` handlers.
//!
//! The child's may run with parts of the heap and of the statics missing, so it touches only pages of its own.

#![expect(unsafe_code, reason = "fork handlers")]

use std::cell::UnsafeCell;
use std::io::{self, Write};

use super::Policy;
use super::snapshot::ForkSnapshot;
use crate::dma::registry::{Locked, lock};
use crate::sys::{ForkGuard, PageAligned};

/// What the forking thread carries across the fork.
struct Forking {
    snapshot: Option<ForkSnapshot>,
    descriptors: ForkGuard,
    registry: Locked,
}

struct Slot(UnsafeCell<Option<Forking>>);

// SAFETY: only the thread that holds the registry's lock touches it.
unsafe impl Sync for Slot {}

static FORKING: PageAligned<Slot> = PageAligned(Slot(UnsafeCell::new(None)));

/// Registering at load leaves no moment at which a fork could miss the handlers. It also puts the child's ahead of
/// those that need their memory back, and the parent's around nicsim's, which stand in for the kernel.
#[used]
#[unsafe(link_section = ".init_array.00200")]
static REGISTER: extern "C" fn() = {
    extern "C" fn register() {
        // SAFETY: the handlers are functions of this library, and the C library forgets them if it is unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
    register
};

extern "C" fn before() {
    {
        // Idle pins are undone as the lock is released. Nothing enters the cache until the fork has ended.
        let mut registry = lock();
        registry.forks.begun += 1;
        registry.uncache_all();
    }
    let mut registry = lock();
    let descriptors = ForkGuard::new();
    let snapshot =
        if registry.forks.policy == Policy::Auto { ForkSnapshot::hide(&mut registry) } else { None };
    // SAFETY: this thread holds the lock.
    unsafe { FORKING.0.0.get().write(Some(Forking { snapshot, descriptors, registry })) };
}

fn take() -> Option<Forking> {
    // SAFETY: the C library calls the other handlers on the thread that ran `before`, which holds the lock.
    unsafe { (*FORKING.0.0.get()).take() }
}

extern "C" fn in_parent() {
    if let Some(mut forking) = take() {
        forking.registry.forks.ended += 1;
        let warnings = std::mem::take(&mut forking.registry.forks.warnings);
        drop(forking);
        warnings.iter().for_each(|message| warn(message));
    }
}

fn warn(message: &str) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!("{message}");
    } else {
        _ = writeln!(io::stderr(), "bareverbs: {message}");
    }
}

extern "C" fn in_child() {
    let Some(Forking { snapshot, descriptors, registry }) = take() else { return };
    // SAFETY: this is the child's only thread, and fork has not yet returned.
    unsafe {
        if let Some(snapshot) = snapshot {
            snapshot.restore();
        }
        descriptors.disown();
        registry.reset();
    }
}
