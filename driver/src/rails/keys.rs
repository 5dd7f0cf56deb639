//! The keys by which rails reach a message. Each rail's worker makes and destroys them, and holds the memory meanwhile.

#![expect(unsafe_code, reason = "registers messages where they lie")]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;

use super::protocol::net::RailId;
use super::provider::{RdmaRail, Worker};
use crate::sys::lock;
use crate::verbs::raw::{MemoryKey, Rights};
use crate::verbs::{ProtectionDomain, Remote};

/// Whose the memory is, which says who waits for a key to go.
#[derive(Clone, Copy)]
pub enum KeyOwner {
    /// Nobody waits.
    Bond,
    /// A flush waits, unless the firmware is slow.
    Poster,
    /// The send waits, since it only borrows the bytes.
    Lender,
}

/// Bytes, and what keeps them mapped.
pub struct Span {
    pub bytes: *mut [u8],
    pub _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the pointer is only handed to the device.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

#[derive(Default)]
struct Registration {
    /// Until the worker begins.
    wanted: Mutex<Option<Span>>,
    /// The key goes first.
    made: Mutex<Option<(MemoryKey, Span)>>,
    /// None if there will be no key.
    outcome: OnceLock<Option<Remote>>,
}

impl Registration {
    /// # Safety
    ///
    /// As for [`Keys::request`].
    unsafe fn make(&self, domain: &ProtectionDomain, rights: Rights) {
        let Some(span) = lock(&self.wanted).take() else { return };
        // SAFETY: the caller's promise holds while the span lives, which is longer than the key does.
        let register = || unsafe { domain.register_cached(span.bytes.cast(), span.bytes.len(), rights) };
        // Whoever waits for the key must hear of a logger's panic too.
        let key = catch_unwind(AssertUnwindSafe(register));
        let made = key.as_ref().ok().and_then(|key| key.as_ref().ok());
        _ = self.outcome.set(made.map(|key| Remote::new(key.address(), span.bytes.len() as u64, key.key())));
        match key {
            Ok(Ok(key)) => *lock(&self.made) = Some((key, span)),
            Ok(Err(error)) => tracing::debug!("a large message will be copied: {error}"),
            Err(_) => {}
        }
    }
}

struct RailKey {
    rail: RailId,
    worker: Worker,
    /// None only during the drop.
    registration: Option<Arc<Registration>>,
    owner: KeyOwner,
}

#[derive(Default)]
pub struct Keys(Vec<RailKey>);

impl Keys {
    /// The key on a rail, which is None if there will be none.
    pub fn get(&self, rail: RailId) -> Poll<Option<Remote>> {
        let key = self.0.iter().find(|key| key.rail == rail);
        key.and_then(|key| key.registration.as_ref()?.outcome.get().copied())
            .map_or(Poll::Pending, Poll::Ready)
    }

    /// Asks for a key on a rail, unless that has been done.
    ///
    /// # Safety
    ///
    /// As for [`register`](ProtectionDomain::register), for as long as the span's owner lives.
    pub unsafe fn request(
        &mut self,
        rail: &RdmaRail,
        rights: Rights,
        owner: KeyOwner,
        span: impl FnOnce() -> Span,
    ) {
        if self.0.iter().any(|key| key.rail == rail.id) {
            return;
        }
        let registration =
            Arc::new(Registration { wanted: Mutex::new(Some(span())), ..Registration::default() });
        let (own, domain, worker) = (registration.clone(), rail.domain().clone(), rail.worker().clone());
        if worker.is_overloaded() {
            _ = own.outcome.set(None);
        } else {
            // SAFETY: the caller makes the same promise.
            worker.run(move || unsafe { own.make(&domain, rights) });
        }
        self.0.push(RailKey { rail: rail.id, worker, registration: Some(registration), owner });
    }

    pub fn forget(&mut self, rail: RailId) {
        self.0.retain(|key| key.rail != rail);
    }
}

impl Drop for RailKey {
    fn drop(&mut self) {
        // One that has not been begun is called off. Any other is last held by this job, which follows its making.
        let begun =
            self.registration.take().filter(|registration| lock(&registration.wanted).take().is_none());
        let Some(registration) = begun else { return };
        match self.owner {
            KeyOwner::Bond => self.worker.discard(registration),
            KeyOwner::Poster => self.worker.release(registration),
            KeyOwner::Lender => self.worker.discard_urgently(registration),
        }
    }
}
