//! All that a bond knows about one peer.

mod links;
mod posting;
mod receiving;
mod sending;
mod silence;

use std::net::SocketAddr;
use std::time::Duration;

use self::links::Setbacks;
use self::silence::Primary;
use super::card::Card;
use super::frame::{Frame, Receipt};
use super::inbound::Inbound;
use super::net::{LinkId, Net};
use super::outbound::Outbound;
use super::path::{Path, SOON};
use super::{Body, CREDITS, Delivery, Site};
use crate::rails::{Cause, Peer, RailStatus};

pub struct Session<N: Net> {
    pub peer: Peer,
    /// The peer's number for the session, or 0 until it has answered.
    pub remote: u64,
    /// The side that connected dials every link, so that two probes never cross.
    pub dials: bool,
    pub card: Card,
    paths: Vec<Path>,
    pub outbound: Outbound<N::Source>,
    pub inbound: Inbound<N::Target>,
    /// The peer may be waiting for a receipt that no frame of its own has asked for.
    news: bool,
    /// The credits that it has been given in frames whose loss would be noticed.
    credited: u64,
    /// Since when no rail has been usable.
    cut_off: Option<Duration>,
    setbacks: Setbacks,
    /// When the peer last answered on any link, and whether one is in doubt and waits for that.
    heard: Duration,
    awaits_sign: bool,
    primary: Option<Primary>,
    /// The earliest timer, as of the last [`advance`](Self::advance).
    timer: Duration,
    /// When [`advance`](Self::advance) has work.
    pub due: Duration,
}

impl<N: Net> Session<N> {
    pub fn new(site: &mut Site<N>, peer: Peer, remote: u64, card: Card, primary: Option<SocketAddr>) -> Self {
        let mut session = Self {
            peer,
            remote,
            dials: remote == 0,
            card,
            paths: Vec::new(),
            outbound: Outbound::new(),
            inbound: Inbound::new(),
            news: false,
            credited: 0,
            cut_off: Some(site.now),
            setbacks: Setbacks::default(),
            heard: site.now,
            awaits_sign: false,
            primary: primary.map(|address| Primary {
                address,
                is_sure: true,
                ask_at: site.now + site.limits.timeout,
            }),
            timer: Duration::MAX,
            due: Duration::MAX,
        };
        session.pair_rails(site);
        session
    }

    /// Does all that can be done now. An error ends the session.
    pub fn advance(&mut self, site: &mut Site<N>) -> Result<(), Cause> {
        self.forgive_own_absence(site);
        self.judge_silence(site);
        self.expire_and_probe(site);
        self.deliver(site)?;
        self.pull_stripes(site);
        self.send_messages(site);
        self.send_the_rest(site)?;

        let end = self.keep_deadline(site)?;
        self.due = self.paths.iter().map(|path| self.next_timer(site, path)).fold(end, Duration::min);
        self.timer = self.due;
        Ok(())
    }

    /// Takes up whatever was waiting for firmware.
    pub fn resume(&mut self, site: &mut Site<N>) {
        if self.outbound.has_unsent() || !self.inbound.is_idle() {
            self.wake(site, Duration::ZERO);
        }
    }

    /// Has [`advance`](Self::advance) called no later than `at`.
    #[inline(always)]
    fn wake(&mut self, site: &mut Site<N>, at: Duration) {
        if at < self.due {
            (self.due, site.due) = (at, site.due.min(at));
        }
    }

    fn deliver(&mut self, site: &mut Site<N>) -> Result<(), Cause> {
        self.inbound.admit(&mut site.net, site.card.window).map_err(Cause::NoMemory)?;
        while let Some(body) = self.inbound.take(N::seal) {
            self.news |= matches!(body, Body::Large(..));
            site.inbox.push_back(Delivery::Message(self.peer.clone(), body));
        }
        Ok(())
    }

    /// Notes that the application has received a message, with its length if it was large.
    #[inline(always)]
    pub fn consume(&mut self, site: &mut Site<N>, large: Option<usize>) {
        self.inbound.consume(large);
        if self.inbound.consumed - self.credited >= CREDITS / 4 {
            self.news = true;
            self.wake(site, site.now + SOON);
        }
        if large.is_some() {
            self.wake(site, Duration::ZERO);
        }
    }

    #[inline]
    fn path_of(&self, link: LinkId) -> Option<usize> {
        self.paths.iter().position(|path| path.link.as_ref().is_some_and(|own| own.id == link))
    }

    #[inline]
    fn receipt(&self) -> Receipt {
        Receipt { taken: self.inbound.taken, consumed: self.inbound.consumed, ..Receipt::default() }
    }

    /// Says goodbye, and gives up every read before its target goes.
    pub fn end(mut self, site: &mut Site<N>, cause: Cause) {
        // This comes first, in case the rest panics. The sender of borrowed bytes looks only with the bond locked, so
        // they have been let go of by then.
        self.peer.end(cause);
        if self.peer.is_established() && cause != Cause::Closed {
            site.departures += 1;
            site.inbox.push_back(Delivery::Departure(self.peer.clone(), cause));
        }
        for index in 0..self.paths.len() {
            let said = self.send(site, index, &Frame::Bye);
            let Some(link) = self.paths[index].link.take() else { continue };
            if said && link.pulling.is_empty() {
                site.keep_as_stray(link.id, cause == Cause::Closed && link.is_up());
            } else {
                site.close(link.id);
            }
        }
        let peer = self.peer;
        site.defer(move || tracing::info!(?peer, "session ended: {cause}"));
    }

    pub fn status(&self) -> Vec<RailStatus> {
        let bytes = |status: &RailStatus| (status.sent_bytes + status.received_bytes) as f64;
        let total = self.paths.iter().map(|path| bytes(&path.status)).sum::<f64>().max(1.0);
        let status = |path: &Path| RailStatus {
            state: path.state(),
            share: bytes(&path.status) / total,
            ..path.status.clone()
        };
        self.paths.iter().map(status).collect()
    }
}
