//! The card's own switch, which lies between a virtual function and the cable, as its PF's interfaces show it.

use std::fs;

use bareverbs::host::{Host, PciFunction};

/// Something that keeps a VF's frames from the network.
pub struct Obstacle {
    pub detail: String,
    pub remedy: String,
    /// Whether it is sure to. Otherwise sysfs does not show enough.
    pub certain: bool,
}

pub fn attribute(function: &PciFunction, interface: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(function.sysfs_path().join("net").join(interface).join(name)).ok()?;
    Some(text.trim().to_owned())
}

/// An interface whose flags cannot be read counts as up.
pub fn is_up(function: &PciFunction, interface: &str) -> bool {
    attribute(function, interface, "flags")
        .and_then(|flags| i32::from_str_radix(flags.trim_start_matches("0x"), 16).ok())
        .is_none_or(|flags| flags & libc::IFF_UP != 0)
}

/// In switchdev mode a PF also has an interface for each other port of the switch: a *representor*, whose port has a
/// name such as `pf0vf3`, `pf0sf1` or `c1pf0`.
fn represented(pf: &PciFunction, interface: &str) -> Option<String> {
    attribute(pf, interface, "phys_port_name").filter(|port| port.contains("pf"))
}

/// The interface of the function's own port.
pub fn uplink(function: &PciFunction) -> Option<String> {
    function.interfaces().into_iter().find(|name| represented(function, name).is_none())
}

/// What lies in the way of `vf`. There is nothing to see for a PF, or in a guest.
pub fn obstacles(host: &Host, vf: &PciFunction) -> Vec<Obstacle> {
    let Some(pf) = vf.physical_function().and_then(|address| host.function(address).ok()) else {
        return Vec::new();
    };
    let link = uplink(&pf).and_then(|name| link_obstacle(&pf, &name));
    let index = pf.virtual_functions().into_iter().position(|address| address == vf.address());
    let representor = index.and_then(|index| {
        let is_its = |port: String| port.ends_with(&format!("vf{index}"));
        pf.interfaces().into_iter().find(|name| represented(&pf, name).is_some_and(is_its))
    });
    link.into_iter().chain(representor.and_then(|name| representor_obstacle(&pf, &name))).collect()
}

fn link_obstacle(pf: &PciFunction, name: &str) -> Option<Obstacle> {
    let (state, remedy) = if !is_up(pf, name) {
        ("is down", format!("sudo ip link set {name} up"))
    } else if attribute(pf, name, "carrier")? == "0" {
        ("has no link", "check the cable and the switch, and on InfiniBand the subnet manager".to_owned())
    } else {
        return None;
    };
    Some(Obstacle { detail: format!("{name}, the interface of its PF, {state}"), remedy, certain: true })
}

fn representor_obstacle(pf: &PciFunction, name: &str) -> Option<Obstacle> {
    let (up, address) = (is_up(pf, name), pf.address());
    let (state, step) = if !up {
        ("is down", format!("`sudo ip link set {name} up`, and forward its frames"))
    } else if !pf.sysfs_path().join("net").join(name).join("master").is_symlink() {
        (
            "is in no bridge, so only tc rules can forward its frames",
            "put it in a bridge with the PF's interface".into(),
        )
    } else {
        return None;
    };
    Some(Obstacle {
        detail: format!("its PF is in switchdev mode, and its representor {name} {state}"),
        remedy: format!("{step}; or `sudo devlink dev eswitch set pci/{address} mode legacy`"),
        certain: !up,
    })
}
