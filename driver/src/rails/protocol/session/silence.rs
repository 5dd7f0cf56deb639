//! What a session makes of silence, which may be a rail's fault, a process that is not running, or a peer that has gone.
//!
//! A rail is blamed only if the peer has answered on another, or if its transport says that it is losing frames.

use std::net::SocketAddr;
use std::time::Duration;

use super::Session;
use super::links::{Loss, Setbacks};
use crate::rails::Cause;
use crate::rails::protocol::Site;
use crate::rails::protocol::card::Card;
use crate::rails::protocol::frame::Frame;
use crate::rails::protocol::net::Net;
use crate::rails::protocol::path::{Doubt, Link};

/// A peer's primary address.
pub struct Primary {
    pub address: SocketAddr,
    /// The peer has answered there. What it calls its address may be another bond's here, as on loopback.
    pub is_sure: bool,
    /// When it may next be asked who has it.
    pub ask_at: Duration,
}

impl<N: Net> Session<N> {
    pub(super) fn learn_primary(&mut self, site: &mut Site<N>, address: SocketAddr) {
        if self.primary.is_none() {
            self.primary = Some(Primary { address, is_sure: false, ask_at: site.now });
            site.net.inquire(self.peer.number(), address, site.limits.deadline);
        }
    }

    /// Takes the card that the primary address has given. The peer has gone if that is another bond's, and no rail
    /// reaches it.
    pub fn is_replaced(&mut self, site: &mut Site<N>, card: &Card) -> bool {
        let Some(primary) = &mut self.primary else { return false };
        if card.bond != self.card.bond {
            return primary.is_sure && self.cut_off.is_some();
        }
        primary.is_sure = true;
        if self.cut_off.is_some() {
            self.learn(site, card.clone());
            self.wake(site, Duration::ZERO);
        }
        false
    }

    /// A peer cannot be reached while this process is not running, so the deadline starts again after that.
    pub(super) fn forgive_own_absence(&mut self, site: &Site<N>) {
        if site.now.saturating_sub(self.timer) > site.limits.timeout {
            (self.cut_off, self.setbacks) = (self.cut_off.and(Some(site.now)), Setbacks::default());
        }
    }

    pub(super) fn judge_silence(&mut self, site: &mut Site<N>) {
        let (now, limits, mut asks) = (site.now, site.limits, false);
        self.awaits_sign = false;
        for index in 0..self.paths.len() {
            let is_late =
                |link: &&mut Link| link.is_up() && link.is_waiting() && now >= link.doubt_at(&limits);
            let Some(link) = self.paths[index].link.as_mut().filter(is_late) else { continue };
            let mut doubt = link.doubt().unwrap_or(Doubt { since: now, ask_at: now, heard_at: None });
            doubt.heard_at = doubt.heard_at.or((self.heard > doubt.since).then_some(now));
            if doubt.heard_at.is_none() && now >= doubt.ask_at {
                (asks, doubt.ask_at) = (true, now + limits.probe_interval);
            }
            self.awaits_sign |= doubt.heard_at.is_none();
            link.doubt = Some(doubt);
            // A process that has just gone on again does not answer on every rail at once.
            let is_alone = doubt.heard_at.is_some_and(|at| now >= at + limits.timeout / 2);
            if link.is_silent(&limits, now) && (is_alone || site.net.is_losing(link.id)) {
                self.lose(site, index, Loss::Timeout);
            }
        }
        // On the link in doubt too, so that its transport has something to fail at.
        for index in (0..self.paths.len()).filter(|_| asks) {
            if self.paths[index].up_link().is_some() {
                self.send(site, index, &Frame::Ping);
            }
        }
    }

    /// When a link that is up and waiting is next judged.
    pub(super) fn next_judgement(site: &Site<N>, link: &Link) -> Duration {
        let Some(doubt) = link.doubt() else { return link.doubt_at(&site.limits) };
        let half = site.limits.timeout / 2;
        let times = [link.progress + site.limits.timeout, doubt.heard_at.unwrap_or(site.now) + half];
        times.into_iter().filter(|&time| time > site.now).fold(site.now + half, Duration::min)
    }

    /// Ends the session at the deadline, and until then asks whether the peer has been replaced. Gives its next timer.
    pub(super) fn keep_deadline(&mut self, site: &mut Site<N>) -> Result<Duration, Cause> {
        let (now, limits) = (site.now, site.limits);
        let usable = self
            .paths
            .iter()
            .any(|path| path.usable_link().is_some_and(|link| !link.is_silent(&limits, now)));
        self.cut_off = (!usable).then(|| self.cut_off.unwrap_or(now));
        let end = self.cut_off.map_or(Duration::MAX, |since| since.saturating_add(limits.deadline));
        if now >= end || self.setbacks.longest >= limits.deadline {
            return Err(Cause::Unreachable(limits.deadline));
        }
        let (Some(since), Some(Primary { address, is_sure: true, ask_at })) =
            (self.cut_off, &mut self.primary)
        else {
            return Ok(end);
        };
        if now >= *ask_at {
            site.net.inquire(self.peer.number(), *address, limits.probe_timeout());
            *ask_at = now + limits.timeout.max((now - since) / 4).min(limits.probe_interval);
        }
        Ok(end.min(*ask_at))
    }
}
