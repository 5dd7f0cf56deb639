//! A flag that tells a fast path to stop and look. A fork raises every one in the child, so one test covers both.

#![expect(unsafe_code, reason = "a list that a fork handler can walk")]

use std::alloc::{Layout, handle_alloc_error};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::{iter, ptr};

use memmap2::MmapMut;

use super::PageAligned;

const WORDS: usize = 56;
const BITS: usize = u64::BITS as usize;

/// Never freed, and under no lock, which a child could find held. Like a [`PageAligned`] static,
/// it shares no page with the application.
#[repr(align(4096))]
struct Page {
    flags: [[AtomicBool; BITS]; WORDS],
    taken: [AtomicU64; WORDS],
    next: AtomicPtr<Page>,
}

static FIRST: Page = Page::new();
static RAISED: PageAligned<AtomicBool> = PageAligned(AtomicBool::new(true));

impl Page {
    const fn new() -> Self {
        Self {
            flags: [const { [const { AtomicBool::new(false) }; _] }; _],
            taken: [const { AtomicU64::new(0) }; _],
            next: AtomicPtr::new(ptr::null_mut()),
        }
    }

    fn next(&self) -> Option<&'static Self> {
        // SAFETY: it is null or a leaked mapping, whose zeros are a new page.
        unsafe { self.next.load(Acquire).as_ref() }
    }

    fn next_or_new(&self) -> &'static Self {
        if self.next().is_none() {
            // Not from the heap, where a child may lack a page that was once registered.
            let mut new = MmapMut::map_anon(size_of::<Self>())
                .unwrap_or_else(|_| handle_alloc_error(Layout::new::<Self>()));
            if self.next.compare_exchange(ptr::null_mut(), new.as_mut_ptr().cast(), AcqRel, Acquire).is_ok() {
                std::mem::forget(new);
            }
        }
        self.next().expect("one thread or another has linked it")
    }

    fn take(&'static self) -> Option<Attention> {
        iter::zip(&self.taken, &self.flags).find_map(|(taken, flags)| {
            let before =
                taken.fetch_update(AcqRel, Acquire, |bits| Some(bits | bits.checked_add(1)?)).ok()?;
            let bit = before.trailing_ones();
            Some(Attention { flag: &flags[bit as usize], taken, bit })
        })
    }
}

/// Owns one flag.
pub(crate) struct Attention {
    flag: &'static AtomicBool,
    taken: &'static AtomicU64,
    bit: u32,
}

impl Attention {
    /// It starts raised.
    pub(crate) fn new() -> Self {
        let mut page = &FIRST;
        loop {
            if let Some(attention) = page.take() {
                attention.raise();
                return attention;
            }
            page = page.next_or_new();
        }
    }

    pub(crate) fn raise(&self) {
        self.flag.store(true, Release);
    }

    /// Only for the process that made it.
    pub(crate) fn lower(&self) {
        self.flag.store(false, Release);
    }

    /// It means nothing once this is dropped.
    pub(crate) fn flag(&self) -> AttentionFlag {
        AttentionFlag(self.flag)
    }

    /// For the child's fork handler.
    pub(super) fn raise_all() {
        for page in iter::successors(Some(&FIRST), |page| page.next()) {
            let used = iter::zip(&page.taken, &page.flags).filter(|(taken, _)| taken.load(Acquire) != 0);
            used.flat_map(|(_, flags)| flags).for_each(|flag| flag.store(true, Release));
        }
    }
}

impl Drop for Attention {
    fn drop(&mut self) {
        self.taken.fetch_and(!(1 << self.bit), Release);
    }
}

/// Reads an [`Attention`].
#[derive(Clone, Copy)]
pub(crate) struct AttentionFlag(&'static AtomicBool);

impl AttentionFlag {
    /// Never lowered.
    pub(crate) const RAISED: Self = Self(&RAISED.0);

    #[inline(always)]
    pub(crate) fn is_raised(self) -> bool {
        self.0.load(Acquire)
    }

    /// A relaxed [`is_raised`](Self::is_raised), with the load inside the comparison, where the compiler puts no
    /// atomic's.
    #[inline(always)]
    pub(crate) fn looks_raised(self) -> bool {
        // SAFETY: it reads the flag as an atomic load would.
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        unsafe {
            std::arch::asm!(
                "cmp byte ptr [{flag}], 0",
                "jne {raised}",
                flag = in(reg) self.0,
                raised = label { return true },
                options(nostack, readonly),
            );
        }
        cfg!(any(not(target_arch = "x86_64"), miri)) && self.0.load(std::sync::atomic::Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn flags_are_distinct_over_several_pages_and_a_fork_raises_all() {
        let all: Vec<_> = iter::repeat_with(Attention::new).take(2 * WORDS * BITS + 1).collect();
        assert_eq!(all.iter().map(|it| ptr::from_ref(it.flag)).collect::<HashSet<_>>().len(), all.len());
        all.iter().for_each(Attention::lower);
        // SAFETY: the child only reads and writes atomics, and exits.
        let status = unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::_exit(all.iter().any(|it| !it.flag().looks_raised()).into());
            }
            libc::waitpid(child, &raw mut status, 0);
            status
        };
        assert_eq!(status, 0);
        assert!(!all.iter().any(|it| it.flag().looks_raised()));
    }

    #[test]
    fn a_dropped_flag_is_used_again() {
        let page: &'static Page = Box::leak(Box::new(Page::new()));
        let mut all: Vec<_> = iter::from_fn(|| page.take()).collect();
        let freed = all.swap_remove(BITS + 3).flag;
        assert!(ptr::eq(page.take().unwrap().flag, freed));
    }
}
