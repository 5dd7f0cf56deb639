//! The only way from the model to host memory: an IOMMU, and areas that are reached through it.

mod area;
mod iommu;

pub(crate) use area::Area;
pub(crate) use iommu::{DmaFault, Iommu};
