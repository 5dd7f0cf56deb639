//! An RC queue pair with a completion queue of its own, and a wait that notices a dead peer.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use super::disconnect::{disconnect_request, is_own_disconnect};
use super::failed::Failed;
use crate::error::{Departure, Error, Refusal, Result, Status};
use crate::verbs::{Completion, CompletionQueue, NoProbe, Payload, Probe, QueuePair, Request, Transport};

/// How long the peer may be silent before it is asked whether it is alive.
pub(super) const PING_AFTER: Duration = Duration::from_secs(1);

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
        Err(Error::invalid("queue pair for a connection", reason))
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

    /// Hands the queue pair and the completion queue each to a probe to watch.
    pub fn with_probes<Q: Probe>(self, for_pair: Q, for_cq: Q) -> Connection<Q> {
        let Self { pair, cq, quiet_since, peer_data } = self;
        Connection { pair: pair.with_probe(for_pair), cq: cq.with_probe(for_cq), quiet_since, peer_data }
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

    /// Waits for the next completion, of any request or receive. One that failed comes back inside the error, with its buffer.
    ///
    /// A silent peer is [pinged](QueuePair::ping) once a second. If it is dead, the wait ends with
    /// [`RetryExceeded`](crate::Status::RetryExceeded) a few seconds later, even when only receives are posted. A peer that
    /// [disconnects](Self::disconnect) ends it at once, with [`Error::Disconnected`].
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
        next(&mut self.pair, &mut self.cq, &mut self.quiet_since, timeout)?.map(check).transpose()
    }

    /// As [`wait`](Self::wait), for the first completion that is `wanted`. Later calls give the others, in order.
    /// Any failure ends it, and so does the peer's goodbye.
    pub fn wait_for(&mut self, mut wanted: impl FnMut(&Completion) -> bool) -> Result<Completion, Failed> {
        let mut ends = |it: &Completion| !it.is_ok() || it.is_goodbye() || wanted(it);
        let mut search = self.cq.search();
        let mut found = search.take_passed(&mut ends);
        loop {
            if let Some(completion) = found {
                return check(completion);
            }
            let completion = next(&mut self.pair, search.cq, &mut self.quiet_since, Duration::MAX)?;
            found = completion.and_then(|completion| search.sift(completion, &mut ends));
        }
    }

    /// Posts `request`, signalled, and waits for that very request, whatever its id. Later calls give the other
    /// completions, in order. If another's failure flushed it, the error says how that one failed.
    pub fn post_and_wait<D: Payload>(&mut self, request: Request<'_, D>) -> Result<Completion, Failed> {
        self.pair.post(request.signalled(true))?;
        let (mut search, mut cause) = (self.cq.search(), None);
        loop {
            let completion = next(&mut self.pair, search.cq, &mut self.quiet_since, Duration::MAX)?;
            let Some(completion) = completion else { continue };
            if cause.is_none() && completion.status() != Status::Flushed {
                cause = completion.check().err();
            }
            // Requests complete in order, and this is the last.
            if let Some(own) = search.sift(completion, |_| self.pair.is_idle()) {
                return match cause.filter(|_| own.status() == Status::Flushed) {
                    Some(cause) => Err(Failed::completed(cause, own)),
                    None => Failed::check(own),
                };
            }
        }
    }

    /// Says goodbye after the requests that are outstanding, and waits up to `timeout` for the peer to hear it.
    /// Returns what completed meanwhile. The goodbye takes one of the peer's receives, as a message does.
    pub fn disconnect(mut self, timeout: Duration) -> Result<Vec<Completion>> {
        let (mut completions, mut posted, start) = (Vec::new(), false, self.cq.now());
        loop {
            if !posted {
                match self.pair.post(disconnect_request()) {
                    Ok(()) => posted = true,
                    Err(refused) if matches!(refused.reason(), Refusal::QueueFull { .. }) => {}
                    Err(refused) => return Err(refused.into()),
                }
            }
            let left = timeout.saturating_sub(self.cq.now() - start);
            let completion = self.cq.wait(left)?.ok_or(Error::Disconnected(Departure::TimedOut))?;
            completion.check()?;
            if completion.is_goodbye() || is_own_disconnect(&completion) {
                return Ok(completions);
            }
            completions.push(completion);
        }
    }
}

/// Waits for a completion, whatever its status, and pings a peer that is silent.
#[inline]
fn next<P: Probe>(
    pair: &mut QueuePair<P>,
    cq: &mut CompletionQueue<P>,
    quiet_since: &mut Option<Instant>,
    timeout: Duration,
) -> Result<Option<Completion>, Failed> {
    let mut refused = None;
    let waited = cq.wait_with(timeout, &mut |now| {
        if now - *quiet_since.get_or_insert(now) >= PING_AFTER {
            *quiet_since = None;
            refused = pair.ping().err();
        }
        refused.is_none()
    });
    let Some(completion) = waited.map_err(|error| Failed::new(error, None))? else {
        return refused.map_or(Ok(None), |refusal| Err(Failed::new(refusal.into(), None)));
    };
    *quiet_since = None;
    Ok(Some(completion))
}

/// Makes an error of a failure, or of the peer's disconnect request.
#[inline]
fn check(completion: Completion) -> Result<Completion, Failed> {
    if completion.is_goodbye() {
        return Err(Failed::completed(Error::Disconnected(Departure::Goodbye), completion));
    }
    Failed::check(completion)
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
