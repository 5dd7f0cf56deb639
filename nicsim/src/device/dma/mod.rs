//! The only way from the model to host memory: an IOMMU, and regions that are reached through it.

mod backend;
mod copy;
mod iommu;
mod region;

pub(crate) use backend::{Cause, DmaBackend, DmaFault, Transfer};
pub(crate) use copy::before_last_word;
pub use iommu::BadMapping;
pub(crate) use iommu::{HostSlice, Iommu, Translation};
pub(crate) use region::DmaRegion;
