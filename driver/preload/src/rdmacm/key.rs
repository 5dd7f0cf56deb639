//! How the other files name an id.

use std::ptr;

use super::abi::rdma_cm_id;

/// The address of an id's public part.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub *mut rdma_cm_id);

impl Key {
    /// For the poller.
    pub fn token(self) -> u64 {
        self.0.addr() as u64
    }

    /// Good only for looking the id up.
    pub fn from_token(token: u64) -> Self {
        Self(ptr::without_provenance_mut(token as usize))
    }
}
