//! What is known of each watched page, in a table that is read and changed without a lock.

#![allow(unsafe_code, reason = "the table's nodes are mappings of their own")]

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use memmap2::MmapMut;

/// No host has smaller pages.
pub(super) const PAGE: usize = 4096;
const FAN_OUT: usize = 4096;
/// Linux maps nothing above this unless it is asked to.
const PAGES: usize = FAN_OUT.pow(3);

/// On a page of its own, since a forked child may lack those that it shares with registered data.
#[repr(align(4096))]
pub(super) struct State {
    pub(super) gate: AtomicU64,
    /// Counts the calls that have unmapped or protected a watched page.
    pub(super) clock: AtomicU64,
    pub(super) watches: AtomicUsize,
    /// One bit for each group of malloc's arenas in which a block on a watched page has been freed.
    pub(super) arenas: AtomicU64,
    /// Some page has had a protection key. A key goes where `mremap` takes its page, and any thread can shut itself
    /// out without a system call, so from then on only the kernel's copies are safe.
    pub(super) has_protection_keys: AtomicBool,
    root: Node<Node<Node<Page>>>,
}

pub(super) static STATE: State = State {
    gate: AtomicU64::new(0),
    clock: AtomicU64::new(2),
    watches: AtomicUsize::new(0),
    arenas: AtomicU64::new(0),
    has_protection_keys: AtomicBool::new(false),
    root: Node(AtomicPtr::new(std::ptr::null_mut())),
};

pub(super) struct Page {
    watches: AtomicU32,
    /// Which of `PROT_READ` and `PROT_WRITE` it has been denied.
    pub(super) denied: AtomicI32,
    /// The clock when it was last unmapped.
    pub(super) lost: AtomicU64,
}

/// Entries for which zeros are valid. They are made when first needed, and never freed.
struct Node<T>(AtomicPtr<[T; FAN_OUT]>);

impl<T> Node<T> {
    #[inline(always)]
    fn get(&self, index: usize) -> Option<&T> {
        // SAFETY: the pointer is null, or leads to valid entries for ever.
        Some(&unsafe { self.0.load(Acquire).as_ref() }?[index % FAN_OUT])
    }

    fn make(&self, index: usize) -> io::Result<&T> {
        if self.get(index).is_none() {
            let mut zeros = MmapMut::map_anon(size_of::<[T; FAN_OUT]>())?;
            if self
                .0
                .compare_exchange(std::ptr::null_mut(), zeros.as_mut_ptr().cast(), AcqRel, Acquire)
                .is_ok()
            {
                std::mem::forget(zeros);
            }
        }
        Ok(self.get(index).expect("it has been made"))
    }
}

fn numbers(bytes: &Range<usize>) -> Range<usize> {
    if bytes.is_empty() { 0..0 } else { bytes.start / PAGE..bytes.end.div_ceil(PAGE).min(PAGES) }
}

/// The watched pages in which the range has any byte.
#[inline]
pub(super) fn watched(bytes: &Range<usize>) -> impl Iterator<Item = &'static Page> + use<> {
    let Range { start: mut next, end } = numbers(bytes);
    std::iter::from_fn(move || {
        while next < end {
            let middle = STATE.root.get(next / FAN_OUT / FAN_OUT)?;
            let (page, span) = match middle.get(next / FAN_OUT).map(|leaf| leaf.get(next)) {
                Some(Some(page)) => (Some(page), 1),
                Some(None) => (None, FAN_OUT),
                None => (None, FAN_OUT * FAN_OUT),
            };
            next = (next | (span - 1)) + 1;
            if page.is_some_and(|page| page.watches.load(Relaxed) > 0) {
                return page;
            }
        }
        None
    })
}

#[inline(always)]
pub(super) fn any_watches() -> bool {
    STATE.watches.load(Relaxed) != 0
}

pub(super) fn is_watched(bytes: &Range<usize>) -> bool {
    watched(bytes).next().is_some()
}

pub(super) fn add_watch(bytes: &Range<usize>) -> io::Result<()> {
    for number in numbers(bytes) {
        let make = || STATE.root.make(number / FAN_OUT / FAN_OUT)?.make(number / FAN_OUT)?.make(number);
        make().inspect_err(|_| uncount(&(bytes.start..number * PAGE)))?.watches.fetch_add(1, Relaxed);
    }
    STATE.watches.fetch_add(1, AcqRel);
    Ok(())
}

pub(super) fn remove_watch(bytes: &Range<usize>) {
    uncount(bytes);
    // Read first, so that the bit of a watch that begins meanwhile is kept.
    let arenas = STATE.arenas.load(Acquire);
    if STATE.watches.fetch_sub(1, AcqRel) == 1 {
        STATE.arenas.fetch_and(!arenas, AcqRel);
    }
}

fn uncount(bytes: &Range<usize>) {
    for page in watched(bytes) {
        if page.watches.fetch_sub(1, Relaxed) == 1 {
            page.denied.store(0, Relaxed);
        }
    }
}

/// Gives `record` each watched page of a range, and the clock, which advances if there is any.
pub(super) fn note(bytes: &Range<usize>, record: impl Fn(&Page, u64)) {
    let mut now = None;
    watched(bytes)
        .for_each(|page| record(page, *now.get_or_insert_with(|| STATE.clock.fetch_add(1, AcqRel) + 1)));
}

/// Records that the pages which were mapped in a range have left it.
pub(super) fn lose(bytes: &Range<usize>) {
    note(bytes, |page, now| {
        page.lost.fetch_max(now, Relaxed);
        page.denied.store(0, Relaxed);
    });
}

/// Ends direct copies for every watch that has begun.
pub(super) fn note_protection_key() {
    STATE.has_protection_keys.store(true, Relaxed);
    STATE.clock.fetch_add(1, AcqRel);
}

/// The child has none of its parent's functions, nor the threads that were at the gate.
pub(super) extern "C" fn reset_in_child() {
    STATE.gate.store(0, Relaxed);
    STATE.watches.store(0, Relaxed);
    STATE.arenas.store(0, Relaxed);
}
