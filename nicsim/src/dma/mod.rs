//! The only way from the model to host memory: an IOMMU, and areas that are reached through it.

mod area;
mod iommu;
mod keeper;

pub(crate) use area::Area;
pub(crate) use iommu::Iommu;
pub(crate) use keeper::{Cause, DmaFault, Keeper, Transfer};
