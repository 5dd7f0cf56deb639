//! Applies a fault plan to one function's frames. It has no clock or I/O, and stands before any wire.

use std::net::Ipv4Addr;
use std::time::Duration;

use hwmodel::roce::{Bth, EthernetHeader};
use hwmodel::{Layout, Mac};

use super::holding::Holding;
use super::running::Running;
use super::{Action, Direction, FaultPlan};
use crate::frame::{self, CONGESTION_BYTE, Outline};
use crate::probe::Probe;
use crate::{Function, Presence, Wire};

/// What lies between a function and its wire. With no rules, frames pass straight through.
#[derive(Debug, Default)]
pub struct Faults {
    rules: Vec<Running>,
    outgoing: Holding,
    incoming: Holding,
    /// The frame that the function is building.
    reserved: Vec<u8>,
    link_down: bool,
    now: Duration,
}

impl Faults {
    /// Takes the rules for a function with these names and this address. Functions draw different numbers if their
    /// first names differ, whatever addresses they happen to get.
    pub fn new(plan: &FaultPlan, names: &[&str], address: Ipv4Addr, now: Duration) -> Self {
        let salt = crc32fast::hash(names.first().map_or(&[], |name| name.as_bytes()));
        let mut seeds = fastrand::Rng::with_seed(plan.seed ^ u64::from(salt) << 32);
        let is_ours = |name: &str| names.contains(&name) || name.parse() == Ok(address);
        let rules = plan
            .rules
            .iter()
            .enumerate()
            .map(|(place, rule)| Running::new(rule.clone(), place, seeds.fork(), now));
        let rules = rules.filter(|running| running.rule.function.as_deref().is_none_or(is_ours)).collect();
        Self { rules, now, ..Self::default() }
    }

    /// Each rule's name, and how often it has fired here.
    pub(crate) fn counts(&self) -> Vec<(String, u64)> {
        self.rules.iter().map(|running| (running.name.clone(), running.fired)).collect()
    }

    /// Sets the time, follows the schedules, and hands the function the frames that have become due.
    pub fn tick(&mut self, now: Duration, function: &mut Function) -> usize {
        self.now = self.now.max(now);
        self.follow_schedules(function);
        self.deliver(function)
    }

    fn follow_schedules(&mut self, function: &mut Function) {
        self.rules.iter_mut().for_each(|running| running.tick(self.now, function));
        let down = self.rules.iter().any(Running::holds_link_down);
        if std::mem::replace(&mut self.link_down, down) != down {
            function.set_link(!down);
        }
    }

    /// Lifts what the rules were holding down.
    pub(crate) fn withdraw(self, function: &mut Function) {
        if self.link_down {
            function.set_link(true);
        }
    }

    fn deliver(&mut self, function: &mut Function) -> usize {
        self.incoming.release(self.now, |frame| function.receive(frame))
    }

    /// When [`tick`](Self::tick) or [`transmit`](Self::transmit) next has something to do.
    pub fn next_deadline(&self) -> Option<Duration> {
        let changes = self.rules.iter().filter_map(|running| running.next_change);
        changes.chain(self.outgoing.next_due()).chain(self.incoming.next_due()).chain(self.pause()).min()
    }

    /// Whether the function must wait for time to pass before it sends more.
    pub(crate) fn pushes_back(&self) -> bool {
        self.outgoing.is_full() || self.pause().is_some()
    }

    fn pause(&self) -> Option<Duration> {
        self.rules.iter().map(Running::pauses_until).max().filter(|&until| until > self.now)
    }

    /// Takes a frame from the wire, for the function.
    pub fn receive(&mut self, frame: &[u8], function: &mut Function) {
        if self.rules.iter().all(|running| running.rule.direction == Direction::Out)
            || Probe::parse(frame).is_some()
        {
            return function.receive(frame);
        }
        if !self.incoming.is_full() {
            let copy = self.incoming.copy_of(frame);
            self.apply(Direction::In, copy);
        }
        self.follow_schedules(function);
        self.deliver(function);
    }

    /// Sends what is due, and what the function has. Returns a count that is zero only if no frame moved.
    pub fn transmit(&mut self, function: &mut Function, wire: &mut impl Wire) -> usize {
        if self.rules.is_empty() {
            return function.transmit(wire);
        }
        let released = self.release(wire);
        let sent = function.transmit(&mut FaultyWire { faults: self, wire });
        self.rules.iter_mut().for_each(|running| running.backlogged = function.has_output());
        self.follow_schedules(function);
        released + sent
    }

