//! One rail to one peer: its present link, its health and its history.

use std::collections::VecDeque;
use std::time::Duration;

use super::advert::{PortEvent, RailAdvert};
use super::frame::{Frame, Stripe};
use super::net::{LinkId, RailId};
use super::{Limits, STRIPE};
use crate::rails::{RailState, RailStatus};

pub const FIRST_BACKOFF: Duration = Duration::from_millis(10);
/// The shortest wait for the answer to a request for a link.
pub const FIRST_REDIAL: Duration = Duration::from_millis(5);

const FULL_HEALTH: u8 = 100;
/// What a failure costs, and what each second of service then gives back.
const HEALTH_STEP: u8 = 20;
/// A rail with less is used only when no healthier one is up.
const SOUND_HEALTH: u8 = 50;

/// A rate is forgotten once the rail has been idle for the time of this many stripes.
const STALE_AFTER_STRIPES: usize = 64;

/// How long a receipt can wait when nobody is waiting for it, and for how many frames.
const ACK_DELAY: Duration = Duration::from_micros(50);
pub const DELAYED_FRAMES: usize = 16;
/// Any later time will do: the wait only lets an answer from the application carry the receipt.
pub const SOON: Duration = Duration::from_nanos(1);

/// A stripe that a link is bringing in.
pub struct Pulling {
    pub stripe: Stripe,
    /// By RDMA read, and not in a chunk.
    pub direct: bool,
}

/// A link has owed an answer for half the timeout. The fault may be the rail's, or either process may not be running.
#[derive(Clone, Copy)]
pub struct Suspicion {
    pub since: Duration,
    /// When the peer is next asked for a sign of life.
    pub ask_at: Duration,
    /// When it gave one, over another rail.
    pub heard_at: Option<Duration>,
}

pub struct LinkState {
    pub id: LinkId,
    /// What both ends call it.
    pub probe: u64,
    /// It can take frames.
    pub open: bool,
    /// It has refused one, and has reported no room since.
    pub full: bool,
    /// Frames sent, those of them that the peer has seen, and frames seen here. Acknowledgements do not count.
    pub sent: u64,
    pub confirmed: u64,
    pub seen: u64,
    /// When the receipt that the peer is owed must go.
    pub ack_due: Option<Duration>,
    /// How many more frames it can wait for.
    slack: usize,
    /// The last frame that was sent let the peer take its time.
    delay_ack: bool,
    /// The sequence number that a bare frame would have, going out and coming in.
    pub next_out: u64,
    pub next_in: u64,
    /// When it last made progress, or began to wait for some.
    pub progress: Duration,
    /// Progress makes it stale.
    pub suspicion: Option<Suspicion>,
    /// When it is asked for again, if it has not opened.
    pub redial_at: Duration,
    /// The frame and the sequence number of each message that the peer is not known to have seen.
    pub messages: VecDeque<(u64, u64)>,
    pub pulling: VecDeque<Pulling>,
    /// When the oldest stripe had the link to itself.
    pub pulling_since: Duration,
    /// Stripes that the peer has asked for.
    pub fetches: VecDeque<Stripe>,
    /// The version of this side's advert that it has carried.
    pub advert: u64,
    /// It has carried this side's primary address.
    pub introduced: bool,
}

impl LinkState {
    pub fn new(id: LinkId, probe: u64, now: Duration) -> Self {
        Self {
            id,
            probe,
            open: false,
            full: false,
            sent: 0,
            confirmed: 0,
            seen: 0,
            ack_due: None,
            slack: DELAYED_FRAMES,
            delay_ack: false,
            next_out: 0,
            next_in: 0,
            progress: now,
            suspicion: None,
            redial_at: now + FIRST_REDIAL,
            messages: VecDeque::new(),
            pulling: VecDeque::new(),
            pulling_since: now,
            fetches: VecDeque::new(),
            advert: 0,
            introduced: false,
        }
    }

    /// Whether its hello has been answered.
    #[inline]
    pub fn is_up(&self) -> bool {
        self.confirmed > 0
    }

    pub fn is_waiting(&self) -> bool {
        !self.is_up() || self.full || self.sent > self.confirmed || !self.pulling.is_empty()
    }

    /// When it becomes suspect, if it is up and waiting.
    #[inline]
    pub fn suspect_at(&self, limits: &Limits) -> Duration {
        self.progress + limits.timeout / 2
    }

    pub fn suspicion(&self) -> Option<Suspicion> {
        self.suspicion.filter(|suspicion| suspicion.since > self.progress && self.is_waiting())
    }

    /// Whether it has owed an answer for the whole timeout.
    pub fn is_silent(&self, limits: &Limits, now: Duration) -> bool {
        self.suspicion().is_some() && now >= self.progress + limits.timeout
    }

    /// Counts a frame that has come in, and says when its receipt must go.
    #[inline(always)]
    pub fn count_frame(&mut self, delay_ack: bool, now: Duration) -> Duration {
        self.seen += 1;
        self.slack = if delay_ack { self.slack.saturating_sub(1) } else { 0 };
        match self.ack_due {
            Some(at) if !self.must_ack() || at <= now => at,
            _ => *self.ack_due.insert(now + if self.must_ack() { SOON } else { ACK_DELAY }),
        }
    }

