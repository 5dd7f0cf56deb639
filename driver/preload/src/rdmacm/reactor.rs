//! What the manager's thread sleeps on: the ids' sockets and deadlines.

use std::collections::BTreeSet;
use std::time::Instant;

use bareverbs::sys::Poller;

use super::key::Key;

pub struct Reactor {
    pub poller: Poller,
    deadlines: BTreeSet<(Instant, Key)>,
}

impl Reactor {
    pub fn new(poller: Poller) -> Self {
        Self { poller, deadlines: BTreeSet::new() }
    }

    /// Replaces an id's deadline, which it keeps in `current`.
    pub fn set_deadline(&mut self, key: Key, current: &mut Option<Instant>, new: Option<Instant>) {
        if let Some(old) = std::mem::replace(current, new) {
            self.deadlines.remove(&(old, key));
        }
        if let Some(new) = new {
            self.deadlines.insert((new, key));
            self.poller.wake_by(new);
        }
    }

    /// Takes an id whose deadline has passed. If there is none, it sets the timer for the next.
    pub fn pop_expired(&mut self, now: Instant) -> Option<Key> {
        self.poller.clear_timer(now);
        let &(deadline, _) = self.deadlines.first()?;
        if deadline > now {
            self.poller.wake_by(deadline);
            return None;
        }
        self.deadlines.pop_first().map(|(_, key)| key)
    }
}
