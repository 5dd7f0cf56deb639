//! Many connections on one completion queue and one shared receive queue, behind one descriptor.
//!
//! A hub never blocks on a peer and has no thread. Its owner takes notices until there is none, and then sleeps until
//! the descriptor is readable.

mod bell;
mod door;
mod notice;
mod options;
mod peers;
mod reception;

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant};

pub use bell::{ANONYMOUS, Bell};
use door::{Door, Outcome};
pub use notice::{Applicant, Notice, PeerId};
pub use options::HubOptions;
use peers::Peers;
pub use reception::{Arrival, Reception};

use super::greeting::greeting;
use crate::sys::CloseOnFork;
use crate::{Channel, ConnectError, Departure, Error, Pool, ProtectionDomain, QueuePair, Result};

/// How often a hub that is busy with messages looks at its sockets and deadlines.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);
/// A pool does not say when a buffer returns, so a starved hub looks: soon at first, and then less often.
const STARVED_NAPS: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(50)];

pub(super) struct Hub {
    door: Option<Door>,
    peers: Peers,
    channel: Channel<u32>,
    bell: Bell,
    looked_at: Instant,
    starved_since: Option<Instant>,
    domain: ProtectionDomain,
}

impl Hub {
    pub(super) fn new(domain: &ProtectionDomain, receives: &Pool, options: &HubOptions) -> Result<Self> {
        let zero = [
            ("max_connections", options.max_connections == 0),
            ("max_handshakes", options.max_handshakes == 0),
            ("timeout", options.timeout.is_zero()),
            ("ping_after", options.ping_after.is_zero()),
        ];
        if let Some((what, _)) = zero.into_iter().find(|(_, is_zero)| *is_zero) {
            return Err(Error::invalid(what, "it must be more than zero"));
        }
        let channel = domain.device().completion_channel()?;
        let bell = Bell::new().and_then(|bell| bell.watch(&channel, ANONYMOUS).map(|()| bell));
        let mut peers = Peers::new(domain, receives, options, &channel)?;
        peers.refill()?;
        Ok(Self {
            door: None,
            peers,
            channel,
            bell: bell.map_err(Error::system("make a listener's descriptor"))?,
            looked_at: Instant::now(),
            starved_since: None,
            domain: domain.clone(),
        })
    }

    pub(super) fn listen(&mut self, address: impl ToSocketAddrs, options: &HubOptions) -> Result<SocketAddr> {
        let open = |address| {
            let socket = CloseOnFork::descriptor(|| TcpListener::bind(address))?;
            Ok((socket.local_addr()?, Door::new(socket, options, &self.bell)?))
        };
        let mut outcome = Err(Error::invalid("address", "it names none"));
        for address in address.to_socket_addrs().map_err(Error::system("listen on that address"))? {
            outcome = outcome.or_else(|_| open(address).map_err(|cause| Error::Listen { address, cause }));
        }
        let (address, door) = outcome?;
        self.door = Some(door);
        Ok(address)
    }

    /// Takes the next notice. After `None`, the descriptor becomes readable when there may be another.
    pub(super) fn try_next(&mut self) -> Result<Option<Notice>> {
        if let Some(notice) = self.poll()? {
            return Ok(Some(notice));
        }
        let now = Instant::now();
        self.look(now)?;
        while self.channel.try_next().is_some() {}
        self.peers.cq.arm()?;
        self.peers.collect();
        self.peers.refill()?;

        self.starved_since = self.peers.is_starved().then(|| self.starved_since.unwrap_or(now));
        let [shortest, longest] = STARVED_NAPS;
        let refill = self.starved_since.map(|since| now + ((now - since) / 4).clamp(shortest, longest));
        let deadlines =
            [refill, self.peers.next_deadline(), self.door.as_ref().and_then(Door::next_deadline)];
        self.bell.hush(now);
        deadlines.into_iter().flatten().min().into_iter().for_each(|deadline| self.bell.ring_by(deadline));
        Ok(self.peers.notices.pop_front())
    }

    /// Takes the next notice without preparing to sleep. It makes at most one system call a millisecond.
    pub(super) fn poll(&mut self) -> Result<Option<Notice>> {
        self.domain.device().check()?;
        if self.peers.notices.is_empty() {
            let now = Instant::now();
            if now >= self.looked_at + LOOK_INTERVAL {
                self.look(now)?;
            }
            self.peers.refill()?;
            self.peers.collect();
        }
        let notice = self.peers.notices.pop_front();
        if notice.is_some() {
            self.starved_since = None;
        }
        Ok(notice)
    }

