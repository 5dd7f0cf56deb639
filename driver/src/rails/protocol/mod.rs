//! The bond's protocol: a state machine that is handed events and the time, and acts only through a [`Net`].
//!
//! A session numbers its messages, and sends each over any link. Every frame carries a receipt, so a link that
//! falls silent is noticed, closed and dialled afresh, while what it had not delivered goes over another.

pub mod card;
mod choice;
pub mod frame;
mod inbound;
pub mod net;
mod outbound;
mod path;
mod session;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use self::card::{Card, Port, RailCard};
use self::frame::{Frame, Hello, Receipt};
use self::net::{Event, LinkId, Net};
use self::session::Session;
use super::{BondError, Cause, Peer, RailStatus};

/// The messages that a peer may send ahead of this side's application.
pub const CREDITS: u64 = 64;
/// The most that one read or chunk brings.
pub const STRIPE: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub timeout: Duration,
    pub probe_interval: Duration,
    pub deadline: Duration,
    pub max_peers: usize,
    pub max_message: u64,
    pub window: u64,
}

impl Limits {
    /// A probe takes three round trips and several firmware commands at each end.
    fn probe_timeout(&self) -> Duration {
        4 * self.timeout
    }
}

pub enum Body<T> {
    /// The whole frame.
    Small(Vec<u8>),
    Large(T, usize),
}

pub enum Delivery<T> {
    Message(Peer, Body<T>),
    Departure(Peer, Cause),
}

