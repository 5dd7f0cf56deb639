//! One PCI function's directory in sysfs.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::{HostError, Model, PciAddress, VFIO_DRIVER, list};

/// A PCI function. Its ids are read once; every other answer is the kernel's at the time of the call.
#[derive(Clone, Debug)]
pub struct PciFunction {
    address: PciAddress,
    directory: PathBuf,
    vendor_id: u16,
    device_id: u16,
}

/// The width and speed of a PCIe link.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PcieLink {
    /// The number of lanes.
    pub width: u8,
    /// Gigatransfers a second on each lane.
    pub speed: f32,
}

impl PciFunction {
    pub(super) fn read(address: PciAddress, directory: PathBuf) -> Result<Self, HostError> {
        let id = |name| {
            let path = directory.join(name);
            let text = fs::read_to_string(&path).map_err(|error| match error.kind() {
                ErrorKind::NotFound => HostError::NoSuchFunction { address },
                _ => HostError::io("read", &path)(error),
            })?;
            u16::from_str_radix(text.trim().trim_start_matches("0x"), 16)
                .map_err(|error| HostError::io("parse", &path)(io::Error::other(error)))
        };
        Ok(Self { address, vendor_id: id("vendor")?, device_id: id("device")?, directory })
    }

    /// Its address.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// Its directory in sysfs.
    pub fn sysfs_path(&self) -> &Path {
        &self.directory
    }

    /// Its PCI vendor id.
    pub fn vendor_id(&self) -> u16 {
        self.vendor_id
    }

    /// Its PCI device id.
    pub fn device_id(&self) -> u16 {
        self.device_id
    }

    /// Which ConnectX it is, if any.
    pub fn model(&self) -> Option<Model> {
        Model::from_ids(self.vendor_id, self.device_id)
    }

    /// The kernel driver that holds it.
    pub fn driver(&self) -> Option<String> {
        self.link_target("driver")
    }

    /// Whether vfio-pci, or a variant of it such as `mlx5_vfio_pci`, holds it.
    pub fn is_bound_to_vfio(&self) -> bool {
        self.driver().is_some_and(|driver| driver == VFIO_DRIVER || driver.ends_with("_vfio_pci"))
    }

    /// Its IOMMU group; none when the IOMMU is off, even if VFIO's no-IOMMU mode has made one up.
    pub fn iommu_group(&self) -> Option<u32> {
        let made_up = self.attribute::<String>("iommu_group/name").is_some_and(|name| name == "vfio-noiommu");
        self.link_target("iommu_group").filter(|_| !made_up)
    }

    /// The NUMA node nearest to it, where the firmware tells.
    pub fn numa_node(&self) -> Option<u32> {
        self.attribute("numa_node")
    }

    /// The network interfaces that its kernel driver has made.
    pub fn interfaces(&self) -> Vec<String> {
        list(&self.directory.join("net")).unwrap_or_default()
    }

    /// The physical function behind this virtual one. A guest does not see it.
    pub fn physical_function(&self) -> Option<PciAddress> {
        self.link_target("physfn")
    }

    /// Its enabled virtual functions, by index.
    pub fn virtual_functions(&self) -> Vec<PciAddress> {
        (0..).map_while(|index: u32| self.link_target(&format!("virtfn{index}"))).collect()
    }

    /// How many virtual functions its firmware allows.
    pub fn max_virtual_functions(&self) -> u32 {
        self.attribute("sriov_totalvfs").unwrap_or(0)
    }

    /// The link as it was trained.
    pub fn current_link(&self) -> Option<PcieLink> {
        self.link("current")
    }

    /// The best link that the card can make.
    pub fn max_link(&self) -> Option<PcieLink> {
        self.link("max")
    }

    /// Whether its driver does DMA of its own, so that VFIO will not take its group.
    pub(super) fn blocks_vfio(&self) -> bool {
        !self.is_bound_to_vfio() && self.driver().is_some_and(|name| name != "pci-stub" && name != "pcieport")
    }

    fn link(&self, which: &str) -> Option<PcieLink> {
        let speed: String = self.attribute(&format!("{which}_link_speed"))?;
        Some(PcieLink {
            width: self.attribute(&format!("{which}_link_width")).filter(|&width| width != 0)?,
            speed: speed.split(' ').next()?.parse().ok()?,
        })
    }

    fn attribute<T: FromStr>(&self, name: &str) -> Option<T> {
        fs::read_to_string(self.directory.join(name)).ok()?.trim().parse().ok()
    }

    fn link_target<T: FromStr>(&self, name: &str) -> Option<T> {
        fs::read_link(self.directory.join(name)).ok()?.file_name()?.to_str()?.parse().ok()
    }
}
