//! The application's handle to a session, which outlives it to say how it ended.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use super::{BondError, Cause, Result};

/// Another bond that this one is connected to. Clones are equal, and dropping them disconnects nothing.
#[derive(Clone)]
pub struct Peer(Arc<Shared>);

/// The bond's lock orders every access.
#[derive(Default)]
struct Shared {
    number: u64,
    established: AtomicBool,
    posted: AtomicU64,
    taken: AtomicU64,
    end: OnceLock<Cause>,
}

impl Peer {
    pub(super) fn new(number: u64) -> Self {
        Self(Arc::new(Shared { number, ..Shared::default() }))
    }

    #[inline]
    pub(super) fn number(&self) -> u64 {
        self.0.number
    }

    pub(super) fn establish(&self) {
        self.0.established.store(true, Relaxed);
    }

    /// Whether a rail has ever been up.
    pub(super) fn is_established(&self) -> bool {
        self.0.established.load(Relaxed)
    }

    pub(super) fn posted(&self) -> u64 {
        self.0.posted.load(Relaxed)
    }

    #[inline]
    pub(super) fn set_posted(&self, count: u64) {
        self.0.posted.store(count, Relaxed);
    }

    pub(super) fn set_taken(&self, count: u64) {
        self.0.taken.store(count, Relaxed);
    }

    pub(super) fn end(&self, cause: Cause) {
        self.0.end.get_or_init(|| cause);
    }

    /// The error for a bond that has no session with it.
    pub(super) fn absence(&self) -> BondError {
        match self.0.end.get() {
            Some(&cause) => BondError::Ended { peer: self.clone(), cause },
            None => BondError::UnknownPeer(self.clone()),
        }
    }

    /// Whether its bond has taken the first `count` messages. An error means that this will never be known.
    pub(super) fn has_taken(&self, count: u64) -> Result<bool> {
        match (count.saturating_sub(self.0.taken.load(Relaxed)), self.0.end.get()) {
            (0, _) => Ok(true),
            (_, None) => Ok(false),
            (messages, Some(&cause)) => {
                Err(BondError::DeliveryUnknown { peer: self.clone(), messages, cause })
            }
        }
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.number() == other.number()
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.number().hash(state);
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {:06x}", self.number() & 0xff_ffff)
    }
}
