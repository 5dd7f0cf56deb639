//! What strict functions do when the process forks: model an old kernel, and keep their pins from the child.

#![allow(unsafe_code, reason = "fork handlers")]

use std::cell::RefCell;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::lock;
use super::pages::{Pages, Piece, Shared};

type Functions = Vec<Weak<Shared>>;

static FUNCTIONS: Mutex<Functions> = Mutex::new(Vec::new());
static ANY_ENROLLED: AtomicBool = AtomicBool::new(false);

/// What the forking thread carries across the fork.
struct Forking {
    functions: MutexGuard<'static, Functions>,
    /// Keeps the descriptors open, so that their numbers mean the same in the child. With each, what is to
    /// be pinned again.
    ledgers: Vec<(Pages, Vec<Piece>)>,
    descriptors: Vec<RawFd>,
}

thread_local! {
    static FORKING: RefCell<Option<Forking>> = const { RefCell::new(None) };
}

/// These handlers stand in for the kernel, so they must run closer to the fork than a driver's. The first to be
/// registered do, which is why this happens early in the program's loading.
#[used]
#[unsafe(link_section = ".init_array.00101")]
static REGISTER_FIRST: extern "C" fn() = {
    extern "C" fn register() {
        // SAFETY: the handlers are functions of this library, and the C library forgets them if it is unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), None) };
    }
    register
};

/// The child's handler reads the heap, so it is best run after a driver's has given back the pages that it hid.
#[used]
#[unsafe(link_section = ".init_array")]
static REGISTER_LAST: extern "C" fn() = {
    extern "C" fn register() {
        // SAFETY: as above.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    register
};

pub(super) fn register(pages: &Pages) {
    ANY_ENROLLED.store(true, Ordering::SeqCst);
    let mut functions = lock(&FUNCTIONS);
    functions.retain(|function| function.strong_count() > 0);
    functions.push(Arc::downgrade(&pages.0));
}

/// Keeps other threads from forking for as long as the result lives. Take it before a ledger's lock.
pub(super) fn hold_off() -> impl Sized {
    lock(&FUNCTIONS)
}

extern "C" fn before() {
    if !ANY_ENROLLED.load(Ordering::SeqCst) {
        return;
    }
    let functions = lock(&FUNCTIONS);
    let prepare = |pages: Pages| (pages.clone(), pages.before_fork());
    let ledgers: Vec<_> = functions.iter().filter_map(Weak::upgrade).map(Pages).map(prepare).collect();
    let descriptors = ledgers.iter().flat_map(|(pages, _)| pages.descriptors()).collect();
    let _ = FORKING.try_with(|slot| slot.replace(Some(Forking { functions, ledgers, descriptors })));
}

fn forking() -> Option<Forking> {
    ANY_ENROLLED.load(Ordering::SeqCst).then(|| FORKING.try_with(RefCell::take).ok().flatten())?
}

extern "C" fn in_parent() {
    if let Some(forking) = forking() {
        forking.ledgers.iter().for_each(|(pages, unpinned)| pages.after_fork(unpinned));
    }
}

extern "C" fn in_child() {
    let Some(Forking { mut functions, ledgers, descriptors }) = forking() else { return };
    for &descriptor in &descriptors {
        // SAFETY: the ledgers that own the descriptors are forgotten below, and so never use or close them.
        unsafe { libc::close(descriptor) };
    }
    functions.clear();
    std::mem::forget(ledgers);
}
