//! Why a queue did not take a request.

use super::Buffer;
use crate::error::debug_as_message;

/// The reason for a [`Refused`]. Nothing was posted, and the queue is as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its variant")]
pub enum Refusal {
    #[error("the queue is full at its depth of {depth}; poll for completions first")]
    QueueFull { depth: u32 },
    #[error("the queue pair is not ready; initialise it before receives and connect it before requests")]
    NotReady,
    #[error("the queue belongs to the parent process; a forked child must open a device of its own")]
    Inherited,
    #[error("{len} bytes exceed the {limit} that the remote range, the datagram or the device allows")]
    TooLong { len: u64, limit: u64 },
    #[error("{len} inline bytes exceed the queue pair's max_inline of {limit}; raise it, or post a buffer")]
    InlineTooLong { len: u64, limit: u32 },
    #[error("a list of {count} segments exceeds the limit of {limit}; see max_gather and max_scatter")]
    TooManySegments { count: u64, limit: u32 },
    #[error("an atomic's result takes exactly 8 bytes, not {len}; set the buffer's length")]
    AtomicLength { len: u64 },
    #[error("{0}")]
    Unsupported(&'static str),
}

/// A request that a queue did not take, with its buffer.
#[derive(thiserror::Error)]
#[error("cannot post: {reason}")]
pub struct Refused {
    pub(super) reason: Refusal,
    pub(super) buffer: Option<Buffer>,
}

debug_as_message!(Refused);

impl Refused {
    /// Why the request was refused.
    #[inline]
    pub fn reason(&self) -> Refusal {
        self.reason
    }

    /// The request's buffer, unless its data was inline.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

impl From<Refusal> for crate::Error {
    #[cold]
    fn from(reason: Refusal) -> Self {
        Self::Refused(reason)
    }
}

impl From<Refused> for crate::Error {
    #[cold]
    fn from(refused: Refused) -> Self {
        refused.reason.into()
    }
}
