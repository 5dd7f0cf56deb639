//! Why an access was refused.

use std::fmt;

use hwmodel::Mkey;

use super::rights::Rights;
use super::translations::MAX_INDIRECTION;
use crate::device::dma::DmaFault;

/// Why a key did not give access. It is boxed, so that results on the common path fit in registers.
#[derive(Debug)]
pub(crate) struct AccessError(Box<AccessCause>);

#[derive(Debug)]
pub(crate) enum AccessCause {
    NoSuchKey(Mkey),
    Free(Mkey),
    OtherDomain(Mkey),
    OtherQueuePair(Mkey),
    PastRanges(Mkey),
    NoPage(Mkey, u64),
    TooDeep(Mkey),
    SplitWord(Mkey),
    Deallocated(Mkey),
    Unchangeable(Mkey, String),
    Forbidden(Mkey, Rights),
    OutOfBounds { key: Mkey, address: u64, len: u64, start: u64, key_len: u64 },
    Dma(DmaFault),
}

impl AccessError {
    pub(crate) fn key(&self) -> Option<Mkey> {
        use AccessCause::*;
        match *self.0 {
            NoSuchKey(key) | Free(key) | OtherDomain(key) | OtherQueuePair(key) => Some(key),
            PastRanges(key) | NoPage(key, _) | TooDeep(key) | SplitWord(key) | Deallocated(key) => Some(key),
            Unchangeable(key, _) | Forbidden(key, _) | OutOfBounds { key, .. } => Some(key),
            Dma(_) => None,
        }
    }
}

impl From<AccessCause> for AccessError {
    fn from(cause: AccessCause) -> Self {
        Self(Box::new(cause))
    }
}

impl From<DmaFault> for AccessError {
    #[cold]
    fn from(fault: DmaFault) -> Self {
        AccessCause::Dma(fault).into()
    }
}

impl fmt::Display for AccessError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            AccessCause::NoSuchKey(key) => write!(f, "key {key} does not exist"),
            AccessCause::OtherDomain(key) => write!(f, "key {key} belongs to another protection domain"),
            AccessCause::Free(key) => write!(f, "key {key} is free: it has been invalidated, or never bound"),
            AccessCause::OtherQueuePair(key) => write!(f, "key {key} belongs to another queue pair"),
            AccessCause::PastRanges(key) => write!(f, "key {key} is longer than the ranges in its list"),
            AccessCause::NoPage(key, address) => {
                write!(f, "the list of key {key} has no page that allows this at {address:#x}")
            }
            AccessCause::TooDeep(key) => {
                write!(f, "key {key} nests more than {MAX_INDIRECTION} lists of keys")
            }
            AccessCause::SplitWord(key) => write!(f, "the atomic's word lies in two ranges of key {key}"),
            AccessCause::Deallocated(key) => write!(f, "the device memory of key {key} has been freed"),
            AccessCause::Unchangeable(key, why) => write!(f, "key {key} cannot be changed: {why}"),
            AccessCause::Forbidden(key, rights) => write!(f, "key {key} does not grant {rights}"),
            AccessCause::OutOfBounds { key, address, len, start, key_len } => {
                write!(
                    f,
                    "{len} bytes at {address:#x} are outside key {key}, which covers {key_len} bytes at {start:#x}"
                )
            }
            AccessCause::Dma(fault) => fault.fmt(f),
        }
    }
}

/// Why a gather or scatter list could not be used.
#[derive(Debug)]
pub(crate) enum ListError {
    /// The list holds only this many bytes.
    TooShort(u64),
    Access(AccessError),
}

impl From<AccessError> for ListError {
    fn from(error: AccessError) -> Self {
        Self::Access(error)
    }
}

impl fmt::Display for ListError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooShort(len) => write!(f, "the message is longer than the buffer's {len} bytes"),
            Self::Access(error) => error.fmt(f),
        }
    }
}
