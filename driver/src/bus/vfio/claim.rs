//! Takes a function from VFIO, or says what stands in the way.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use vfio_ioctls::{VfioContainer, VfioDevice, VfioError};

use crate::error::{Error, Result};
use crate::host::{Host, PciAddress, PciFunction};
use crate::sys::thread::spawn;

/// An open function, in a container of its own.
pub(super) struct Claim {
    /// Empty only during the drop.
    device: Option<VfioDevice>,
    container: Arc<VfioContainer>,
    group: Option<RawFd>,
    group_link: PathBuf,
    in_background: AtomicBool,
}

impl Claim {
    pub(super) fn take(host: &Host, address: PciAddress) -> Result<Self> {
        let function = host.connectx(address)?;
        let Some(group) = function.iommu_group() else {
            return Err(Error::NoIommu { address, reason: "it is in no IOMMU group" });
        };
        if !function.is_bound_to_vfio() {
            return Err(Error::NotBound { address, driver: function.driver() });
        }
        let explain = |error| explain(host, &function, group, error);
        let container = Arc::new(VfioContainer::new(None).map_err(explain)?);
        let device = VfioDevice::new(function.sysfs_path(), container.clone(), false).map_err(explain)?;
        Ok(Self {
            device: Some(device),
            container,
            group: descriptor_of(&host.group_node(group)),
            group_link: function.sysfs_path().join("iommu_group"),
            in_background: AtomicBool::new(false),
        })
    }

    pub(super) fn device(&self) -> &VfioDevice {
        self.device.as_ref().expect("the device is there until the drop")
    }

    pub(super) fn container(&self) -> &VfioContainer {
        &self.container
    }

    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        [self.device().as_raw_fd(), self.container.as_raw_fd()].into_iter().chain(self.group).collect()
    }

    /// Leaves the close to a thread. Closing resets the function, and Linux waits a minute for one that is gone.
    pub(super) fn close_in_background(&self) {
        self.in_background.store(true, Ordering::Relaxed);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (device, group_link) = (self.device.take(), std::mem::take(&mut self.group_link));
        let close = move || device.into_iter().for_each(|device| close(device, &group_link));
        if *self.in_background.get_mut() {
            // Without a thread the closure is dropped here, which closes the function too.
            drop(spawn("bareverbs-close", close));
        } else {
            close();
        }
    }
}

/// vfio-ioctls keeps the group's descriptor to itself. A group can be open only once, so it is the one to `node`.
fn descriptor_of(node: &Path) -> Option<RawFd> {
    let mut open = fs::read_dir("/proc/thread-self/fd").ok()?.flatten();
    open.find(|link| fs::read_link(link.path()).is_ok_and(|target| target == node))?
        .file_name()
        .to_str()?
        .parse()
        .ok()
}

fn close(device: VfioDevice, group_link: &Path) {
    // vfio-ioctls panics when it drops a function that has left sysfs.
    if fs::read_link(group_link).is_err() {
        // SAFETY: `device` owns the descriptor, and is forgotten before it can use it again.
        drop(unsafe { OwnedFd::from_raw_fd(device.as_raw_fd()) });
        std::mem::forget(device);
    }
}

fn explain(host: &Host, function: &PciFunction, group: u32, error: VfioError) -> Error {
    let address = function.address();
    let node = host.group_node(group);
    match error {
        VfioError::OpenContainer(cause) if cause.kind() == ErrorKind::PermissionDenied => {
            Error::NodePermission { node: host.path("/dev/vfio/vfio") }
        }
        VfioError::OpenGroup(cause, _) if cause.kind() == ErrorKind::PermissionDenied => {
            Error::NodePermission { node }
        }
        VfioError::OpenGroup(cause, _) if cause.kind() == ErrorKind::ResourceBusy => {
            let unseen = || {
                format!("a process that this user cannot see (`sudo fuser -v {}` names it)", node.display())
            };
            Error::Busy {
                address,
                holder: host.group_holder(group).map_or_else(unseen, |holder| holder.to_string()),
            }
        }
        VfioError::OpenContainer(cause) | VfioError::OpenGroup(cause, _) => {
            Error::System { operation: "open the nodes in /dev/vfio (a container must be given them)", cause }
        }
        VfioError::GroupViable => {
            let blockers = host.group_blockers(function).unwrap_or_default();
            let others: Vec<_> = blockers.iter().map(|other| other.address().to_string()).collect();
            let others = if others.is_empty() { "another device".into() } else { others.join(", ") };
            Error::GroupShared { address, group, others }
        }
        VfioError::VfioExtension => {
            Error::NoIommu { address, reason: "the module vfio_iommu_type1 is not loaded" }
        }
        VfioError::ContainerSetIOMMU(cause) if cause.errno() == libc::EPERM => {
            Error::NoIommu { address, reason: "interrupt remapping is off" }
        }
        error => {
            Error::System { operation: "take the function through VFIO", cause: io::Error::other(error) }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A host with one function, at 0000:01:00.0.
    fn host(root: &Path, device_id: &str, links: &[(&str, &str)]) -> Host {
        let directory = root.join("sys/bus/pci/devices/0000:01:00.0");
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("vendor"), "0x15b3\n").unwrap();
        fs::write(directory.join("device"), device_id).unwrap();
        links.iter().for_each(|(name, target)| symlink(target, directory.join(name)).unwrap());
        Host::at(root)
    }

    #[test]
    fn a_function_that_cannot_be_taken_is_explained() {
        let in_kernel = [("iommu_group", "../7"), ("driver", "../mlx5_core")];
        for (address, device_id, links, words) in [
            ("02:00.0", "0x1017", &in_kernel[..], ["no PCI function", "bareverbs devices"]),
            ("01:00.0", "0x1234", &in_kernel, ["15b3:1234", "bareverbs devices"]),
            ("01:00.0", "0x1017", &in_kernel[1..], ["no IOMMU group", "bareverbs doctor"]),
            ("01:00.0", "0x1017", &in_kernel, ["mlx5_core", "bareverbs bind 0000:01:00.0"]),
        ] {
            let root = tempfile::tempdir().unwrap();
            let refusal = Claim::take(&host(root.path(), device_id, links), address.parse().unwrap()).err();
            let message = refusal.unwrap().to_string();
            assert!(words.iter().all(|word| message.contains(word)), "{message}");
        }
    }
}
