//! What a function tells its host: interrupts, and diagnostics that hardware could not give.

use std::fmt;

use hwmodel::cqe::Syndrome;
use hwmodel::eqe::EventType;
use hwmodel::{Mkey, Qpn};

/// Diagnostics beyond this many are dropped until the host collects them.
const MAX_DIAGNOSTICS: usize = 64;

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiagnosticKind {
    /// A write to a register or a doorbell was ignored.
    IgnoredWrite,
    /// Firmware refused a command, or could not read it.
    CommandFailed,
    /// The driver left objects behind, or touched a page that it had given to firmware.
    Teardown,
    /// An injected fault fired.
    Injected,
    /// A completion or event queue overran.
    Overrun,
    /// The IOMMU refused an access to a queue.
    DmaFault,
    /// A send request completed with this error.
    SendFailed(Syndrome),
    /// A peer's request or datagram was refused.
    RequestRefused,
    /// An Ethernet frame was too long for the port or for its buffer.
    FrameDropped,
    /// A receive completed with this error.
    ReceiveFailed(Syndrome),
    /// A queue failed with this event.
    QueueFailed(EventType),
}

/// A queue, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queue {
    /// A queue pair.
    Qp(Qpn),
    /// A completion queue.
    Cq(u32),
    /// An Ethernet send queue.
    Sq(u32),
    /// An Ethernet receive queue.
    Rq(u32),
}

/// Why a function refused or lost something. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnostic {
    /// What went wrong.
    pub kind: DiagnosticKind,
    /// Where.
    pub queue: Option<Queue>,
    /// The index of the send WQE.
    pub request: Option<u16>,
    /// The memory key that gave no access.
    pub key: Option<Mkey>,
    detail: String,
}

impl Diagnostic {
    #[cold]
    pub(super) fn new(kind: DiagnosticKind, detail: fmt::Arguments<'_>) -> Self {
        Self { kind, queue: None, request: None, key: None, detail: detail.to_string() }
    }

    pub(super) fn on(self, queue: Queue) -> Self {
        Self { queue: Some(queue), ..self }
    }

    pub(super) fn with_key(self, key: Option<Mkey>) -> Self {
        Self { key, ..self }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.queue {
            Some(Queue::Qp(qpn)) => write!(f, "QP {qpn}: ")?,
            Some(Queue::Cq(cqn)) if self.kind == DiagnosticKind::Overrun => write!(f, "CQ {cqn:#x} ")?,
            Some(Queue::Cq(cqn)) => write!(f, "CQ {cqn:#x}: ")?,
            Some(Queue::Sq(sqn)) => write!(f, "SQ {sqn:#x}: ")?,
            Some(Queue::Rq(rqn)) => write!(f, "RQ {rqn:#x}: ")?,
            None => {}
        }
        if let (DiagnosticKind::SendFailed(syndrome), Some(index)) = (self.kind, self.request) {
            write!(f, "send WQE {index} failed with {syndrome}: ")?;
        }
        f.write_str(&self.detail)
    }
}

#[derive(Debug, Default)]
pub(super) struct Signals {
    /// One bit for each vector that has fired.
    pub(super) interrupts: u64,
    pub(super) diagnostics: Vec<Diagnostic>,
    /// The function has been halted, and has nothing more to report.
    pub(super) muted: bool,
}

impl Signals {
    #[cold]
    pub(super) fn report(&mut self, diagnostic: Diagnostic) {
        if !self.muted && self.diagnostics.len() < MAX_DIAGNOSTICS {
            self.diagnostics.push(diagnostic);
        }
    }

    /// Reports something that concerns no one queue.
    #[cold]
    pub(super) fn explain(&mut self, kind: DiagnosticKind, detail: fmt::Arguments<'_>) {
        self.report(Diagnostic::new(kind, detail));
    }
}
