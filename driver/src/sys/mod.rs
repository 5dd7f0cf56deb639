//! What the driver needs of the operating system and the process. Nothing here knows of RDMA.

mod close_on_fork;
mod fork_epoch;
mod lock;
pub(crate) mod memory;

pub use close_on_fork::CloseOnFork;
pub(crate) use close_on_fork::{ForkGuard, without_fork};
pub(crate) use fork_epoch::{ForkEpoch, ForkFlag, OwnPages, ProcessLocal, RAISED, fork_generation};
#[cfg(feature = "tokio")]
pub(crate) use lock::Postponing;
pub(crate) use lock::{after_locks, contain_panic, lock};
pub(crate) use memory::host_page_size;
