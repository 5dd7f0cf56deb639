//! The hook through which `profile` attaches its probes.

use bareverbs::{CompletionQueue, NoProbe, Probe, QueuePair};

/// Gives the queues of a test their probes, and says what those saw of its timed part. `()` watches nothing.
pub trait Watcher: Sync {
    type Probe: Probe + Send;
    type Seen;

    fn watch(
        &self,
        pair: QueuePair,
        cq: CompletionQueue,
    ) -> (QueuePair<Self::Probe>, CompletionQueue<Self::Probe>);
    fn begin(&self);
    fn end(&self) -> Self::Seen;
}

impl Watcher for () {
    type Probe = NoProbe;
    type Seen = ();

    fn watch(&self, pair: QueuePair, cq: CompletionQueue) -> (QueuePair, CompletionQueue) {
        (pair, cq)
    }

    fn begin(&self) {}

    fn end(&self) {}
}
