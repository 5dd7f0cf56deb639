//! What Linux knows about a PCI function before the driver opens it, for finding cards and for a
//! bond's choice of rail. Nothing here touches a device.

mod address;
mod error;
mod function;
mod holder;
mod model;
mod record;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub use address::{ParsePciAddressError, PciAddress};
pub use error::HostError;
pub use function::{PciFunction, PcieLink};
#[doc(hidden)]
pub use holder::Holder;
pub use model::Model;
#[doc(hidden)]
pub use record::{BindRecord, InterfaceRecord};

/// The kernel driver that hands a function to user space.
#[doc(hidden)]
pub const VFIO_DRIVER: &str = "vfio-pci";

/// A machine, seen through its `/sys`, `/proc`, `/dev` and `/run`.
#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

impl Host {
    /// This machine.
    pub fn system() -> Self {
        Self::at("/")
    }

    /// The machine whose files lie under `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Where one of the machine's paths, such as `/dev/vfio/vfio`, lies.
    #[doc(hidden)]
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The function at `address`, of any vendor.
    pub fn function(&self, address: PciAddress) -> Result<PciFunction, HostError> {
        PciFunction::read(address, self.path(format!("/sys/bus/pci/devices/{address}")))
    }

    /// The function at `address`, provided that it is one that the driver supports.
    pub fn connectx(&self, address: PciAddress) -> Result<PciFunction, HostError> {
        let function = self.function(address)?;
        match function.model() {
            Some(model) if model.is_supported() => Ok(function),
            Some(model) => Err(HostError::TooOld { address, model: model.name() }),
            None => Err(HostError::NotConnectX {
                address,
                vendor: function.vendor_id(),
                device: function.device_id(),
            }),
        }
    }

    /// Every ConnectX function, supported or not, in address order.
    pub fn connectx_functions(&self) -> Result<Vec<PciFunction>, HostError> {
        let mut functions = self.functions_in("/sys/bus/pci/devices")?;
        functions.retain(|function| function.model().is_some());
        Ok(functions)
    }

    /// The other members of `function`'s IOMMU group whose drivers keep VFIO from taking the group.
    #[doc(hidden)]
    pub fn group_blockers(&self, function: &PciFunction) -> Result<Vec<PciFunction>, HostError> {
        let Some(group) = function.iommu_group() else { return Ok(Vec::new()) };
        let mut members = self.functions_in(&format!("/sys/kernel/iommu_groups/{group}/devices"))?;
        members.retain(|member| member.address() != function.address() && member.blocks_vfio());
        Ok(members)
    }

    /// The device node of an IOMMU group.
    #[doc(hidden)]
    pub fn group_node(&self, group: u32) -> PathBuf {
        self.path(format!("/dev/vfio/{group}"))
    }

    fn functions_in(&self, directory: &str) -> Result<Vec<PciFunction>, HostError> {
        let path = self.path(directory);
        let names = match list(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            names => names.map_err(HostError::io("list", &path))?,
        };
        let mut addresses: Vec<PciAddress> = names.iter().filter_map(|name| name.parse().ok()).collect();
        addresses.sort();
        addresses
            .into_iter()
            .map(|address| self.function(address))
            // A function may be unplugged between the listing and the look at it.
            .filter(|function| !matches!(function, Err(HostError::NoSuchFunction { .. })))
            .collect()
    }
}

/// The names in a directory, sorted.
fn list(directory: &Path) -> std::io::Result<Vec<String>> {
    let mut names = std::fs::read_dir(directory)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect::<std::io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}
