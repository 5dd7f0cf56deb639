//! Memory that the device can reach: what the driver owns, and what an application lends.

mod owned;
mod pin;
mod records;
mod space;
mod system;

pub(crate) use owned::DmaMemory;
pub(crate) use pin::Pin;
pub(crate) use records::{DoorbellRecord, RecordPool};
pub(crate) use space::DmaSpace;
pub(crate) use system::host_page_size;
