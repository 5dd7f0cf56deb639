//! Which ledger a completion belongs to, while queue pairs come, go and reset on other threads.
//!
//! An entry names its queue pair by a number that outlives a reset, and that a later queue pair may get again. So
//! a retired ledger keeps the entries written before its retirement, and the next one under that number the rest.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use hwmodel::Qpn;
use hwmodel::uar::INDEX_MASK;

use crate::sys::lock;
use crate::verbs::queue::{Ledger, Side};

enum Change {
    Attach(Arc<Ledger>),
    /// The ledger has no entries from this position on.
    Retire(Arc<Ledger>, u32),
}

/// Carries changes from queue pairs to the poller.
pub(super) struct Mailbox {
    /// Whether the poller has changes to deal with.
    pending: AtomicBool,
    /// `None` once there is no poller.
    changes: Mutex<Option<Vec<Change>>>,
}

impl Mailbox {
    pub(super) fn new() -> Self {
        Self { pending: AtomicBool::new(false), changes: Mutex::new(Some(Vec::new())) }
    }

    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        !self.pending.load(Acquire)
    }

    /// Makes the poller look, though there is no change.
    pub(super) fn raise(&self) {
        self.pending.store(true, Release);
    }

    fn send(&self, change: impl FnOnce() -> Change) {
        if let Some(changes) = &mut *lock(&self.changes) {
            changes.push(change());
            self.pending.store(true, Release);
        }
    }

    pub(super) fn attach(&self, ledger: &Arc<Ledger>) {
        self.send(|| Change::Attach(ledger.clone()));
    }

    /// `written` is asked under the lock, so that retirements are in the order of their positions.
    pub(super) fn retire(&self, ledger: &Arc<Ledger>, written: impl FnOnce() -> u32) {
        ledger.retire();
        self.send(|| Change::Retire(ledger.clone(), written()));
    }

    /// With no poller, a retired ledger's buffers are simply dropped.
    pub(super) fn close(&self) {
        let unread = lock(&self.changes).take();
        drop(unread);
    }
}

/// The poller's own view.
#[derive(Default)]
pub(super) struct Routes {
    /// Under each key, the oldest ledger first.
    ledgers: HashMap<u32, VecDeque<Arc<Ledger>>, BuildHasherDefault<Multiply>>,
    retired: VecDeque<(Arc<Ledger>, u32)>,
}

#[inline]
fn key(number: Qpn, side: Side) -> u32 {
    number.0 << 1 | side as u32
}

impl Routes {
    /// Takes in the mail. It stays pending until every retired ledger has been handed back.
    pub(super) fn refresh(&mut self, mailbox: &Mailbox) {
        let mut changes = lock(&mailbox.changes);
        for change in changes.iter_mut().flat_map(|changes| changes.drain(..)) {
            match change {
                Change::Attach(ledger) => {
                    self.ledgers.entry(key(ledger.number, ledger.side)).or_default().push_back(ledger);
                }
                Change::Retire(ledger, end) => self.retired.push_back((ledger, end)),
            }
        }
        if self.retired.is_empty() {
            mailbox.pending.store(false, Release);
        }
    }

    /// The ledger of the entry at the cursor, once [`finished`](Self::finished) has none left.
    #[inline]
    pub(super) fn find(&self, number: Qpn, side: Side) -> Option<&Ledger> {
        self.ledgers.get(&key(number, side))?.front().map(Arc::as_ref)
    }

    /// A retired ledger that has no entries at `position` or after.
    pub(super) fn finished(&self, position: u32) -> Option<&Ledger> {
        let (ledger, end) = self.retired.front()?;
        (position.wrapping_sub(*end) & INDEX_MASK <= INDEX_MASK / 2).then_some(ledger)
    }

    /// Forgets the ledger that [`finished`](Self::finished) returned.
    pub(super) fn remove_finished(&mut self) {
        if let Some((ledger, _)) = self.retired.pop_front()
            && let Entry::Occupied(mut entry) = self.ledgers.entry(key(ledger.number, ledger.side))
        {
            // Ledgers under one key retire in the order in which they came.
            entry.get_mut().pop_front_if(|oldest| Arc::ptr_eq(oldest, &ledger));
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }
}

/// Hashes one word with one multiplication. Only the device chooses the keys.
#[derive(Default)]
struct Multiply(u64);

impl Hasher for Multiply {
    #[inline]
    fn write_u32(&mut self, word: u32) {
        let product = u128::from(self.0 ^ u64::from(word)) * 0x9e37_79b9_7f4a_7c15;
        self.0 = product as u64 ^ (product >> 64) as u64;
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