    fn look(&mut self, now: Instant) -> Result<()> {
        self.looked_at = now;
        self.peers.tick(now);
        if let Some(door) = &mut self.door {
            let outcomes =
                door.serve(&self.bell, now).map_err(Error::system("watch a listener's sockets"))?;
            self.note(outcomes);
        }
        Ok(())
    }

    fn note(&mut self, outcomes: Vec<Outcome>) {
        for outcome in outcomes {
            match outcome {
                Outcome::Applied(applicant) => self.peers.notices.push_back(Notice::Applied(applicant)),
                Outcome::Confirmed(id) => self.peers.confirm(id),
                Outcome::Gone(id) => self.peers.give_up(id),
            }
        }
    }

    /// The hub's descriptor.
    pub(super) fn bell(&self) -> &Bell {
        &self.bell
    }

    /// Sleeps until the descriptor is readable, or for `timeout`.
    pub(super) fn sleep(&self, timeout: Duration) -> Result<()> {
        self.bell.wait(timeout).map(drop).map_err(Error::system("wait on a listener"))
    }

    /// A forked child has closed the sockets, so it must leave their numbers alone.
    fn is_own(&self) -> bool {
        !matches!(self.domain.device().check(), Err(Error::Inherited))
    }

    /// Makes the descriptor readable, for a change that was made while the owner may be asleep.
    pub(super) fn wake(&mut self) {
        self.bell.ring_by(Instant::now());
    }

    /// If this fails, the client is rejected with the error's text.
    pub(super) fn accept(&mut self, applicant: &Applicant, private: &[u8]) -> Result<PeerId> {
        self.domain.device().check()?;
        let accepted = self.peers.new_pair().and_then(|mut pair| {
            let own = greeting(&pair.endpoint(), private)?;
            pair.connect(&applicant.endpoint)?;
            let door = self.door.as_mut().ok_or(ConnectError::Closed);
            door.and_then(|door| door.welcome(applicant.id, &own))
                .map_err(|cause| cause.with(applicant.address))?;
            self.peers.insert(applicant.id, pair);
            // It may have had no deadline, and now has a peer to watch.
            self.wake();
            Ok(applicant.id)
        });
        accepted.inspect_err(|error| self.reject(applicant, &error.to_string()))
    }

    pub(super) fn reject(&mut self, applicant: &Applicant, reason: &str) {
        if self.is_own()
            && let Some(door) = &mut self.door
        {
            door.turn_away(applicant.id, reason, &self.bell);
        }
    }

    pub(super) fn stop_listening(&mut self) {
        if self.is_own()
            && let Some(door) = self.door.take()
        {
            self.note(door.close(&self.bell));
            self.wake();
        }
    }

    pub(super) fn disconnect(&mut self, id: PeerId) {
        self.peers.disconnect(id);
        self.wake();
    }

    pub(super) fn end(&mut self, id: PeerId, departure: Departure) {
        if self.is_own() {
            self.peers.end(id, departure);
            self.wake();
        }
    }

    /// Stops listening, and says goodbye to every peer.
    pub(super) fn close(&mut self) {
        self.stop_listening();
        self.peers.ids().into_iter().for_each(|id| self.disconnect(id));
    }

    pub(super) fn queue_pair(&mut self, id: PeerId) -> Option<&mut QueuePair> {
        self.peers.pair(id)
    }

    pub(super) fn connections(&self) -> usize {
        self.peers.len()
    }
}

/// For a hub that makes connections and does not listen.
#[cfg(feature = "tokio")]
impl Hub {
    pub(super) fn new_pair(&self) -> Result<QueuePair> {
        self.peers.new_pair()
    }

    /// Connects `pair` to a peer that is ready, and takes it in.
    pub(super) fn join(&mut self, mut pair: QueuePair, peer: &crate::Endpoint) -> Result<PeerId> {
        self.peers.check_room()?;
        pair.connect(peer)?;
        let id = PeerId::next();
        self.peers.insert(id, pair);
        self.peers.confirm(id);
        Ok(id)
    }

    pub(super) fn refill(&mut self) -> Result<()> {
        self.peers.refill()
    }
}
