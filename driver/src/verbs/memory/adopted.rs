//! Memory that the application hands over together with its owner, and can have back.

#![allow(unsafe_code, reason = "keeps an owner untouched while its bytes are in use")]

use std::any::{Any, TypeId};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;

use hwmodel::Iova;

use crate::dma::{Pin, fork};
use crate::error::{Error, Result};
use crate::sys::{ForkEpoch, host_page_size};
use crate::verbs::{ProtectionDomain, at_least_one};

/// A box that is not touched, nor even referred to, while the bytes that it lent are in use.
struct Owner {
    boxed: NonNull<dyn Any + Send>,
    kind: TypeId,
    epoch: ForkEpoch,
}

impl Owner {
    fn into_inner<T: Any>(self) -> T {
        // SAFETY: the pointer came from a box, and the drop is skipped.
        let boxed = unsafe { Box::from_raw(ManuallyDrop::new(self).boxed.as_ptr()) };
        *boxed.downcast().expect("the caller has checked the type")
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // A forked child may lack its pages.
        if self.epoch.is_this_process() {
            // SAFETY: the pointer came from a box.
            drop(unsafe { Box::from_raw(self.boxed.as_ptr()) });
        }
    }
}

/// An owner and its bytes, pinned. Keys to them must go first.
pub(super) struct Adopted {
    pub(super) bytes: NonNull<[u8]>,
    /// The bytes were marked by the driver before they were adopted, as those of a `Buffer` are.
    hidden: bool,
    pin: Pin,
    owner: Owner,
}

impl Adopted {
    /// Pins the owner's bytes, and returns them with what `prepare` makes of their address and IOVA.
    pub(super) fn new<T: AsMut<[u8]> + Send + 'static, R>(
        domain: &ProtectionDomain,
        owner: T,
        prepare: impl FnOnce(NonNull<[u8]>, Iova) -> Result<R>,
    ) -> Result<(Self, R), NotAdopted<T>> {
        let mut boxed = NonNull::from(Box::leak(Box::new(owner)));
        let owner = Owner { boxed, kind: TypeId::of::<T>(), epoch: ForkEpoch::current() };
        // SAFETY: nothing else refers to the box.
        let bytes = NonNull::from(unsafe { boxed.as_mut() }.as_mut());
        let hidden = fork::is_marked(&addresses(bytes));
        let prepared = at_least_one("length of adopted memory", bytes.len()).and_then(|()| {
            // SAFETY: the bytes stay borrowed from the owner, which outlives the pin.
            let pin = unsafe { domain.hca().pin(None, bytes.as_ptr().cast(), bytes.len(), true) }?;
            Ok((prepare(bytes, pin.iova())?, pin))
        });
        match prepared {
            Ok((prepared, pin)) => Ok((Self { bytes, hidden, pin, owner }, prepared)),
            Err(error) => Err(NotAdopted { error, owner: owner.into_inner() }),
        }
    }

    /// Whether this forked child has its copy of the bytes, which were adopted in that fork generation.
    pub(super) fn is_inherited(&self, generation: u32) -> bool {
        // The program may have marked them itself. This call fails if any page is absent, and does nothing else.
        let Range { start, end } = addresses(self.bytes);
        let start = start & !(host_page_size() - 1);
        // SAFETY: the call touches no memory.
        let is_mapped = || unsafe { libc::msync(start as _, end - start, libc::MS_ASYNC) } == 0;
        !self.hidden && fork::inherits_lent_memory(generation) && is_mapped()
    }

    /// Whether [`into_owner`](Self::into_owner) can give a `T`.
    pub(super) fn holds<T: Any>(&self) -> bool {
        self.owner.kind == TypeId::of::<T>() && self.owner.epoch.is_this_process()
    }

    pub(super) fn into_owner<T: Any>(self) -> T {
        drop(self.pin);
        self.owner.into_inner()
    }
}

fn addresses(bytes: NonNull<[u8]>) -> Range<usize> {
    bytes.addr().get()..bytes.addr().get() + bytes.len()
}

/// Memory could not be [adopted](ProtectionDomain::adopt). Its owner is here, unchanged.
pub struct NotAdopted<T> {
    error: Error,
    owner: T,
}

impl<T> NotAdopted<T> {
    /// Why not.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Gives the owner back.
    pub fn into_owner(self) -> T {
        self.owner
    }
}

impl<T> From<NotAdopted<T>> for Error {
    fn from(refusal: NotAdopted<T>) -> Self {
        refusal.error
    }
}

impl<T> fmt::Debug for NotAdopted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NotAdopted").field(&self.error).finish()
    }
}

impl<T> fmt::Display for NotAdopted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for NotAdopted<T> {}
