//! Event queues, and the interrupts that they raise.

use hwmodel::Layout;
use hwmodel::context::Eqc;
use hwmodel::eqe::{Eqe, EventType};
use hwmodel::uar::INDEX_MASK;

use crate::device::DiagnosticKind;
use crate::device::dma::{DmaRegion, Iommu};
use crate::device::{Nic, Signals};

#[derive(Debug)]
pub(crate) struct EventQueue {
    ring: DmaRegion,
    context: Eqc,
    /// One bit for each type of asynchronous event that the queue takes.
    subscriptions: u64,
    producer: u32,
    consumer: u32,
    armed: bool,
}

impl EventQueue {
    pub(crate) fn new(ring: DmaRegion, context: &Eqc, subscriptions: u64) -> Self {
        Self { ring, context: *context, subscriptions, producer: 0, consumer: 0, armed: false }
    }

    /// The context as QUERY_EQ reports it.
    pub(crate) fn query(&self) -> Eqc {
        *{ self.context }.set_producer_counter(self.producer).set_consumer_counter(self.consumer)
    }

    fn takes(&self, kind: EventType) -> bool {
        self.subscriptions >> kind.0 & 1 != 0
    }

    fn unread(&self) -> u32 {
        self.producer.wrapping_sub(self.consumer) & INDEX_MASK
    }

    pub(crate) fn push(&mut self, iommu: &Iommu, signals: &mut Signals, mut event: Eqe) {
        let (size, kind) = (1 << self.context.log_eq_size(), event.kind());
        if self.unread() >= size && !self.context.oi() {
            return signals.explain(
                DiagnosticKind::Overrun,
                format_args!("an EQ overran its {size} entries and lost a {kind} event"),
            );
        }
        event.set_owner((self.producer & size != 0).into());
        let offset = u64::from(self.producer & (size - 1)) * Eqe::SIZE as u64;
        if let Err(fault) = self.ring.write(iommu, offset, &event.0) {
            return signals
                .explain(DiagnosticKind::DmaFault, format_args!("an EQ lost a {kind} event: {fault}"));
        }
        self.producer = self.producer.wrapping_add(1);
        self.interrupt_if_due(signals);
    }

    fn interrupt_if_due(&mut self, signals: &mut Signals) {
        if self.armed && self.unread() > 0 {
            self.armed = false;
            signals.interrupts |= 1 << self.context.intr();
        }
    }
}

impl Nic {
    /// Sends an asynchronous event to every queue that subscribes to it, and says whether any does.
    pub(crate) fn raise(&mut self, event: Eqe) -> bool {
        let mut heard = false;
        for eq in self.eqs.values_mut().filter(|eq| eq.takes(event.kind())) {
            eq.push(&self.memory.iommu, &mut self.signals, event);
            heard = true;
        }
        heard
    }

    /// Whether any queue subscribes to this kind of event.
    pub(crate) fn has_eq_for(&mut self, kind: EventType) -> bool {
        self.eqs.values_mut().any(|eq| eq.takes(kind))
    }

    /// Raises an event about a queue pair or a shared receive queue.
    pub(crate) fn raise_for_queue(&mut self, kind: EventType, number: u32) {
        self.raise(*Eqe::new().set_kind(kind).set_queue_number(number));
    }

    /// Takes the word of an EQ doorbell.
    pub(crate) fn update_eq(&mut self, uar: u32, word: u32, arm: bool) {
        let eqn = word >> 24;
        let Some(eq) = self.eqs.get_mut(eqn).filter(|eq| eq.context.uar_page() == uar) else {
            return self.signals.explain(
                DiagnosticKind::IgnoredWrite,
                format_args!("UAR {uar:#x} has no EQ {eqn:#x} to update"),
            );
        };
        eq.consumer = word & INDEX_MASK;
        eq.armed |= arm;
        eq.interrupt_if_due(&mut self.signals);
    }
}
