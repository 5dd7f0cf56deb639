//! Applies a fault plan to the frames of any port. It has no clock or I/O.

use std::net::Ipv4Addr;
use std::time::Duration;

use hwmodel::Mac;
use hwmodel::neighbour::{Frame, is_discovery};
use hwmodel::roce::EthernetHeader;

use super::delay_queue::DelayQueue;
use super::rule_state::{FaultTarget, RuleState};
use super::{Action, Direction, FaultPlan};
use crate::port::frame::{self, CONGESTION_BYTE, RoceFrame};
use crate::port::probe::Probe;
use crate::port::{Port, Presence};

/// The rules in force for one port, and the frames that they are holding back.
#[derive(Debug, Default)]
pub(crate) struct Faults {
    rules: Vec<RuleState>,
    outgoing: DelayQueue,
    incoming: DelayQueue,
    /// The frame that is being built.
    reserved: Vec<u8>,
    link_down: bool,
    now: Duration,
}

impl Faults {
    /// Takes the rules for a function with these names and this address. Functions draw different numbers if their
    /// first names differ, whatever addresses they happen to get.
    pub(crate) fn new(plan: &FaultPlan, names: &[&str], address: Ipv4Addr, now: Duration) -> Self {
        let salt = crc32fast::hash(names.first().map_or(&[], |name| name.as_bytes()));
        let mut seeds = fastrand::Rng::with_seed(plan.seed ^ u64::from(salt) << 32);
        let is_ours = |name: &str| names.contains(&name) || name.parse() == Ok(address);
        let start = |(place, rule): (_, &super::Rule)| RuleState::new(rule.clone(), place, seeds.fork(), now);
        let rules = plan.rules.iter().enumerate().map(start);
        let rules = rules.filter(|state| state.rule.function.as_deref().is_none_or(is_ours)).collect();
        Self { rules, now, ..Self::default() }
    }

    pub(crate) fn wrap<'a>(&'a mut self, now: Duration, inner: &'a mut dyn Port) -> Impaired<'a> {
        self.now = self.now.max(now);
        Impaired { faults: self, window: inner.window(), inner }
    }

    /// Each rule's name, and how often it has fired here.
    pub(crate) fn counts(&self) -> Vec<(String, u64)> {
        self.rules.iter().map(|state| (state.name.clone(), state.fired)).collect()
    }

    /// Whether a rule waits to act on its target. No frame passes until [`follow_schedules`](Self::follow_schedules).
    pub(crate) fn is_change_due(&self) -> bool {
        self.rules.iter().any(|state| state.next_change.is_some_and(|at| at <= self.now))
    }

    pub(crate) fn follow_schedules(&mut self, target: &mut dyn FaultTarget) {
        self.rules.iter_mut().for_each(|state| state.tick(self.now, target));
        let down = self.rules.iter().any(RuleState::holds_link_down);
        if std::mem::replace(&mut self.link_down, down) != down {
            target.set_link(!down);
        }
    }

    /// Lifts what the rules were holding down.
    pub(crate) fn withdraw(self, target: &mut dyn FaultTarget) {
        if self.link_down {
            target.set_link(true);
        }
    }

    /// Notes whether the sender has frames left, in which case a rate limit makes up for a late step.
    pub(crate) fn set_backlogged(&mut self, backlogged: bool) {
        self.rules.iter_mut().for_each(|state| state.backlogged = backlogged);
    }

    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        let changes = self.rules.iter().filter_map(|state| state.next_change);
        changes.chain(self.outgoing.next_due()).chain(self.incoming.next_due()).chain(self.pause()).min()
    }

    /// Whether the sender must wait for time to pass.
    pub(crate) fn pushes_back(&self) -> bool {
        self.outgoing.is_full() || self.pause().is_some()
    }

    fn pause(&self) -> Option<Duration> {
        self.rules.iter().map(RuleState::pauses_until).max().filter(|&until| until > self.now)
    }

    /// Queues the frame as the rules say, unless one loses it.
    fn apply(&mut self, way: Direction, mut frame: Vec<u8>) {
        let queue = if way == Direction::Out { &mut self.outgoing } else { &mut self.incoming };
        let ethernet: EthernetHeader = frame::header(&frame, 0).unwrap_or_default();
        let peer = if way == Direction::Out { ethernet.destination() } else { ethernet.source() };
        let roce = RoceFrame::parse(&frame).map(|roce| (roce.bth(), roce.offset..roce.end()));
        if roce.is_none() && is_discovery(&frame) {
            let lost = self.rules.iter_mut().any(|state| state.loses_discovery(way, peer, self.now));
            return if lost { queue.recycle(frame) } else { queue.insert(self.now, frame) };
        }
        let (bth, packet) = roce.unzip();
        let len = packet.as_ref().map_or(frame.len(), |packet| packet.end);
        let (mut due, mut copies, mut reordered, mut corrupted) = (self.now, 0, false, false);
        for state in &mut self.rules {
            if !state.hits(way, peer, bth, self.now) {
                continue;
            }
            match (state.rule.action, &packet) {
                (Action::Duplicate, _) => copies += 1,
                (Action::Reorder, _) => reordered = true,
                // A second flip could undo the first.
                (Action::Corrupt, _) if std::mem::replace(&mut corrupted, true) => continue,
                (Action::Corrupt, Some(packet)) => {
                    frame::seal(&mut frame);
                    let end = packet.end.min(frame.len());
                    flip_a_bit(&mut frame[packet.start..end], &mut state.rng);
                }
                (Action::Delay { time, jitter }, _) => {
                    let extra = state.rng.u64(..=jitter.as_nanos().try_into().unwrap_or(u64::MAX));
                    due = due.saturating_add(time).saturating_add(Duration::from_nanos(extra));
                }
                (Action::RateLimit { bytes_per_second, burst }, _) => {
                    let paced = state.pace(way, len, due, bytes_per_second, burst);
                    if std::mem::replace(&mut due, paced) == paced {
                        continue;
                    }
                }
                // Ethernet's own checksum would lose any other frame that was corrupted.
                (Action::Drop | Action::BlackHole, _) | (Action::Corrupt, None) => {
                    state.count();
                    return queue.recycle(frame);
                }
                (Action::LinkDown | Action::Device(_), _) => continue,
            }
            state.count();
        }
        for _ in 0..copies {
            let copy = queue.copy_of(&frame);
            queue.push(due, copy);
        }
        if reordered { queue.set_aside(due, frame) } else { queue.push(due, frame) }
    }
}

