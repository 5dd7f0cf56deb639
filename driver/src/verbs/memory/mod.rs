//! Registered memory: buffers that move through queues, and regions that peers may access.

mod buffer;
mod key;
mod pool;
mod region;
mod remote;

pub use buffer::Buffer;
pub(super) use buffer::Links;
pub use key::{MemoryKey, Rights, Segment};
pub use pool::Pool;
pub use region::{Export, Region};
pub use remote::{Access, Remote};
