//! How a connection ends.
//!
//! No socket stays open, so the disconnect request travels on the queue pair itself, behind every earlier request: a
//! write of no bytes with a reserved immediate value. The public interface calls it the goodbye.

use crate::error::Operation;
use crate::verbs::{Completion, Remote, Request};

const IMMEDIATE: u32 = u32::from_be_bytes(*b"BYE\xff");
const ID: u64 = u64::from_be_bytes(*b"goodbye\xff");

pub(super) fn disconnect_request() -> Request<'static, &'static [u8]> {
    Request::write(&[][..], Remote::default()).immediate(IMMEDIATE).id(ID)
}

pub(super) fn is_own_disconnect(completion: &Completion) -> bool {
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
