//! What Linux knows about a PCI function before the driver opens it, for finding cards and for a
//! bond's choice of rail. Nothing here touches a device.

mod address;
mod error;
mod function;
mod holder;
mod model;
mod record;

use std::io::ErrorKind;
use std::ops::RangeInclusive;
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

    /// The memory that PCI devices and bridges claim. Unlike `/proc/iomem`, sysfs shows it to every user.
    pub(crate) fn pci_windows(&self) -> Vec<RangeInclusive<u64>> {
        const IORESOURCE_MEM: u64 = 0x200;
        let window = |line: &str| {
            let mut words = line
                .split_whitespace()
                .map(|word| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok());
            let (first, last, flags) = (words.next()??, words.next()??, words.next()??);
            (flags & IORESOURCE_MEM != 0 && first != 0 && first <= last).then_some(first..=last)
        };
        let devices = self.path("/sys/bus/pci/devices");
        let names = list(&devices).unwrap_or_default();
        let tables =
            names.iter().filter_map(|name| std::fs::read_to_string(devices.join(name).join("resource")).ok());
        tables.flat_map(|table| table.lines().filter_map(window).collect::<Vec<_>>()).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_windows_are_the_assigned_memory_of_every_device() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::at(root.path());
        for (device, table) in [
            (
                "0000:00:01.0",
                "0x0 0x0 0x0\n0x1000 0x1fff 0x101\n0x0000004000000000 0x0000007fffffffff 0x0000000000102201\n",
            ),
            ("10000:01:00.0", "0xc0000000 0xc1ffffff 0x40200\n0x0 0xfffff 0x20040200\nnoise\n"),
        ] {
            let folder = host.path("/sys/bus/pci/devices").join(device);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("resource"), table).unwrap();
        }
        assert_eq!(host.pci_windows(), [0x40_0000_0000..=0x7f_ffff_ffff, 0xc000_0000..=0xc1ff_ffff]);
    }
}
