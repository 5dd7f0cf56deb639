//! What happens to lent memory when the process forks.
//!
//! A device keeps using the pages that were pinned. If a fork makes them copy-on-write, the parent's next write
//! moves it to a copy that the device does not see. By default that is prevented with no call and no setting; this
//! module is for programs that want to choose how, or to know.
//!
//! The driver's own memory is always left out of a child, whatever the policy. A child's inherited handles fail
//! with [`Error::Inherited`](crate::Error::Inherited), and it may open a device of its own.

mod handlers;
mod kernel;
mod marks;
mod smaps;
mod snapshot;

use std::fmt;

pub(super) use marks::{Forks, OwnedMark};

use super::registry::lock;
use crate::error::Result;

/// How lent memory is protected from a fork.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// The parent is safe and the child sees its data. It costs nothing until the process forks.
    #[default]
    Auto,
    /// Memory is marked `MADV_DONTFORK` while it is registered, so a child lacks those pages. A fork stays fast
    /// however much is pinned, and a raw `clone` is covered. Where the kernel copies pinned pages, a small page that
    /// also holds other data is left for it to copy.
    Hide,
    /// Lent memory is never marked.
    Off,
}

/// What keeps the parent on its pinned pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protection {
    /// The kernel gives the child a copy.
    KernelCopies,
    /// The driver marks the pages for the length of the fork, and gives the child a copy.
    HiddenAtFork,
    /// The pages are marked, and the child lacks them.
    Hidden,
    /// Nothing does.
    None,
}

/// What the policy is doing on this kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The policy in force.
    pub policy: Policy,
    /// For small and transparent huge pages.
    pub small_pages: Protection,
    /// For hugetlb pages.
    pub huge_pages: Protection,
    /// Registrations of lent memory that are in use.
    pub registrations: usize,
    /// The bytes that are marked for them now.
    pub marked_bytes: u64,
}

/// Sets the policy of the whole process, for existing registrations too. If they cannot be marked, the old policy
/// stays.
pub fn set_policy(policy: Policy) -> Result<()> {
    let mut registry = lock();
    let old = registry.forks.policy;
    registry.switch_policy(policy).inspect_err(|_| drop(registry.switch_policy(old)))
}

/// The policy in force.
pub fn policy() -> Policy {
    lock().forks.policy
}

/// Says what the policy is doing on this kernel.
pub fn status() -> Status {
    let registry = lock();
    let (policy, kernel) = (registry.forks.policy, registry.forks.kernel());
    let protection = |copies| match policy {
        Policy::Hide => Protection::Hidden,
        _ if copies => Protection::KernelCopies,
        Policy::Auto => Protection::HiddenAtFork,
        Policy::Off => Protection::None,
    };
    Status {
        policy,
        small_pages: protection(kernel.copies_small_pages()),
        huge_pages: protection(kernel.copies_huge_pages()),
        registrations: registry.entries.iter().map(|(_, entry)| entry.users).sum(),
        marked_bytes: registry.marked_bytes(),
    }
}

/// Whether this process has its copy of memory that its ancestor with that fork count was lending.
pub(crate) fn inherits_lent_memory(generation: u32) -> bool {
    generation >= lock().forks.whole_since
}

/// Whether the driver has marked any of `bytes` to be left out of a child.
pub(crate) fn is_marked(bytes: &std::ops::Range<usize>) -> bool {
    lock().forks.marks.touches(bytes)
}

/// Treats this kernel as one that copies no pinned page, whatever its version.
#[doc(hidden)]
pub fn assume_legacy_kernel(assume: bool) {
    lock().forks.assume_legacy = assume;
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KernelCopies => "copied for the child by the kernel",
            Self::HiddenAtFork => "hidden during a fork and copied for the child by the driver",
            Self::Hidden => "left out of the child",
            Self::None => "unprotected",
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { policy, small_pages, huge_pages, .. } = self;
        if small_pages == huge_pages {
            write!(f, "policy {policy:?}: pinned pages are {small_pages}")
        } else {
            write!(
                f,
                "policy {policy:?}: pinned small pages are {small_pages}; hugetlb pages are {huge_pages}"
            )
        }
    }
}