/// Changes a bit that the invariant CRC covers, or one of the CRC's own.
fn flip_a_bit(packet: &mut [u8], rng: &mut fastrand::Rng) {
    let offset = rng.u32(..packet.len() as u32 - 1) as usize;
    packet[offset + usize::from(offset >= CONGESTION_BYTE)] ^= 1 << rng.u8(..8);
}

/// A port behind [`Faults`]. With no rules, frames pass straight through.
pub(crate) struct Impaired<'a> {
    pub(crate) faults: &'a mut Faults,
    inner: &'a mut dyn Port,
    window: Option<u32>,
}

impl Impaired<'_> {
    /// Sends the frames whose delay is over, and returns how many.
    pub(crate) fn send_due(&mut self) -> usize {
        self.faults.outgoing.release(self.faults.now, |frame| self.inner.enqueue(frame))
    }

    /// Sends all the frames that are held back, due or not.
    pub(crate) fn send_all(&mut self) {
        self.faults.outgoing.release(Duration::MAX, |frame| self.inner.enqueue(frame));
    }
}

impl Port for Impaired<'_> {
    fn reserve(&mut self, to: Mac, len: usize) -> Option<&mut [u8]> {
        let faults = &mut *self.faults;
        if faults.rules.is_empty() {
            return self.inner.reserve(to, len);
        }
        if faults.is_change_due() || faults.pushes_back() || self.inner.reserve(to, len).is_none() {
            return None;
        }
        faults.reserved.resize(len, 0);
        Some(&mut faults.reserved)
    }

    fn send(&mut self) {
        if self.faults.rules.is_empty() {
            return self.inner.send();
        }
        let next = self.faults.outgoing.buffer();
        let frame = std::mem::replace(&mut self.faults.reserved, next);
        self.faults.apply(Direction::Out, frame);
        self.send_due();
    }

    fn enqueue(&mut self, frame: &[u8]) {
        let copy = self.faults.outgoing.copy_of(frame);
        match Probe::parse(frame) {
            // It must not overtake the frame that a rate limit is pacing.
            Some(_) => self.faults.outgoing.push(self.faults.pause().unwrap_or(self.faults.now), copy),
            None => self.faults.apply(Direction::Out, copy),
        }
        self.send_due();
    }

    fn receive(&mut self, budget: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        let faults = &mut *self.faults;
        if faults.rules.iter().all(|state| state.rule.direction == Direction::Out) {
            return if budget == 0 { 0 } else { self.inner.receive(budget, deliver) };
        }
        let (mut taken, released) = (0, faults.incoming.release(faults.now, &mut *deliver));
        while taken < budget {
            let mut admit = |frame: &[u8]| match Probe::parse(frame) {
                Some(_) => deliver(frame),
                None if faults.incoming.is_full() => {}
                None => {
                    let copy = faults.incoming.copy_of(frame);
                    faults.apply(Direction::In, copy);
                }
            };
            if self.inner.receive(1, &mut admit) == 0 {
                break;
            }
            taken += 1;
            if faults.is_change_due() {
                break;
            }
            faults.incoming.release(faults.now, &mut *deliver);
        }
        released + taken
    }

    fn answer(&mut self, frame: &[u8]) -> Option<Frame> {
        self.inner.answer(frame)
    }

    fn presence(&mut self, of: Mac) -> Presence {
        match self.inner.presence(of) {
            // Frames for a stopped peer keep to the rate too.
            Presence::Stopped if self.faults.pushes_back() => Presence::Running,
            presence => presence,
        }
    }

    fn window(&self) -> Option<u32> {
        self.window
    }
}
