//! How a connection ends.
//!
//! No socket stays open, so the goodbye travels on the queue pair itself, behind every earlier request: a write of
//! no bytes with a reserved immediate value.

use crate::{Completion, Operation, Remote, Request, Status};

const IMMEDIATE: u32 = u32::from_be_bytes(*b"BYE\xff");
const ID: u64 = u64::from_be_bytes(*b"goodbye\xff");

/// Why a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Departure {
    /// The peer disconnected, and all that it sent before has arrived.
    #[error("the peer disconnected")]
    Goodbye,
    /// This side disconnected, and all that it sent before has arrived.
    #[error("this side disconnected")]
    Closed,
    /// This side dropped the connection without telling the peer.
    #[error("this side aborted it")]
    Aborted,
    /// A request, a receive or a ping failed. A peer that has died gives [`Status::RetryExceeded`].
    #[error("{0}")]
    Failed(Status),
    /// The client was accepted, but hung up or fell silent before it confirmed.
    #[error("the client did not finish the address exchange")]
    Unconfirmed,
    /// This side disconnected, and the peer did not take the goodbye in time.
    #[error("the peer did not take the goodbye in time; it needs a receive posted for that")]
    TimedOut,
    /// The peer sent more than the program was willing to leave unread.
    #[error("the peer had more unread messages than `max_unread` allows")]
    Flooded,
    /// The device, the completion queue or the runtime that served the connection has stopped.
    #[error("its device failed, or its runtime shut down")]
    Stopped,
}

pub(super) fn goodbye() -> Request<'static, &'static [u8]> {
    Request::write(&[][..], Remote::default()).immediate(IMMEDIATE).id(ID)
}

pub(super) fn is_own_goodbye(completion: &Completion) -> bool {
    completion.id() == ID && completion.operation() == Operation::Write && !completion.has_buffer()
}

impl Completion {
    /// Whether this receive was taken by the peer's [goodbye](crate::Connection::disconnect): a write of no bytes
    /// whose immediate value is `0x4259_45ff`. Only a program that polls for itself sees one.
    #[inline]
    pub fn is_goodbye(&self) -> bool {
        self.operation() == Operation::ReceiveWrite
            && self.immediate() == Some(IMMEDIATE)
            && self.byte_len() == 0
    }
}
