//! What injected faults do to the device.

mod injector;

use std::time::Duration;

use hwmodel::cmd::Opcode;
use hwmodel::cqe::Cqe;
use hwmodel::eqe::{Eqe, EventType};

pub(super) use self::injector::{Halt, Injector, Task, Trigger};
use super::{DiagnosticKind, Nic, Quirks};
use crate::fault::FaultKind;

/// As a completion it passes for a success, of a queue pair that is most unlikely to exist. As an event it is
/// given a type that a driver must act on.
const NOISE: [u8; 64] = *b"\xd7\xe9\x1c\x6b\x42\xf0\x8d\x35\xaa\x07\x5e\xc3\x99\x2f\x71\xb8\x14\xed\x60\x3a\xcf\x86\
    \x0b\x57\xf4\x28\x9d\x4e\xb1\x63\xda\x05\x7c\xe2\x39\x90\x4b\xa6\x1f\xc8\x55\xfb\x82\x2d\x6e\xb7\x10\xd3\x48\x9f\
    \x26\xe5\x7a\x03\xbc\x51\x0a\xde\xad\x67\x93\x3c\xf1\x00";

impl Nic {
    /// Fires the faults that wait for this event.
    #[cold]
    pub(crate) fn trigger(&mut self, trigger: Trigger) {
        for fault in self.faults.count(trigger) {
            self.signals.explain(DiagnosticKind::Injected, format_args!("injected the fault {fault}"));
        }
        if self.faults.halt().is_some() {
            // Nothing gets in or out any more, and what then goes wrong inside is of no interest.
            self.memory.iommu.set_bus_master(false);
            self.vport.change(|vport| vport.admin_up = false);
            self.signals.muted = true;
        }
        if let Some(eq) = self.eqs.values_mut().next()
            && self.faults.take(FaultKind::GarbageEqe)
        {
            eq.push(&self.memory.iommu, &mut self.signals, *Eqe(NOISE).set_kind(EventType::PAGE_REQUEST));
        }
    }

    /// Says whether firmware turns to the command in `slot` now. If not, it is asked again later.
    pub(crate) fn admits_command(&mut self, slot: u64, opcode: Opcode) -> bool {
        let task = Task::Slot(slot);
        if self.faults.is_due(task).is_none() {
            self.trigger(Trigger::Command(opcode));
            self.faults.begin(task, self.time_taken_over(opcode));
            // Linux's health poll runs on until just after this command, so only slow firmware shows it.
            self.shows_enabled &= opcode != Opcode::DISABLE_HCA || self.faults.is_due(task) == Some(true);
        }
        self.faults.halt().is_none() && self.faults.is_due(task) == Some(true)
    }

    fn time_taken_over(&self, opcode: Opcode) -> Duration {
        Duration::from_millis(match opcode {
            _ if !self.quirks.contains(Quirks::SLOW_COMMANDS) => 0,
            Opcode::ENABLE_HCA | Opcode::INIT_HCA | Opcode::TEARDOWN_HCA | Opcode::DISABLE_HCA => 50,
            Opcode::MANAGE_PAGES | Opcode::ACCESS_REG | Opcode::CREATE_EQ | Opcode::TO_ERR_QP => 2,
            _ => 0,
        })
    }

    /// Counts a completion, and gives what to write in its place, if anything.
    #[cold]
    pub(super) fn corrupt_completion(&mut self) -> Option<&'static Cqe> {
        self.trigger(Trigger::Completion);
        self.faults.take(FaultKind::GarbageCqe).then_some(&Cqe(NOISE))
    }
}
