//! How the other files name an id.

use super::abi::rdma_cm_id;

/// The address of an id's public part.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub *mut rdma_cm_id);
