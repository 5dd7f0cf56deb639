//! Who wants to hear of which events.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, MutexGuard};

use hwmodel::eqe::Eqe;

use crate::sys::{ProcessLocal, lock};

/// A kind of event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    /// The completion queue with this number was armed, and has a new entry.
    Completion(u32),
    /// Anything that happens to a queue pair, a shared receive queue, a completion queue or the port.
    Async,
}

/// What a subscriber is told.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Notification<'a> {
    /// An event of its topic.
    Entry(&'a Eqe),
    /// The device has failed, and nothing more will come. Every topic hears this.
    Failed,
}

type Handler = Arc<dyn Fn(Notification<'_>) + Send + Sync>;
type Key = (Topic, u64);

#[derive(Default)]
pub(super) struct Subscribers(Mutex<Table>);

#[derive(Default)]
struct Table {
    handlers: BTreeMap<Key, Handler>,
    issued: u64,
}

impl Subscribers {
    pub(super) fn add(self: &Arc<Self>, topic: Topic, handler: Handler) -> Subscription {
        let mut table = self.table();
        table.issued += 1;
        let key = (topic, table.issued);
        table.handlers.insert(key, handler);
        Subscription { _entry: ProcessLocal::new(Entry { subscribers: self.clone(), key }) }
    }

    pub(super) fn publish(&self, topic: Topic, entry: &Eqe) {
        self.call((topic, 0)..=(topic, u64::MAX), Notification::Entry(entry));
    }

    pub(super) fn publish_failure(&self) {
        self.call(.., Notification::Failed);
    }

    fn call(&self, keys: impl RangeBounds<Key>, event: Notification<'_>) {
        // Outside the lock, so that a handler may drop a subscription.
        let handlers: Vec<Handler> =
            self.table().handlers.range(keys).map(|(_, handler)| handler.clone()).collect();
        handlers.iter().for_each(|handler| handler(event));
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.0)
    }
}

/// Ends a subscription when dropped. A call that is already under way still finishes.
pub(crate) struct Subscription {
    _entry: ProcessLocal<Entry>,
}

struct Entry {
    subscribers: Arc<Subscribers>,
    key: Key,
}

impl Drop for Entry {
    fn drop(&mut self) {
        // Bound, so that the handler is dropped after the lock is.
        let _handler = self.subscribers.table().handlers.remove(&self.key);
    }
}