/// What a peer did that the protocol does not allow.
struct Violation(&'static str);

impl From<Violation> for Cause {
    fn from(violation: Violation) -> Self {
        Self::Misbehaved(violation.0)
    }
}

/// A link of no session: it has not said hello yet, or is carrying a goodbye.
struct Stray {
    expires: Duration,
    awaits_goodbye: bool,
}

/// What the sessions share.
struct Site<N: Net> {
    net: N,
    now: Duration,
    card: Card,
    limits: Limits,
    /// The session of each link.
    routes: BTreeMap<LinkId, u64>,
    strays: BTreeMap<LinkId, Stray>,
    inbox: VecDeque<Delivery<N::Target>>,
    /// How many of those are departures.
    departures: usize,
    /// Where frames are put together.
    head: Vec<u8>,
    #[cfg(test)]
    keeps_duplicates: bool,
}

impl<N: Net> Site<N> {
    fn close(&mut self, link: LinkId) {
        self.routes.remove(&link);
        self.strays.remove(&link);
        self.net.close(link);
    }

    fn keep_as_stray(&mut self, link: LinkId, awaits_goodbye: bool) {
        self.routes.remove(&link);
        self.strays.insert(link, Stray { expires: self.now + self.limits.probe_timeout(), awaits_goodbye });
    }
}

pub struct Protocol<N: Net> {
    site: Site<N>,
    sessions: BTreeMap<u64, Session<N>>,
    last_number: u64,
}

impl<N: Net> Protocol<N> {
    /// `bond` must be random.
    pub fn new(net: N, bond: u64, limits: Limits) -> Self {
        let Limits { max_message, window, .. } = limits;
        let site = Site {
            net,
            now: Duration::ZERO,
            card: Card { bond, version: 1, max_message, window, rails: Vec::new() },
            limits,
            routes: BTreeMap::new(),
            strays: BTreeMap::new(),
            inbox: VecDeque::new(),
            departures: 0,
            head: Vec::new(),
            #[cfg(test)]
            keeps_duplicates: false,
        };
        Self { site, sessions: BTreeMap::new(), last_number: bond >> 1 }
    }

    #[cfg(test)]
    pub fn keep_duplicates(&mut self) {
        self.site.keeps_duplicates = true;
    }

    pub fn net(&mut self) -> &mut N {
        &mut self.site.net
    }

    pub fn card(&self) -> &Card {
        &self.site.card
    }

    /// The time of the calls that follow. It must not go back.
    pub fn set_time(&mut self, now: Duration) {
        self.site.now = now;
    }

    /// Adds, removes or alters rails, and tells every peer.
    pub fn change_rails(&mut self, change: impl FnOnce(&mut Vec<RailCard>)) {
        change(&mut self.site.card.rails);
        self.site.card.version += 1;
        self.sessions.values_mut().for_each(|session| session.pair_rails(&mut self.site));
    }

    pub fn connect(&mut self, card: Card) -> Result<Peer, BondError> {
        if self.sessions.len() >= self.site.limits.max_peers {
            return Err(BondError::TooManyPeers { limit: self.site.limits.max_peers });
        }
        if !self.site.card.rails.iter().any(|rail| card.partner_of(rail).is_some()) {
            let names = |card: &Card| card.rails.iter().map(|rail| rail.name.clone()).collect();
            return Err(BondError::NoCommonRail { own: names(&self.site.card), peer: names(&card) });
        }
        Ok(self.start_session(0, card))
    }

    fn start_session(&mut self, remote: u64, card: Card) -> Peer {
        self.last_number += 1;
        let peer = Peer::new(self.last_number);
        self.sessions.insert(peer.number(), Session::new(&mut self.site, peer.clone(), remote, card));
        peer
    }

    pub fn disconnect(&mut self, peer: &Peer) {
        self.end(peer.number(), Cause::Closed);
    }

    fn end(&mut self, number: u64, cause: Cause) {
        if let Some(session) = self.sessions.remove(&number) {
            session.end(&mut self.site, cause);
        }
    }

    /// Whether a goodbye is still unanswered.
    pub fn is_parting(&self) -> bool {
        self.site.strays.values().any(|stray| stray.awaits_goodbye)
    }

    pub fn peers(&self) -> Vec<Peer> {
        self.sessions.values().map(|session| session.peer.clone()).collect()
    }

    pub fn status(&self, peer: &Peer) -> Vec<RailStatus> {
        self.sessions.get(&peer.number()).map_or_else(Vec::new, Session::status)
    }

    /// Whether a message of `len` bytes can be posted now.
    pub fn has_room(&self, peer: &Peer, len: usize) -> Result<bool, BondError> {
        let session = self.sessions.get(&peer.number()).ok_or_else(|| peer.absence())?;
        if len as u64 > session.card.max_message {
            return Err(BondError::TooLong { len, limit: session.card.max_message });
        }
        Ok(session.outbound.posted() - session.outbound.taken() < CREDITS)
    }

    /// Queues a message for which there is [room](Self::has_room). Returns how many have been posted to the peer.
    pub fn post(&mut self, peer: &Peer, source: N::Source, node: usize) -> u64 {
        let session = self.sessions.get_mut(&peer.number()).expect("it had room");
        session.outbound.push(source, node);
        session.due = Duration::ZERO;
        peer.set_posted(session.outbound.posted());
        session.outbound.posted()
    }

    pub fn receive(&mut self) -> Option<Delivery<N::Target>> {
        let delivery = self.site.inbox.pop_front()?;
        match &delivery {
            Delivery::Message(peer, body) => {
                if let Some(session) = self.sessions.get_mut(&peer.number()) {
                    session.consume(body);
                }
            }
            Delivery::Departure(..) => self.site.departures -= 1,
        }
        Some(delivery)
    }

    pub fn handle(&mut self, event: Event) {
        let link = match event {
            Event::Accepted(link) => return self.site.keep_as_stray(link, false),
            Event::Port { rail, up } => {
                return self.change_rails(|rails| {
                    for own in rails.iter_mut().filter(|own| own.id == rail) {
                        own.port = Port { events: own.port.events.wrapping_add(1), down: !up };
                    }
                });
            }
            Event::Opened(link)
            | Event::Frame(link, _)
            | Event::ReadDone(link)
            | Event::KeyRefused(link)
            | Event::Room(link)
            | Event::Broken(link) => link,
        };
        let Some(number) = self.site.routes.get(&link).copied().or_else(|| self.handle_stray(link, &event))
        else {
            return;
        };
        let session = self.sessions.get_mut(&number).expect("routes lead to sessions");
        if let Err(cause) = session.handle(&mut self.site, link, event) {
            self.end(number, cause);
        }
    }

    /// The session that the link now belongs to, if any.
    fn handle_stray(&mut self, link: LinkId, event: &Event) -> Option<u64> {
        self.site.strays.get(&link)?;
        match event {
            Event::Frame(_, bytes) => match Frame::parse(bytes) {
                Some((_, Frame::Hello(hello))) => return self.greet(link, hello),
                Some((_, Frame::Bye)) | None => self.site.close(link),
                Some(_) => {}
            },
            Event::Broken(_) => self.site.close(link),
            _ => {}
        }
        None
    }

    fn greet(&mut self, link: LinkId, Hello { bond, from, to, card, .. }: Hello) -> Option<u64> {
        let known = self.sessions.values().find(|session| !session.dials && session.remote == from);
        // The last messages of a peer that has left take up its place until they are received.
        let has_place = self.sessions.len() + self.site.departures < self.site.limits.max_peers;
        let number = match known.map(|session| session.peer.number()) {
            _ if bond != self.site.card.bond || from == 0 => None,
            None if to == 0 && has_place => Some(self.start_session(from, card.clone()).number()),
            known => known.filter(|&number| to == 0 || to == number),
        };
        let Some(session) = number.and_then(|number| self.sessions.get_mut(&number)) else {
            Frame::Bye.write(Receipt::default(), &mut self.site.head);
            self.site.net.send(link, &self.site.head, &[]);
            return None;
        };
        session.learn(&mut self.site, card);
        session.adopt(&mut self.site, link).then_some(())?;
        self.site.strays.remove(&link);
        number
    }

    /// Runs the timers and sends what can be sent. Returns when to call again, if no event comes first.
    pub fn advance(&mut self) -> Duration {
        let (site, mut ended, mut due) = (&mut self.site, Vec::new(), Duration::MAX);
        for (&number, session) in &mut self.sessions {
            if session.due <= site.now
                && let Err(cause) = session.advance(site)
            {
                ended.push((number, cause));
            }
            due = due.min(session.due);
        }
        ended.into_iter().for_each(|(number, cause)| self.end(number, cause));
        let Site { strays, net, now, .. } = &mut self.site;
        if !strays.is_empty() {
            strays.extract_if(.., |_, stray| stray.expires <= *now).for_each(|(link, _)| net.close(link));
        }
        strays.values().map(|stray| stray.expires).fold(due, Duration::min)
    }
}
