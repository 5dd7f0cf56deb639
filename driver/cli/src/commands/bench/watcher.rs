//! The hook through which `profile` attaches its probes.

use bareverbs::{CompletionQueue, NoProbe, Probe, QueuePair};

/// Gives the queues of a test their probes, and says what those saw of its timed part. `()` watches nothing.
pub trait Watcher: Sync {
    type Probe: Probe + Send;
    type Seen;

    fn watch_pair(&self, pair: QueuePair) -> QueuePair<Self::Probe>;
    fn watch_queue(&self, queue: CompletionQueue) -> CompletionQueue<Self::Probe>;
    fn begin(&self);
    fn end(&self) -> Self::Seen;
}

impl Watcher for () {
    type Probe = NoProbe;
    type Seen = ();

    fn watch_pair(&self, pair: QueuePair) -> QueuePair {
        pair
    }

    fn watch_queue(&self, queue: CompletionQueue) -> CompletionQueue {
        queue
    }

    fn begin(&self) {}

    fn end(&self) {}
}
