//! Why a queue did not take a request.

/// The reason for a [`Refused`](crate::Refused). Nothing was posted, and the queue is as it was.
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

impl From<Refusal> for super::Error {
    #[cold]
    fn from(reason: Refusal) -> Self {
        Self::Refused(reason)
    }
}
