//! What `devices`, `doctor` and `run` ask about this machine's devices.

use std::path::PathBuf;

use bareverbs::Device;
use bareverbs::host::{Model, PciFunction};

/// Without this check, a mistyped `--sysroot` would pass for a machine that has no card.
pub fn parse_sysroot(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text))
        .filter(|root| root.is_dir())
        .ok_or("expected a directory that holds a copy of /sys")
}

/// Why `device` cannot be opened, if it cannot.
pub fn obstacle_to_opening(device: &str) -> Option<String> {
    Device::open(device).err().map(|error| error.to_string())
}

/// What sysfs shows to be in the way of opening `function`.
pub fn obstacle(function: &PciFunction) -> Option<String> {
    if !function.model().is_some_and(Model::is_supported) {
        Some("older than ConnectX-5".to_owned())
    } else if function.iommu_group().is_none() {
        Some("no IOMMU: run `bareverbs doctor`".to_owned())
    } else if !function.is_bound_to_vfio() {
        Some(format!("needs `bareverbs bind {}`", function.address()))
    } else {
        None
    }
}
