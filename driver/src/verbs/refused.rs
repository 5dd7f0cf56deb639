//! The error of a post, which gives the buffer back.

use super::Buffer;
use crate::error::{Error, Refusal, debug_as_message};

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

impl From<Refused> for Error {
    #[cold]
    fn from(refused: Refused) -> Self {
        refused.reason.into()
    }
}
