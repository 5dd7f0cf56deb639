//! Answers sysfs writes and `ip` commands on a made-up tree as Linux would, and can fail any one of them.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::{fs, io};

use bareverbs::host::Host;
use serde_json::json;

use super::kernel::Kernel;
use super::sysfs::{PF, Tree, device};
use crate::support::failure::{Failure, Outcome};

pub struct FakeKernel {
    pub tree: Tree,
    pub host: Host,
    /// Every command that changed something.
    pub commands: RefCell<Vec<String>>,
    /// How many calls succeed before one fails.
    pub fail_after: Cell<Option<usize>>,
    pub vfio_declines: Cell<bool>,
}

impl FakeKernel {
    pub fn new() -> Self {
        let tree = Tree::with_card();
        let host = Host::at(tree.root());
        Self {
            tree,
            host,
            commands: RefCell::default(),
            fail_after: Cell::new(None),
            vfio_declines: Cell::new(false),
        }
    }

    pub fn attribute(&self, address: &str, name: &str) -> String {
        fs::read_to_string(self.host.path(device(address, name))).unwrap().trim().to_owned()
    }

    pub fn driver(&self, address: &str) -> Option<String> {
        self.host.function(address.parse().unwrap()).unwrap().driver()
    }

    fn call(&self) -> io::Result<()> {
        let left = self.fail_after.get();
        self.fail_after.set(left.and_then(|left| left.checked_sub(1)));
        if left == Some(0) { Err(io::Error::other("injected")) } else { Ok(()) }
    }

    fn attach(&self, address: &str, driver: &str) -> io::Result<()> {
        let wanted = self.attribute(address, "driver_override").replace("(null)", "mlx5_core");
        if self.driver(address).is_some() || wanted != driver {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        self.tree.set_driver(address, Some(driver));
        Ok(())
    }

    fn set_vf_count(&self, count: u32) {
        for index in 0..4 {
            let (vf, link) = (format!("0000:3b:01.{index}"), device(PF, &format!("virtfn{index}")));
            for path in [&link, &device(&vf, ""), &format!("sys/kernel/iommu_groups/{}", 50 + index)] {
                self.tree.remove(path);
            }
            if index < count {
                self.tree.add_function(&vf, "0x15b3", "0x101e", 50 + index);
                self.tree.link(&link, device(&vf, ""));
                self.tree.link(device(&vf, "physfn"), device(PF, ""));
                let autoprobe = self.attribute(PF, "sriov_drivers_autoprobe") == "1";
                self.tree.set_driver(&vf, autoprobe.then_some("mlx5_core"));
            }
        }
    }
}

impl Kernel for FakeKernel {
    fn store(&self, attribute: &Path, value: &str) -> io::Result<()> {
        self.call()?;
        let owner = fs::canonicalize(attribute.parent().unwrap())?;
        let owner = owner.file_name().unwrap().to_str().unwrap();
        match attribute.file_name().unwrap().to_str().unwrap() {
            "unbind" if self.driver(value).as_deref() == Some(owner) => self.tree.set_driver(value, None),
            "bind" => self.attach(value, owner)?,
            "drivers_probe" if self.vfio_declines.get() => {}
            // Linux reports success whether or not a driver took the function.
            "drivers_probe" => {
                drop(self.attach(value, "vfio-pci").or_else(|_| self.attach(value, "mlx5_core")))
            }
            "driver_override" => self.tree.write(attribute, if value.is_empty() { "(null)" } else { value }),
            "sriov_drivers_autoprobe" => self.tree.write(attribute, value),
            "sriov_numvfs" => self.set_vf_count(value.parse().unwrap()),
            _ => return Err(io::Error::from_raw_os_error(libc::EINVAL)),
        }
        Ok(())
    }

    fn run(&self, program: &str, args: &[&str]) -> Outcome<String> {
        self.call().map_err(Failure::new)?;
        let command = format!("{program} {}", args.join(" "));
        let answer = match command.as_str() {
            "ip -json -details address show" => json!([
                {"ifname": "lo", "addr_info": [{"local": "127.0.0.1", "prefixlen": 8, "scope": "host"}]},
                {"ifname": "ens1", "mtu": 9000, "address": "0c:42:a1:00:00:01", "permaddr": "0c:42:a1:00:00:0f",
                 "addr_info": [{"local": "fe80::1", "prefixlen": 64, "scope": "link"}]},
                {"ifname": "ens1.100", "link": "ens1", "mtu": 4200,
                 "linkinfo": {"info_kind": "vlan", "info_data": {"protocol": "802.1Q", "id": 100}},
                 "addr_info": [{"local": "2001:db8::7", "prefixlen": 64, "scope": "global"},
                               {"local": "192.0.2.7", "prefixlen": 24, "scope": "global"}]},
            ]),
            "ip -json -4 neighbour show dev ens1.100" => json!([
                {"dst": "192.0.2.1", "lladdr": "00:00:5e:00:01:01", "state": ["REACHABLE"]},
                {"dst": "192.0.2.8", "lladdr": "0c:42:a1:00:00:08", "state": ["PERMANENT"]},
                {"dst": "192.0.2.9", "state": ["FAILED"]},
            ]),
            "ip -json -4 route show dev ens1.100" => {
                json!([{"dst": "192.0.2.0/24"}, {"dst": "198.51.100.0/24", "gateway": "192.0.2.1"}])
            }
            "ip -json link show dev ens1" => {
                json!([{"vfinfo_list": [{"vf": 0, "address": "00:00:00:00:00:00"}]}])
            }
            _ => {
                self.commands.borrow_mut().push(command);
                json!(null)
            }
        };
        Ok(answer.to_string())
    }
}
