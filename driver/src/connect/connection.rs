//! An RC queue pair with a completion queue of its own, and a wait that notices a dead peer.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use crate::{Completion, CompletionQueue, Error, NoProbe, Probe, QueuePair, Result, Status, Transport};

/// How long the peer may be silent before it is asked whether it is alive.
const PING_AFTER: Duration = Duration::from_secs(1);

/// One end of a reliable connection. It dereferences to its [`QueuePair`], which is where requests are posted.
#[derive(Debug)]
pub struct Connection<P = NoProbe> {
    pair: QueuePair<P>,
    cq: CompletionQueue<P>,
    quiet_since: Option<Instant>,
    peer_data: Vec<u8>,
}

impl<P> Connection<P> {
    /// Joins an RC queue pair and the completion queue of both its sides.
    pub fn from_queues(pair: QueuePair<P>, cq: CompletionQueue<P>) -> Result<Self> {
        let reason = if pair.transport() != Transport::Rc {
            "it must be RC, to tell a dead peer from a silent one; connect others with `QueuePair::handshake`"
        } else if !pair.completes_only_on(cq.as_ref()) {
            "both its sides must complete on the connection's completion queue"
        } else {
            return Ok(Self { pair, cq, quiet_since: None, peer_data: Vec::new() });
        };
        Err(Error::Invalid { what: "queue pair for a connection", reason: reason.to_owned() })
    }

    pub(super) fn with_peer_data(self, peer_data: Vec<u8>) -> Self {
        Self { peer_data, ..self }
    }

    /// The private data that the peer connected with. It is whatever the peer chose to send.
    pub fn peer_data(&self) -> &[u8] {
        &self.peer_data
    }

    /// Borrows both queues, as for polling during a batch.
    pub fn queues(&mut self) -> (&mut QueuePair<P>, &mut CompletionQueue<P>) {
        (&mut self.pair, &mut self.cq)
    }

    /// Takes the connection apart, as for posting on one thread and polling on another.
    pub fn into_queues(self) -> (QueuePair<P>, CompletionQueue<P>) {
        (self.pair, self.cq)
    }
}

impl<P: Probe> Connection<P> {
    /// [`CompletionQueue::poll`].
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        self.cq.poll()
    }

    /// Waits for the next completion. One that failed comes back inside the error, with its buffer.
    ///
    /// A silent peer is [pinged](QueuePair::ping) once a second. If it is dead, the wait ends with
    /// [`Status::RetryExceeded`] a few seconds later, even when only receives are posted.
    #[inline]
    pub fn wait(&mut self) -> Result<Completion, Failed> {
        loop {
            if let Some(completion) = self.wait_timeout(Duration::MAX)? {
                return Ok(completion);
            }
        }
    }

    /// As [`wait`](Self::wait), but gives up after `timeout`.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<Completion>, Failed> {
        let Self { pair, cq, quiet_since, .. } = self;
        let mut refused = None;
        let waited = cq.wait_with(timeout, &mut || {
            if quiet_since.get_or_insert_with(Instant::now).elapsed() >= PING_AFTER {
                *quiet_since = None;
                refused = pair.ping().err();
            }
            refused.is_none()
        });
        let Some(completion) = waited.map_err(|error| Failed::new(error, None))? else {
            return refused.map_or(Ok(None), |refusal| Err(Failed::new(refusal.into(), None)));
        };
        *quiet_since = None;
        match completion.check() {
            Ok(()) => Ok(Some(completion)),
            Err(error) => Err(Failed::new(error, Some(completion))),
        }
    }
}

impl<P> Deref for Connection<P> {
    type Target = QueuePair<P>;

    #[inline(always)]
    fn deref(&self) -> &QueuePair<P> {
        &self.pair
    }
}

impl<P> DerefMut for Connection<P> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut QueuePair<P> {
        &mut self.pair
    }
}

/// A wait that ended badly: a request failed, or the device did.
#[derive(Debug)]
pub struct Failed(Box<(Error, Option<Completion>)>);

impl Failed {
    #[cold]
    fn new(error: Error, completion: Option<Completion>) -> Self {
        Self(Box::new((error, completion)))
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// How the request ended, if it was a request that failed.
    pub fn status(&self) -> Option<Status> {
        self.0.1.as_ref().map(Completion::status)
    }

    /// That request's completion, with its buffer.
    pub fn into_completion(self) -> Option<Completion> {
        self.0.1
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl std::error::Error for Failed {}

impl From<Failed> for Error {
    fn from(failed: Failed) -> Self {
        failed.0.0
    }
}
