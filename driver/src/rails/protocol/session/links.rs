//! The life of a session's links: pairing rails, probing, timing out and failing over.

use std::time::Duration;

use super::Session;
use crate::rails::protocol::Context;
use crate::rails::protocol::advert::Advert;
use crate::rails::protocol::frame::Frame;
use crate::rails::protocol::net::{LinkId, Net, RailId};
use crate::rails::protocol::path::{FIRST_BACKOFF, FIRST_REDIAL, LinkState, Path};

/// Why a link is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    PortDown,
    Error,
    Timeout,
    /// The peer has given it up.
    Replaced,
    Removed,
    BadKey,
}

/// Notices data that is lost again and again on rails that pass their probes, as when a switch drops long frames.
#[derive(Default)]
pub struct RepeatedLoss {
    /// The last message that was lost while it was the oldest, and when that first happened.
    message: Option<(u64, Duration)>,
    /// When a stripe was first lost, if none has arrived since.
    pub stripe: Option<Duration>,
    /// The longest that either has gone on.
    pub longest: Duration,
}

impl RepeatedLoss {
    fn lost_message(&mut self, sequence: u64, now: Duration) {
        self.message.take_if(|(last, _)| *last != sequence);
        self.longest = self.longest.max(now - self.message.get_or_insert((sequence, now)).1);
    }

    fn lost_stripe(&mut self, now: Duration) {
        self.longest = self.longest.max(now - *self.stripe.get_or_insert(now));
    }
}

impl<N: Net> Session<N> {
    pub fn learn(&mut self, cx: &mut Context<N>, advert: Advert) {
        if advert.version > self.advert.version {
            self.advert = advert;
            self.pair_rails(cx);
        }
    }

    /// The peer has dialled `rail` to say that it is there. It does so only when it has no link left.
    pub fn take_news(&mut self, cx: &mut Context<N>, rail: RailId, advert: Advert) {
        // A link that is newer than the news has brought the same advert.
        if advert.version > self.advert.version
            && let Some(index) =
                self.paths.iter().position(|path| path.local == rail && path.up_link().is_some())
        {
            self.lose(cx, index, Loss::Replaced);
        }
        self.learn(cx, advert);
    }

    /// Brings the paths into line with the two adverts.
    pub fn pair_rails(&mut self, cx: &mut Context<N>) {
        let pair = |local: &_| Some((Clone::clone(local), self.advert.partner_of(local)?.clone()));
        let pairs: Vec<_> = cx.advert.rails.iter().filter_map(pair).collect();
        for index in (0..self.paths.len()).rev() {
            let ids = (self.paths[index].local, self.paths[index].remote);
            if !pairs.iter().any(|(local, remote)| (local.id, remote.id) == ids) {
                self.lose(cx, index, Loss::Removed);
                let old = self.paths.remove(index);
                // A rail that has been reopened keeps its history.
                if let Some((local, remote)) = pairs.iter().find(|(local, _)| local.name == old.status.name) {
                    self.paths.insert(index, Path::new(local, remote));
                    self.paths[index].status = old.status;
                }
            }
        }
        for (local, remote) in &pairs {
            let index = self.paths.iter().position(|path| path.local == local.id).unwrap_or_else(|| {
                self.paths.push(Path::new(local, remote));
                self.paths.len() - 1
            });
            let path = &mut self.paths[index];
            path.priority = local.priority.max(remote.priority);
            path.weight = local.weight.max(remote.weight);
            path.draining = local.draining || remote.draining;
            let ports = [local.port, remote.port];
            let before = std::mem::replace(&mut path.ports, ports);
            let changed = || ports.into_iter().zip(before).filter(|(new, old)| new != old);
            if changed().any(|(port, _)| port.down) {
                self.lose(cx, index, Loss::PortDown);
            } else if changed().next().is_some() {
                path.is_new |= path.up_link().is_none() && ports[0] != before[0];
                match &mut path.link {
                    // The peer knows nothing of it yet, so it is as good as a new one, and ready sooner.
                    Some(link) if !link.open => (link.progress, link.redial_at) = (cx.now, cx.now),
                    Some(link) if !link.is_up() => self.lose(cx, index, Loss::Replaced),
                    _ => {}
                }
                (self.paths[index].probe_at, self.paths[index].backoff) = (cx.now, FIRST_BACKOFF);
            }
        }
        self.restart_turns();
        self.wake(cx, Duration::ZERO);
    }

