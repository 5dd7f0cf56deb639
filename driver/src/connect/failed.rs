//! An error that keeps the buffer of the request that met it.

use std::fmt;

use crate::error::{Error, Status, debug_as_message};
use crate::verbs::{Buffer, Completion, Refused};

/// A request or a wait that ended badly. `?` turns it into an [`Error`], and drops the buffer.
pub struct Failed(Box<Parts>);

debug_as_message!(Failed);

struct Parts {
    error: Error,
    completion: Option<Completion>,
    /// The buffer of a request that was never posted.
    unposted: Option<Buffer>,
}

impl Failed {
    #[cold]
    pub(super) fn new(error: Error, unposted: Option<Buffer>) -> Self {
        Self(Box::new(Parts { error, completion: None, unposted }))
    }

    #[cold]
    pub(super) fn completed(error: Error, completion: Completion) -> Self {
        Self(Box::new(Parts { error, completion: Some(completion), unposted: None }))
    }

    #[inline]
    pub(super) fn check(completion: Completion) -> Result<Completion, Self> {
        match completion.check() {
            Ok(()) => Ok(completion),
            Err(error) => Err(Self::completed(error, completion)),
        }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.0.error
    }

    /// How the request ended, if it was a request that failed.
    pub fn status(&self) -> Option<Status> {
        self.0.completion.as_ref().map(Completion::status).filter(|&status| status != Status::Success)
    }

    /// The completion, with its buffer, if there was one.
    pub fn into_completion(self) -> Option<Completion> {
        self.0.completion
    }

    /// The request's buffer, whether or not it was posted.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.0.completion.and_then(Completion::into_buffer).or(self.0.unposted)
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl std::error::Error for Failed {}

impl From<Refused> for Failed {
    fn from(refused: Refused) -> Self {
        Self::new(refused.reason().into(), refused.into_buffer())
    }
}

impl From<Failed> for Error {
    fn from(failed: Failed) -> Self {
        failed.0.error
    }
}
