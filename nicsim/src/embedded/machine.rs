//! A function together with its link, its clock and its interrupt lines.

use std::os::fd::RawFd;
use std::time::Duration;

use super::clock::Clock;
use super::handoff::Model;
use crate::fabric::Request;
use crate::link::Link;
use crate::outlet::Outlet;
use crate::{FabricPort, Function};

/// Frames taken in one step. It is small so that the application can repost receives in between.
const RECEIVE_BUDGET: usize = 32;
/// The application's threads run the timers once in this many polls and doorbells.
const CALLS_PER_TICK: u32 = 256;

pub(super) struct Machine {
    pub(super) function: Function,
    /// Most functions have none. It goes before the port, so that its thread ends first.
    link: Option<Box<Link>>,
    port: FabricPort,
    calls: u32,
    /// The driver has read the device clock, so its timestamps are worth a clock reading in each step.
    pub(super) precise_time: bool,
    /// Only the background thread moves frames.
    pub(super) late: bool,
    clock: Clock,
    pub(super) outlet: Outlet,
}

impl Machine {
    pub(super) fn new(function: Function, port: FabricPort, link: Option<Box<Link>>) -> Self {
        let outlet = Outlet::new(port.address());
        Self {
            function,
            link,
            port,
            calls: 0,
            precise_time: false,
            late: false,
            clock: Clock::start(),
            outlet,
        }
    }

    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        let of_link = self.link.iter().flat_map(|link| link.descriptors());
        self.outlet.descriptors().chain([self.port.descriptor()]).chain(of_link).collect()
    }

    pub(super) fn now(&self) -> Duration {
        self.clock.now()
    }

    /// One step on behalf of an empty poll. Returns the number of frames moved.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> usize {
        self.count_call();
        if self.port.has_input() || self.function.has_output() { self.exchange() } else { 0 }
    }

    #[inline(always)]
    fn count_call(&mut self) {
        self.calls = self.calls.wrapping_add(1);
        if self.calls.is_multiple_of(CALLS_PER_TICK) {
            self.tick();
        }
    }

    /// Receives and then sends. Returns the number of frames moved.
    #[inline(never)]
    pub(super) fn exchange(&mut self) -> usize {
        self.stamp_time();
        let received = match &mut self.link {
            None => self.port.receive(RECEIVE_BUDGET, |frame| self.function.receive(frame)),
            Some(link) => link.receive(self.clock.epoch, RECEIVE_BUDGET, &mut self.function, &mut self.port),
        };
        received + self.flush()
    }

    /// Sends what is waiting, and passes on interrupts and explanations. Returns the number of frames sent.
    #[inline(always)]
    pub(super) fn flush(&mut self) -> usize {
        let sent = if self.function.has_output() { self.transmit() } else { 0 };
        self.outlet.drain(&mut self.function);
        sent
    }

    /// Follows a register write, on whichever thread made it.
    pub(super) fn follow_up(&mut self) {
        if !self.late {
            self.flush();
        } else {
            self.outlet.drain(&mut self.function);
        }
    }

    #[inline(never)]
    fn transmit(&mut self) -> usize {
        if let Some(link) = &mut self.link {
            return link.transmit(self.clock.epoch, &mut self.function, &mut self.port);
        }
        let sent = self.function.transmit(&mut self.port);
        self.port.flush();
        sent
    }

    #[inline(always)]
    fn stamp_time(&mut self) {
        if self.precise_time {
            self.function.set_time(self.clock.estimate());
        }
    }

    #[inline(never)]
    pub(super) fn tick(&mut self) {
        let now = self.now();
        self.function.tick(now);
        if self.link.is_some() {
            self.transmit();
        }
        self.port.tick(now);
        self.port.take_explanations().iter().for_each(|line| self.outlet.explain(line));
        self.answer_requests();
        self.outlet.drain(&mut self.function);
    }

    /// The driver reads the health counter even while all else sleeps, so this is when an idle port looks at its files.
    pub(super) fn keep_files(&mut self) {
        self.port.keep_files(self.clock.now());
    }

    fn answer_requests(&mut self) {
        let Self { function, link, port, .. } = self;
        port.show_link(function.is_link_up());
        port.answer_requests(|port, request| {
            match request {
                Request::Stats => {}
                Request::LinkUp => function.set_link(true),
                Request::LinkDown => function.set_link(false),
            }
            port.show_link(function.is_link_up());
            let mut stats = function.stats();
            link.iter().for_each(|link| link.count_into(&mut stats));
            stats
        });
    }

    /// How long until the function or its link has something to do unprompted.
    pub(super) fn time_to_deadline(&self) -> Option<Duration> {
        let of_link = self.link.as_ref().and_then(|link| link.next_deadline());
        let deadline = [self.function.next_deadline(), self.port.next_deadline(), of_link]
            .into_iter()
            .flatten()
            .min()?;
        Some(deadline.saturating_sub(self.now()))
    }
}

impl Model for Machine {
    #[inline(always)]
    fn doorbell(&mut self, offset: u64, value: [u8; 8]) {
        self.stamp_time();
        self.function.doorbell(offset, value);
        self.flush();
        self.count_call();
    }

    fn deferred_doorbell(&mut self, offset: u64, value: [u8; 8]) {
        self.stamp_time();
        self.function.doorbell(offset, value);
        self.follow_up();
    }

    fn has_input(&self) -> bool {
        self.port.has_input()
    }
}