    /// Whether the next frame must carry a receipt.
    #[inline]
    pub fn must_ack(&self) -> bool {
        self.slack == 0
    }

    pub fn note_receipt_sent(&mut self) {
        (self.ack_due, self.slack) = (None, DELAYED_FRAMES);
    }

    /// Counts a frame that the peer must answer.
    pub fn note_sent(&mut self, delay_ack: bool, now: Duration) {
        self.begin_waiting(now);
        (self.sent, self.delay_ack) = (self.sent + 1, delay_ack);
    }

    pub fn note_refusal(&mut self, now: Duration) {
        self.begin_waiting(now);
        self.full = true;
    }

    /// Whether the peer is taking its time over the receipt for one of the first `awaited` messages.
    pub fn needs_hurrying(&self, awaited: u64) -> bool {
        self.delay_ack && self.messages.iter().any(|&(_, sequence)| sequence < awaited)
    }

    /// Starts the timeout, unless it is running.
    pub fn begin_waiting(&mut self, now: Duration) {
        if !self.is_waiting() {
            self.progress = now;
        }
    }
}

pub struct Path {
    pub local: RailId,
    pub remote: RailId,
    pub address: Vec<u8>,
    pub ports: [PortEvent; 2],
    pub priority: u8,
    pub weight: u8,
    pub draining: bool,
    pub link: Option<LinkState>,
    /// It has not been up since it got these addresses or this side's port came back, which the peer may not know.
    pub is_new: bool,
    /// The news of its last link's loss, until another rail has taken it.
    pub loss_report: Option<Frame<'static>>,
    pub probe_at: Duration,
    pub backoff: Duration,
    healed_at: Duration,
    /// Its place in the round robins of messages and of stripes. The lowest is next.
    pub message_turn: u64,
    pub stripe_turn: u64,
    /// Bytes a second, while that is known.
    pub rate: Option<f64>,
    pub status: RailStatus,
}

impl Path {
    pub fn new(local: &RailAdvert, remote: &RailAdvert) -> Self {
        Self {
            local: local.id,
            remote: remote.id,
            address: remote.address.clone(),
            ports: [local.port, remote.port],
            priority: 0,
            weight: 1,
            draining: false,
            link: None,
            is_new: true,
            loss_report: None,
            probe_at: Duration::ZERO,
            backoff: FIRST_BACKOFF,
            healed_at: Duration::ZERO,
            message_turn: 0,
            stripe_turn: 0,
            rate: None,
            status: RailStatus { name: local.name.clone(), health: FULL_HEALTH, ..RailStatus::default() },
        }
    }

    #[inline]
    pub fn up_link(&self) -> Option<&LinkState> {
        self.link.as_ref().filter(|link| link.is_up())
    }

    /// Its link, if that may be given new work.
    #[inline]
    pub fn usable_link(&self) -> Option<&LinkState> {
        self.up_link().filter(|_| !self.draining)
    }

    /// Only the rails of the lowest rank carry data.
    #[inline]
    pub fn rank(&self) -> (bool, u8) {
        (self.status.health < SOUND_HEALTH, self.priority)
    }

    pub fn came_up(&mut self, now: Duration) {
        (self.backoff, self.healed_at, self.rate) = (FIRST_BACKOFF, now, None);
        self.is_new = false;
        self.status.joins += 1;
    }

    pub fn went_down(&mut self) {
        self.status.failures += 1;
        self.status.health = self.status.health.saturating_sub(HEALTH_STEP);
    }

    pub fn heal(&mut self, now: Duration) {
        while self.status.health < FULL_HEALTH && now >= self.healed_at + Duration::from_secs(1) {
            self.healed_at += Duration::from_secs(1);
            self.status.health = FULL_HEALTH.min(self.status.health + HEALTH_STEP);
        }
    }

    /// A rail that once seemed slow gets another chance, but the slower it was the more rarely.
    pub fn forget_stale_rate(&mut self, now: Duration) {
        if let Some(link) = self.link.as_ref().filter(|link| link.pulling.is_empty()) {
            let idle = (now - link.pulling_since).as_secs_f64();
            self.rate.take_if(|rate| idle * *rate > (STALE_AFTER_STRIPES * STRIPE) as f64);
        }
    }

    pub fn measure(&mut self, bytes: usize, time: Duration) {
        // A short stripe measures latency.
        if bytes < STRIPE / 4 {
            return;
        }
        // The average is of times, since completions that are polled together seem to take none.
        let pace = time.as_secs_f64().max(1e-7) / bytes as f64;
        self.rate = Some(1.0 / self.rate.map_or(pace, |rate| 0.875 / rate + 0.125 * pace));
    }

    pub fn state(&self) -> RailState {
        match &self.link {
            None => RailState::Down,
            Some(link) if !link.is_up() => RailState::Probing,
            Some(_) if !self.draining => RailState::Up,
            Some(link) if link.messages.is_empty() && link.pulling.is_empty() => RailState::Drained,
            Some(_) => RailState::Draining,
        }
    }
}