    fn release(&mut self, wire: &mut impl Wire) -> usize {
        self.outgoing.release(self.now, |frame| wire.enqueue(frame))
    }

    fn apply(&mut self, way: Direction, mut frame: Vec<u8>) {
        let holding = if way == Direction::Out { &mut self.outgoing } else { &mut self.incoming };
        let Some(outline) = Outline::of(&frame) else { return holding.push(self.now, frame) };
        let (ethernet, bth) = (EthernetHeader::from_prefix(&frame), Bth::from_prefix(&frame[outline.bth..]));
        let peer = if way == Direction::Out { ethernet.destination() } else { ethernet.source() };
        let (mut due, mut copies, mut reordered, mut corrupted) = (self.now, 0, false, false);
        for running in &mut self.rules {
            if !running.hits(way, peer, bth, self.now) {
                continue;
            }
            match running.rule.action {
                Action::Duplicate => copies += 1,
                Action::Reorder => reordered = true,
                // A second flip could undo the first.
                Action::Corrupt if std::mem::replace(&mut corrupted, true) => continue,
                Action::Corrupt => corrupt(&mut frame, outline, &mut running.dice),
                Action::Delay { time, jitter } => {
                    let extra = running.dice.u64(..=jitter.as_nanos().try_into().unwrap_or(u64::MAX));
                    due = due.saturating_add(time).saturating_add(Duration::from_nanos(extra));
                }
                Action::RateLimit { bytes_per_second, burst } => {
                    let paced = running.pace(way, outline.end(), due, bytes_per_second, burst);
                    if std::mem::replace(&mut due, paced) == paced {
                        continue;
                    }
                }
                Action::Drop | Action::BlackHole => {
                    running.count();
                    return holding.recycle(frame);
                }
                Action::LinkDown | Action::Device(_) => continue,
            }
            running.count();
        }
        for _ in 0..copies {
            let copy = holding.copy_of(&frame);
            holding.push(due, copy);
        }
        if reordered { holding.set_aside(due, frame) } else { holding.push(due, frame) }
    }
}

/// Gives the frame its CRC, and then flips a bit that the CRC covers, after the UDP header.
fn corrupt(frame: &mut Vec<u8>, outline: Outline, dice: &mut fastrand::Rng) {
    frame::seal(frame);
    let offset = dice.u32(..(outline.end().min(frame.len()) - outline.bth - 1) as u32) as usize;
    frame[outline.bth + offset + usize::from(offset >= CONGESTION_BYTE)] ^= 1 << dice.u8(..8);
}

struct FaultyWire<'a, W> {
    faults: &'a mut Faults,
    wire: &'a mut W,
}

impl<W: Wire> Wire for FaultyWire<'_, W> {
    fn reserve(&mut self, to: Mac, len: usize) -> Option<&mut [u8]> {
        let faults = &mut *self.faults;
        // A rule on the function that a frame has just set off acts before the next frame.
        let changing =
            faults.rules.iter().any(|running| running.next_change.is_some_and(|at| at <= faults.now));
        if changing || faults.pushes_back() || self.wire.reserve(to, len).is_none() {
            return None;
        }
        faults.reserved.resize(len, 0);
        Some(&mut faults.reserved)
    }

    fn send(&mut self) {
        let next = self.faults.outgoing.buffer();
        let frame = std::mem::replace(&mut self.faults.reserved, next);
        self.faults.apply(Direction::Out, frame);
        self.faults.release(self.wire);
    }

    fn enqueue(&mut self, frame: &[u8]) {
        let (faults, copy) = (&mut *self.faults, frame.to_vec());
        match Probe::parse(frame) {
            // It must not overtake the frame that a rate limit is pacing.
            Some(_) => faults.outgoing.push(faults.pause().unwrap_or(faults.now), copy),
            None => faults.apply(Direction::Out, copy),
        }
        faults.release(self.wire);
    }

    fn presence(&mut self, of: Mac) -> Presence {
        match self.wire.presence(of) {
            // Frames for a stopped peer keep to the rate too.
            Presence::Stopped if self.faults.pushes_back() => Presence::Running,
            presence => presence,
        }
    }

    fn peer_acks_unasked(&self) -> bool {
        self.wire.peer_acks_unasked()
    }

    fn window(&self) -> Option<u32> {
        self.wire.window()
    }
}