    /// Restarts the round robins, so that a rail that joins does not take all the work until it has caught up.
    pub(super) fn restart_turns(&mut self) {
        self.paths.iter_mut().for_each(|path| (path.message_turn, path.stripe_turn) = (0, 0));
    }

    /// Takes a link that the peer has dialled, in place of any that its rail has.
    pub fn adopt(&mut self, cx: &mut Context<N>, id: LinkId) -> bool {
        let Some(index) = self.paths.iter().position(|path| path.local == id.rail) else { return false };
        self.lose(cx, index, Loss::Replaced);
        self.attach(cx, index, id).open = true;
        true
    }

    fn attach(&mut self, cx: &mut Context<N>, index: usize, id: LinkId) -> &mut LinkState {
        cx.routes.insert(id, self.peer.number());
        let path = &mut self.paths[index];
        path.link.insert(LinkState::new(id, path.status.probes, cx.now))
    }

    /// Closes a link, and takes back all that it was carrying.
    pub(super) fn lose(&mut self, cx: &mut Context<N>, index: usize, loss: Loss) {
        let path = &mut self.paths[index];
        let Some(link) = path.link.take() else { return };
        cx.close(link.id);
        for &(_, sequence) in &link.messages {
            path.status.resends += u64::from(self.outbound.resend(sequence));
            if sequence == self.outbound.taken() {
                self.repeated_loss.lost_message(sequence, cx.now);
            }
        }
        for pulling in link.pulling.iter().rev() {
            self.inbound.unassign(pulling.stripe);
            self.repeated_loss.lost_stripe(cx.now);
            path.status.resends += 1;
        }
        if link.is_up() {
            self.news = true;
            if matches!(loss, Loss::Error | Loss::Timeout | Loss::BadKey) {
                path.loss_report =
                    Some(Frame::Lost { rail: path.remote, probe: link.probe, bad_key: loss == Loss::BadKey });
            }
            if !matches!(loss, Loss::Removed | Loss::BadKey) {
                path.went_down();
            }
            let (peer, rail, health) = (self.peer.clone(), path.status.name.clone(), path.status.health);
            cx.defer(move || tracing::warn!(?peer, rail, health, ?loss, "rail down"));
        }
        Self::back_off(cx, path);
    }

    fn back_off(cx: &Context<N>, path: &mut Path) {
        path.probe_at = cx.now + path.backoff;
        path.backoff = cx.limits.probe_interval.min(path.backoff * 2);
    }

    pub(super) fn is_connected(&self) -> bool {
        self.paths.iter().any(|path| path.up_link().is_some())
    }

    /// The side that accepted dials only to tell of a rail that is new or back, when no other can carry the news.
    fn probes(&self, path: &Path) -> bool {
        self.dials || path.is_new && self.peer.is_established() && !self.is_connected()
    }

    pub(super) fn expire_and_probe(&mut self, cx: &mut Context<N>) {
        for index in 0..self.paths.len() {
            let probes = self.probes(&self.paths[index]);
            let path = &mut self.paths[index];
            match &mut path.link {
                Some(link) if link.is_up() => {
                    path.heal(cx.now);
                    path.forget_stale_rate(cx.now);
                }
                Some(link) if cx.now >= link.progress + cx.limits.probe_timeout() => {
                    self.lose(cx, index, Loss::Timeout);
                }
                Some(link) if !link.open && cx.now >= link.redial_at => {
                    cx.net.redial(link.id);
                    link.redial_at = cx.now + FIRST_REDIAL.max((cx.now - link.progress) / 4);
                }
                None if probes && cx.now >= path.probe_at => {
                    path.status.probes += 1;
                    match cx.net.dial(path.local, &path.address) {
                        Ok(id) => _ = self.attach(cx, index, id),
                        Err(error) => {
                            let rail = path.status.name.clone();
                            cx.defer(move || tracing::debug!(rail, "cannot dial: {error}"));
                            Self::back_off(cx, path);
                        }
                    }
                }
                _ => {}
            }
        }
    }

    pub(super) fn next_timer(&self, cx: &Context<N>, path: &Path) -> Duration {
        match &path.link {
            Some(link) if !link.is_up() => {
                let expiry = link.progress + cx.limits.probe_timeout();
                if link.open { expiry } else { expiry.min(link.redial_at) }
            }
            Some(link) => {
                let own = match link.is_waiting() {
                    true => Self::next_check(cx, link),
                    false => link.progress + cx.limits.probe_interval,
                };
                link.ack_due.filter(|_| !link.full).map_or(own, |receipt| receipt.min(own))
            }
            None if self.probes(path) => path.probe_at,
            None => Duration::MAX,
        }
    }
}
