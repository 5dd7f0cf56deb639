//! The only way from the model to host memory: an IOMMU, and areas that are reached through it.

mod area;
mod copy;
mod iommu;
mod keeper;

pub(crate) use area::Area;
pub(crate) use copy::before_last_word;
pub(crate) use iommu::Iommu;
pub(crate) use keeper::{Cause, DmaFault, Keeper, Transfer};
