//! Registered memory: buffers that move through queues, and regions that peers may access.

mod adopted;
mod buffer;
mod key;
mod loan;
mod pool;
mod region;
mod remote;

pub use adopted::NotAdopted;
pub use buffer::Buffer;
pub(super) use buffer::Chain;
pub use key::{MemoryKey, Rights, Segment};
pub use loan::Loan;
pub use pool::Pool;
pub use region::{Export, Region};
pub use remote::{Access, Remote};
