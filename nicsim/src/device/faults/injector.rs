//! Keeps count towards each device fault, and remembers what the ones that have fired are doing.

use std::time::Duration;

use hwmodel::cmd::Opcode;

use crate::fault::{DeviceFault, FaultKind, FaultTrigger};

/// Something that a trigger counts.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Trigger {
    Start,
    Command(Opcode),
    Completion,
}

/// Why a function has stopped working.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Halt {
    Removed,
    Fatal,
}

/// What firmware is slow over: its start, the next stage of a late link, or the command in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    Start,
    Link,
    Slot(u64),
}

/// Times are nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wait {
    /// Counted from the next tick.
    For(u64),
    Until(u64),
    Over,
    Forever,
}

#[derive(Debug, Default)]
pub(crate) struct Injector {
    /// The faults still to fire, each with the number of its events that are left.
    waiting: Vec<(DeviceFault, u64)>,
    /// Kinds that have fired and not yet found something to spoil.
    armed: Vec<FaultKind>,
    /// Whether `waiting` or `armed` has anything, for the fast path.
    any_armed: bool,
    halt: Option<Halt>,
    delay: u64,
    tasks: Vec<(Task, Wait)>,
}

impl Injector {
    pub(crate) fn new(faults: &[DeviceFault]) -> Self {
        let mut injector = Self::default();
        faults.iter().for_each(|&fault| injector.add(fault));
        injector
    }

    pub(crate) fn add(&mut self, fault: DeviceFault) {
        let count = match fault.trigger {
            FaultTrigger::Start => 1,
            FaultTrigger::Command(nth) | FaultTrigger::Opcode(_, nth) | FaultTrigger::Completion(nth) => {
                nth.get()
            }
        };
        self.waiting.push((fault, count));
        self.any_armed = true;
    }

    pub(crate) fn awaits(&self, fault: DeviceFault) -> bool {
        self.waiting.iter().any(|&(waiting, _)| waiting == fault)
    }

    #[inline(always)]
    pub(crate) fn is_armed(&self) -> bool {
        self.any_armed
    }

    pub(crate) fn halt(&self) -> Option<Halt> {
        self.halt
    }

    /// Counts an event, and returns the faults that it fires.
    pub(crate) fn count(&mut self, trigger: Trigger) -> Vec<DeviceFault> {
        let is_due = |(fault, left): &mut (DeviceFault, u64)| {
            *left -= u64::from(match (fault.trigger, trigger) {
                (FaultTrigger::Opcode(wanted, _), Trigger::Command(opcode)) => wanted == opcode,
                (FaultTrigger::Start, Trigger::Start)
                | (FaultTrigger::Command(_), Trigger::Command(_))
                | (FaultTrigger::Completion(_), Trigger::Completion) => true,
                _ => false,
            });
            *left == 0
        };
        let fired: Vec<_> = self.waiting.extract_if(.., is_due).map(|(fault, _)| fault).collect();
        for fault in &fired {
            match fault.kind {
                FaultKind::Removal => self.halt = Some(Halt::Removed),
                FaultKind::FatalSyndrome => self.halt = self.halt.or(Some(Halt::Fatal)),
                FaultKind::SlowFirmware(delay) => {
                    self.delay = delay.as_nanos().try_into().unwrap_or(u64::MAX)
                }
                kind => self.armed.push(kind),
            }
        }
        self.any_armed = !self.waiting.is_empty() || !self.armed.is_empty();
        fired
    }

    /// Says whether a fault of this kind is waiting for something to spoil, and uses it up.
    pub(crate) fn take(&mut self, kind: FaultKind) -> bool {
        self.armed.iter().position(|&armed| armed == kind).map(|index| self.armed.remove(index)).is_some()
    }

    /// Starts the wait before firmware turns to `task`, which lasts `least` unless a fault makes it longer.
    pub(crate) fn begin(&mut self, task: Task, least: Duration) {
        let delay = self.delay.max(least.as_nanos() as u64);
        let wait = match task {
            Task::Slot(_) if self.take(FaultKind::CommandTimeout) => Wait::Forever,
            _ if delay == 0 => Wait::Over,
            _ => Wait::For(delay),
        };
        self.tasks.push((task, wait));
    }

    /// Whether the wait for `task` is over, if it has begun.
    pub(crate) fn is_due(&self, task: Task) -> Option<bool> {
        self.tasks.iter().find(|(other, _)| *other == task).map(|&(_, wait)| wait == Wait::Over)
    }

    pub(crate) fn finish(&mut self, task: Task) {
        self.tasks.retain(|(other, _)| *other != task);
    }

    /// Moves the waits on, and says whether one has ended.
    pub(crate) fn tick(&mut self, now: u64) -> bool {
        let mut ended = false;
        for (_, wait) in &mut self.tasks {
            match *wait {
                Wait::For(delay) => *wait = Wait::Until(now.saturating_add(delay)),
                Wait::Until(end) if end <= now => (*wait, ended) = (Wait::Over, true),
                _ => {}
            }
        }
        ended
    }

    pub(crate) fn next_deadline(&self) -> Option<u64> {
        let end = |&(_, wait): &(Task, Wait)| match wait {
            Wait::For(_) => Some(0),
            Wait::Until(end) => Some(end),
            Wait::Over | Wait::Forever => None,
        };
        self.tasks.iter().filter_map(end).min()
    }

    /// Firmware starts afresh. That cures a fatal syndrome, but not slowness or a removal.
    pub(crate) fn restart(&mut self) {
        self.halt.take_if(|halt| *halt == Halt::Fatal);
        self.tasks.clear();
        self.begin(Task::Start, Duration::ZERO);
    }
}
