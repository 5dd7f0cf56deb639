//! The policy's state, and the counted `MADV_DONTFORK` marks.
//!
//! A count says only who wants an address marked, never that it is: the mapping there may have been replaced. So
//! every taker marks afresh, and the last to leave unmarks.

use std::io;
use std::ops::Range;

use super::Policy;
use super::kernel::Kernel;
use crate::dma::counts::RangeCounts;
use crate::dma::registry::{Registry, lock};
use crate::error::{Error, Result};
use crate::sys::fork_count;
use crate::sys::memory::{Advice, advise, host_page_size};

pub(in crate::dma) struct Forks {
    pub(super) policy: Policy,
    pub(super) assume_legacy: bool,
    /// Domains on a device that models an old kernel.
    pub(in crate::dma) legacy_domains: usize,
    /// Forks that have begun, and that have ended.
    pub(super) begun: u64,
    pub(super) ended: u64,
    pub(super) warned: bool,
    /// What the fork under way has to say once it has released the lock, which a logger may need.
    pub(super) warnings: Vec<String>,
    /// Memory that was lent at a lower fork count than this may have been hidden from this process.
    pub(super) whole_since: u32,
    pub(super) marks: RangeCounts,
}

impl Forks {
    pub(in crate::dma) const fn new() -> Self {
        Self {
            policy: Policy::Auto,
            assume_legacy: false,
            legacy_domains: 0,
            begun: 0,
            ended: 0,
            warned: false,
            warnings: Vec::new(),
            whole_since: 0,
            marks: RangeCounts::new(),
        }
    }

    /// The state of a new child, whose fork has been counted.
    pub(in crate::dma) fn for_child(&self) -> Self {
        let whole_since = if self.hides() { fork_count() } else { self.whole_since };
        Self {
            policy: self.policy,
            assume_legacy: self.assume_legacy,
            warned: self.warned,
            whole_since,
            ..Self::new()
        }
    }

    #[inline(always)]
    pub(in crate::dma) fn hides(&self) -> bool {
        self.policy == Policy::Hide
    }

    pub(in crate::dma) fn kernel(&self) -> Kernel {
        if self.assume_legacy || self.legacy_domains > 0 { Kernel::COPIES_NOTHING } else { Kernel::running() }
    }

    pub(in crate::dma) fn epoch(&self) -> u64 {
        self.ended
    }

    /// Whether no fork was under way at `epoch`, and none has begun since.
    pub(in crate::dma) fn is_quiet_since(&self, epoch: u64) -> bool {
        self.begun == epoch
    }

    fn mark(&mut self, pages: &Range<usize>) -> io::Result<()> {
        self.marks.add(pages);
        advise(pages, Advice::DontFork).inspect_err(|_| self.unmark(pages))
    }

    fn unmark(&mut self, pages: &Range<usize>) {
        // It fails only on a mapping that has replaced the one that was marked.
        self.marks.remove(pages, |pages| drop(advise(&pages, Advice::DoFork)));
    }
}

impl Registry {
    /// Marks or unmarks an entry that is in use.
    pub(in crate::dma) fn apply_policy(&mut self, id: usize) -> Result<()> {
        if !self.forks.hides() {
            self.unmark(id);
        } else if self.entries[id].mark.is_none()
            && let Some(pages) = self.to_hide(id, &self.entries[id].lent)
        {
            let operation = "hide registered memory from children (is vm.max_map_count reached?)";
            self.forks.mark(&pages).map_err(Error::system(operation))?;
            self.entries[id].mark = Some(pages);
        }
        Ok(())
    }

    /// Readies a cached entry for a user who lends the bytes `lent`. False if that user needs an entry of its own.
    #[inline]
    pub(in crate::dma) fn protect_for(&mut self, id: usize, lent: &Range<usize>) -> bool {
        if !self.forks.hides() {
            return true;
        }
        if self.entries[id].users > 0 {
            return self.to_hide(id, lent) == self.entries[id].mark;
        }
        self.entries[id].lent = lent.clone();
        self.apply_policy(id).is_ok()
    }

    /// The pages that `Hide` keeps from a child, when the bytes `lent` of an entry are in use.
    ///
    /// A small page that holds other data too is left to a kernel that copies it. A huge page is always hidden, since
    /// a fork fails if there is none to copy it to.
    fn to_hide(&self, id: usize, lent: &Range<usize>) -> Option<Range<usize>> {
        let (pinned, small) = (&self.entries[id].pages, host_page_size());
        if !self.forks.kernel().copies_small_pages() {
            return Some(self.layout.whole_pages(pinned));
        }
        let start = match self.layout.page_size(pinned.start) {
            size if size == small => lent.start.next_multiple_of(small),
            huge => pinned.start & !(huge - 1),
        };
        let end = match self.layout.page_size(pinned.end - 1) {
            size if size == small => lent.end & !(small - 1),
            huge => pinned.end.next_multiple_of(huge),
        };
        Some(start..end).filter(|pages| !pages.is_empty())
    }

    pub(in crate::dma) fn unmark(&mut self, id: usize) {
        if let Some(pages) = self.entries[id].mark.take() {
            self.forks.unmark(&pages);
        }
    }

    pub(super) fn switch_policy(&mut self, policy: Policy) -> Result<()> {
        self.forks.policy = policy;
        if self.forks.hides() && !self.forks.kernel().copies_huge_pages() {
            self.uncache_all();
        }
        let in_use = self.entries.iter().filter(|(_, entry)| entry.users > 0);
        in_use.map(|(id, _)| id).collect::<Vec<_>>().into_iter().try_for_each(|id| self.apply_policy(id))
    }

    pub(super) fn marked_bytes(&self) -> u64 {
        let mut lent = RangeCounts::new();
        self.entries.iter().flat_map(|(_, entry)| &entry.mark).for_each(|pages| lent.add(pages));
        lent.covered().map(|pages| pages.len() as u64).sum()
    }
}

/// The mark on a mapping of the driver's own. It is counted, so that no registration there takes it away.
pub(in crate::dma) struct OwnedMark(Range<usize>);

impl OwnedMark {
    pub(in crate::dma) fn new(pages: Range<usize>) -> io::Result<Self> {
        lock().forks.mark(&pages).map(|()| Self(pages))
    }
}

impl Drop for OwnedMark {
    fn drop(&mut self) {
        // The mark itself goes with the mapping.
        lock().forks.marks.remove(&self.0, drop);
    }
}
