//! A function together with its link, its clock and its interrupt lines.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use super::handoff::Model;
use crate::{FabricPort, Function, INTERRUPT_VECTORS};

/// Frames taken in one step. It is small so that the application can repost receives in between.
const RECEIVE_BUDGET: usize = 32;
/// A polling caller reads the clock once in this many polls.
const POLLS_PER_TICK: u32 = 256;
/// Explanations printed before the rest are dropped, when the program has no `tracing` subscriber.
const MAX_PRINTED: u32 = 100;

pub(super) struct Machine {
    pub(super) function: Function,
    port: FabricPort,
    polls: u32,
    /// The driver has read the device clock, so its timestamps are worth a clock reading in each step.
    pub(super) precise_time: bool,
    /// Only the background thread moves frames.
    pub(super) late: bool,
    epoch: Instant,
    pub(super) interrupts: [Option<File>; INTERRUPT_VECTORS as usize],
    printed: u32,
}

impl Machine {
    pub(super) fn new(function: Function, port: FabricPort) -> Self {
        let interrupts = Default::default();
        Self {
            function,
            port,
            polls: 0,
            precise_time: false,
            late: false,
            epoch: Instant::now(),
            interrupts,
            printed: 0,
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// One step on behalf of an empty poll. Returns the number of frames moved.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> usize {
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_TICK) {
            self.tick();
        }
        if self.port.has_input() || self.function.has_output() { self.exchange() } else { 0 }
    }

    /// Receives and then sends. Returns the number of frames moved.
    #[inline(never)]
    pub(super) fn exchange(&mut self) -> usize {
        self.stamp_time();
        let received = self.port.receive(RECEIVE_BUDGET, |frame| self.function.receive(frame));
        received + self.flush()
    }

    /// Sends what is waiting, and passes on interrupts and explanations. Returns the number of frames sent.
    #[inline(always)]
    pub(super) fn flush(&mut self) -> usize {
        let sent = if self.function.has_output() { self.transmit() } else { 0 };
        if self.function.has_signals() {
            self.signal();
        }
        sent
    }

    /// Follows a register write, on whichever thread made it.
    pub(super) fn follow_up(&mut self) {
        if !self.late {
            self.flush();
        } else if self.function.has_signals() {
            self.signal();
        }
    }

    #[inline(never)]
    fn transmit(&mut self) -> usize {
        let sent = self.function.transmit(&mut self.port);
        self.port.flush();
        sent
    }

    #[inline(always)]
    fn stamp_time(&mut self) {
        if self.precise_time {
            self.function.set_time(self.now());
        }
    }

    #[inline(never)]
    pub(super) fn tick(&mut self) {
        let now = self.now();
        self.function.tick(now);
        self.port.tick(now);
        if self.function.has_signals() {
            self.signal();
        }
    }

    /// How long until the function or its link has something to do unprompted.
    pub(super) fn time_to_deadline(&self) -> Option<Duration> {
        let deadline = self.function.next_deadline().into_iter().chain(self.port.next_deadline()).min()?;
        Some(deadline.saturating_sub(self.now()))
    }

    #[cold]
    fn signal(&mut self) {
        for line in self.function.take_explanations() {
            self.explain(&line);
        }
        let fired = self.function.take_interrupts();
        for (vector, line) in self.interrupts.iter().enumerate() {
            if let Some(mut eventfd) = line.as_ref().filter(|_| fired >> vector & 1 != 0) {
                // It fails only if its count is full, and then the interrupt is pending anyway.
                let _ = eventfd.write(&1u64.to_ne_bytes());
            }
        }
    }

    pub(super) fn explain(&mut self, line: &str) {
        let function = self.port.address();
        if tracing::dispatcher::has_been_set() {
            return tracing::warn!(target: "nicsim", "{function}: {line}");
        }
        self.printed = self.printed.saturating_add(1);
        let line = match self.printed {
            ..MAX_PRINTED => line,
            MAX_PRINTED => "further explanations need a `tracing` subscriber",
            _ => return,
        };
        let _ = writeln!(std::io::stderr(), "nicsim: {function}: {line}");
    }
}

impl Model for Machine {
    #[inline(always)]
    fn doorbell(&mut self, offset: u64, value: [u8; 8]) {
        self.stamp_time();
        self.function.doorbell(offset, value);
        self.flush();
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
