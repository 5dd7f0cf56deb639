//! Builds the /sys, /proc and /dev of an imaginary machine in a temporary directory.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

pub const PF: &str = "0000:3b:00.0";

pub struct Tree(tempfile::TempDir);

impl Tree {
    /// A well-configured machine with one ConnectX-6 Dx, which mlx5_core holds and whose interface is up.
    pub fn with_card() -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        for (path, text) in [
            ("proc/cpuinfo", "vendor_id\t: GenuineIntel"),
            (
                "proc/interrupts",
                " 24:  0  IR-PCI-MSIX-0000:3b:00.0  0-edge  mlx5_async0\nLOC:  9  Local timer",
            ),
            ("proc/meminfo", "HugePages_Free:       64"),
            ("proc/self/limits", "Max locked memory         unlimited            unlimited            bytes"),
            ("proc/self/status", "CapEff:\t0000000000000000"),
            ("proc/sys/kernel/osrelease", "6.12.9-amd64"),
            ("dev/vfio/vfio", ""),
            ("sys/bus/pci/drivers/vfio-pci/bind", ""),
        ] {
            tree.write(path, text);
        }
        tree.add_function(PF, "0x15b3", "0x101d", 40);
        tree.set_driver(PF, Some("mlx5_core"));
        for (attribute, text) in [
            ("numa_node", "1"),
            ("sriov_totalvfs", "4"),
            ("sriov_drivers_autoprobe", "1"),
            ("current_link_width", "16"),
            ("max_link_width", "16"),
            ("current_link_speed", "16.0 GT/s PCIe"),
            ("max_link_speed", "16.0 GT/s PCIe"),
            ("net/ens1/flags", "0x1003"),
            ("net/ens1/type", "1"),
            ("net/ens1/address", "0c:42:a1:00:00:01"),
        ] {
            tree.write(device(PF, attribute), text);
        }
        tree
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn add_function(&self, address: &str, vendor: &str, id: &str, group: u32) {
        for (attribute, text) in
            [("vendor", vendor), ("device", id), ("numa_node", "-1"), ("driver_override", "(null)")]
        {
            self.write(device(address, attribute), text);
        }
        let group = format!("sys/kernel/iommu_groups/{group}");
        self.link(format!("{group}/devices/{address}"), device(address, ""));
        self.link(device(address, "iommu_group"), group);
    }

    pub fn set_driver(&self, address: &str, driver: Option<&str>) {
        self.remove(device(address, "driver"));
        if let Some(driver) = driver {
            self.write(format!("sys/bus/pci/drivers/{driver}/bind"), "");
            self.link(device(address, "driver"), format!("sys/bus/pci/drivers/{driver}"));
        }
    }

    pub fn write(&self, path: impl AsRef<Path>, text: &str) {
        fs::write(self.prepare(path), format!("{text}\n")).unwrap();
    }

    pub fn link(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        symlink(self.root().join(target), self.prepare(path)).unwrap();
    }

    pub fn remove(&self, path: impl AsRef<Path>) {
        let path = self.root().join(path);
        match path.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path).unwrap(),
            Ok(_) => fs::remove_file(path).unwrap(),
            Err(_) => {}
        }
    }

    fn prepare(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}

/// The path of a function's attribute, from the root.
pub fn device(address: &str, attribute: &str) -> String {
    format!("sys/bus/pci/devices/{address}/{attribute}")
}
