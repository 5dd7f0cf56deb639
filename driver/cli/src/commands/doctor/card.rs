//! The checks that concern one ConnectX function.

use bareverbs::host::{Host, PciFunction, PcieLink};

use super::finding::{Finding, Status};
use super::machine;
use crate::support::failure::Outcome;
use crate::support::{switch, system};

/// `severity` is that of an obstacle to opening this function.
pub fn check(host: &Host, function: &PciFunction, severity: Status) -> Outcome<Vec<Finding>> {
    if let Some(model) = function.model().filter(|model| !model.is_supported()) {
        let detail = format!("{} is too old", model.name());
        return Ok(vec![Finding::problem("card", severity, detail, "use a ConnectX-5 or later")]);
    }
    let mut findings = Vec::from_iter(link(host, function));
    let Some(group) = function.iommu_group() else {
        let detail = if function.sysfs_path().join("iommu_group").is_symlink() {
            "it is behind no IOMMU, and bareverbs does not use VFIO's no-IOMMU mode"
        } else {
            "it is behind no IOMMU"
        };
        findings.push(Finding::problem("iommu", Status::Fail, detail, iommu_remedy(host)));
        return Ok(findings);
    };
    findings.push(Finding::ok("iommu", format!("it is in IOMMU group {group}")));
    findings.extend(group_members(host, function, severity)?);
    findings.push(driver(function, severity));
    findings.extend(switch::obstacles(host, function).into_iter().map(|obstacle| {
        let status = if obstacle.certain { severity } else { Status::Warn };
        Finding::problem("switch", status, obstacle.detail, obstacle.remedy)
    }));
    if function.is_bound_to_vfio() {
        findings.push(permissions(host, function, group));
        findings.extend(host.group_holder(group).map(|holder| {
            let remedy = "stop that process, or give each process a VF with `bareverbs bind --vf`";
            Finding::problem("owner", Status::Warn, format!("{holder} has it open"), remedy)
        }));
        findings.extend(host.bind_record(function.address()).err().map(|error| {
            let remedy = format!("sudo rm {}", host.bind_record_path(function.address()).display());
            Finding::problem("record", Status::Fail, error.to_string(), remedy)
        }));
    }
    Ok(findings)
}

fn iommu_remedy(host: &Host) -> &'static str {
    let processor = machine::read(host, "/proc/cpuinfo");
    if processor.contains("GenuineIntel") {
        "turn VT-d on in the firmware set-up, add `intel_iommu=on iommu=pt` to the kernel command line and reboot"
    } else if processor.contains("AuthenticAMD") {
        "turn AMD-Vi (IOMMU) on in the firmware set-up, take any `amd_iommu=off` off the kernel command line and reboot"
    } else {
        "turn the IOMMU (SMMU) on in the firmware set-up and reboot; a virtual machine needs a virtual IOMMU"
    }
}

fn group_members(host: &Host, function: &PciFunction, severity: Status) -> Outcome<Vec<Finding>> {
    let blockers = host.group_blockers(function)?;
    if blockers.is_empty() {
        return Ok(vec![Finding::ok("group", "no other member of its group has a kernel driver")]);
    }
    let finding = |other: &PciFunction| {
        let address = other.address();
        let release = match other.model() {
            Some(_) => format!("sudo bareverbs bind {address}"),
            None => format!("echo {address} | sudo tee /sys/bus/pci/devices/{address}/driver/unbind"),
        };
        let detail =
            format!("{address} shares its group and is held by {}", other.driver().unwrap_or_default());
        Finding::problem(
            "group",
            severity,
            detail,
            format!("`{release}`, or move the card to a slot with ACS"),
        )
    };
    Ok(blockers.iter().map(finding).collect())
}

fn driver(function: &PciFunction, severity: Status) -> Finding {
    let (address, driver) = (function.address(), function.driver().unwrap_or_else(|| "no driver".into()));
    if function.is_bound_to_vfio() {
        return Finding::ok("driver", format!("it is bound to {driver}"));
    }
    let mut remedy = format!("`sudo bareverbs bind {address}`");
    if function.max_virtual_functions() > 0 {
        remedy += &format!(", or to keep its interface `sudo bareverbs bind --vf {address}`");
    }
    Finding::problem("driver", severity, format!("it is bound to {driver}, not to vfio-pci"), remedy)
}

fn permissions(host: &Host, function: &PciFunction, group: u32) -> Finding {
    let nodes = [
        (host.path("/dev/vfio/vfio"), "sudo chmod 666 /dev/vfio/vfio".to_owned()),
        (host.group_node(group), format!("sudo bareverbs bind --user \"$USER\" {}", function.address())),
    ];
    match nodes.into_iter().find(|(node, _)| !system::can_read_and_write(node)) {
        None => Finding::ok("permissions", format!("this user can open /dev/vfio/{group}")),
        Some((node, remedy)) if node.exists() => Finding::problem(
            "permissions",
            Status::Fail,
            format!("this user cannot open {}", node.display()),
            remedy,
        ),
        Some((node, _)) => Finding::problem(
            "permissions",
            Status::Fail,
            format!("{} is missing", node.display()),
            format!("start the container with `--device /dev/vfio/vfio --device /dev/vfio/{group}`"),
        ),
    }
}

/// A VF reports no link of its own, and in a guest there is no PF to ask.
fn link(host: &Host, function: &PciFunction) -> Option<Finding> {
    let pf = function.physical_function().and_then(|address| host.function(address).ok());
    let card = pf.as_ref().unwrap_or(function);
    let (current, best) = (card.current_link()?, card.max_link()?);
    let describe = |link: PcieLink| format!("x{} at {} GT/s", link.width, link.speed);
    Some(if current.width < best.width || current.speed < best.speed {
        let detail =
            format!("the PCIe link is {}, and the card can do {}", describe(current), describe(best));
        Finding::problem(
            "link",
            Status::Warn,
            detail,
            format!("move it to a slot wired for {}", describe(best)),
        )
    } else {
        Finding::ok("link", format!("the PCIe link is {}", describe(current)))
    })
}
