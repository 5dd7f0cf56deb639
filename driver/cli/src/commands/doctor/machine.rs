//! The checks that concern the whole machine.

use std::fs;

use bareverbs::DeviceSpec;
use bareverbs::host::{Host, VFIO_DRIVER};

use super::finding::{Finding, Status};
use crate::support::host::{obstacle, obstacle_to_opening};

/// Firmware pages alone take tens of MiB on a physical function.
const LEAST_MEMLOCK: u64 = 64 << 20;
const CAP_IPC_LOCK: u64 = 1 << 14;

pub fn read(host: &Host, path: &str) -> String {
    fs::read_to_string(host.path(path)).unwrap_or_default()
}

/// The first word after `label` on the line that starts with it.
fn field(host: &Host, path: &str, label: &str) -> Option<String> {
    read(host, path)
        .lines()
        .find_map(|line| line.strip_prefix(label)?.split_whitespace().next().map(String::from))
}

pub fn sim(severity: Status) -> Finding {
    let remedy = "mount a writable /dev/shm with free space; in a container, `--shm-size=64m`";
    match obstacle_to_opening("sim") {
        None => Finding::ok("sim", "a simulated function opens"),
        Some(reason) => Finding::problem("sim", severity, reason, remedy),
    }
}

/// Checks the device that `BAREVERBS_DEVICE` names, if it names one.
pub fn default_device(host: &Host) -> Option<Finding> {
    let (device, obstacle) = match DeviceSpec::from_env() {
        Ok(device) if device == DeviceSpec::sim() => return None,
        Ok(device) => (device.to_string(), obstacle_to_naming(host, &device)),
        Err(error) => (String::new(), Some(error.to_string())),
    };
    let remedy = "correct BAREVERBS_DEVICE, or unset it to use `sim`; `bareverbs devices` lists the devices";
    Some(match obstacle {
        None => Finding::ok("device", format!("BAREVERBS_DEVICE names {device}")),
        Some(obstacle) => Finding::problem("device", Status::Fail, obstacle, remedy),
    })
}

/// A simulated device is not opened, since that would empty its capture and set off its faults.
fn obstacle_to_naming(host: &Host, device: &DeviceSpec) -> Option<String> {
    let address = device.pci_address()?;
    let found = host.connectx(address).map(|function| obstacle(&function));
    found
        .unwrap_or_else(|error| Some(error.to_string()))
        .map(|why| format!("BAREVERBS_DEVICE names {address}: {why}"))
}

pub fn vfio(host: &Host, severity: Status) -> Finding {
    if host.path("/sys/bus/pci/drivers").join(VFIO_DRIVER).exists() {
        return Finding::ok("vfio", "vfio-pci is loaded");
    }
    Finding::problem("vfio", severity, "vfio-pci is not loaded", "sudo modprobe vfio-pci")
}

/// Only x86 shows it: there the names of remapping interrupt controllers start with `IR-`.
pub fn interrupt_remapping(host: &Host, severity: Status) -> Option<Finding> {
    let interrupts = read(host, "/proc/interrupts");
    let is_x86 = interrupts.lines().any(|line| line.trim_start().starts_with("LOC:"));
    let remedy = "turn interrupt remapping on in the firmware set-up, and take any `intremap=off` off the kernel \
                  command line; for QEMU, give `-device intel-iommu,intremap=on`";
    let waived = read(host, "/sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts").trim() == "Y";
    is_x86.then(|| match interrupts.split_whitespace().any(|word| word.starts_with("IR-")) {
        true => Finding::ok("interrupts", "interrupts are remapped"),
        false if waived => Finding::problem(
            "interrupts",
            Status::Warn,
            "VFIO has been told to do without interrupt remapping",
            remedy,
        ),
        false => Finding::problem(
            "interrupts",
            severity,
            "interrupts are not remapped, which VFIO requires",
            remedy,
        ),
    })
}

pub fn memlock(host: &Host, severity: Status) -> Finding {
    let capabilities =
        field(host, "/proc/self/status", "CapEff:").and_then(|hex| u64::from_str_radix(&hex, 16).ok());
    if capabilities.is_some_and(|set| set & CAP_IPC_LOCK != 0) {
        return Finding::ok("memlock", "CAP_IPC_LOCK lifts the limit on locked memory");
    }
    let remedy = "for this shell, `sudo prlimit --pid $$ --memlock=unlimited`; for good, put \
                  `* - memlock unlimited` in /etc/security/limits.d/rdma.conf and log in again";
    let limit = field(host, "/proc/self/limits", "Max locked memory").unwrap_or_default();
    match limit.parse::<u64>() {
        Ok(bytes) => Finding::problem(
            "memlock",
            if bytes < LEAST_MEMLOCK { severity } else { Status::Warn },
            format!(
                "RLIMIT_MEMLOCK is {} KiB, and all memory that the card reaches counts against it",
                bytes >> 10
            ),
            remedy,
        ),
        Err(_) if limit == "unlimited" => Finding::ok("memlock", "RLIMIT_MEMLOCK is unlimited"),
        Err(_) => Finding::problem(
            "memlock",
            Status::Warn,
            "/proc/self/limits does not give RLIMIT_MEMLOCK",
            remedy,
        ),
    }
}

pub fn huge_pages(host: &Host) -> Finding {
    let transparent = read(host, "/sys/kernel/mm/transparent_hugepage/enabled");
    match field(host, "/proc/meminfo", "HugePages_Free:").filter(|free| free != "0") {
        Some(free) => Finding::ok("huge-pages", format!("{free} huge pages are free")),
        None if transparent.contains("[always]") || transparent.contains("[madvise]") => {
            Finding::ok("huge-pages", "transparent huge pages are available")
        }
        None => Finding::problem(
            "huge-pages",
            Status::Warn,
            "there are no huge pages, so large regions pin slowly and miss in the IOMMU's cache",
            "echo always | sudo tee /sys/kernel/mm/transparent_hugepage/enabled",
        ),
    }
}

pub fn fork(host: &Host) -> Finding {
    let release = read(host, "/proc/sys/kernel/osrelease");
    let release = release.trim();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse::<u32>().ok());
    let shortfall = match numbers.next().flatten().zip(numbers.next().flatten()) {
        Some(version) if version >= (5, 12) => {
            return Finding::ok(
                "fork",
                format!("Linux {release} gives a child its own copy of pinned pages"),
            );
        }
        Some(version) if version >= (5, 9) => {
            format!("Linux {release} does not copy pinned huge pages at fork")
        }
        Some(_) => format!("Linux {release} does not copy pinned pages at fork"),
        None => "the kernel's version is unknown, so it may not copy pinned pages at fork".to_owned(),
    };
    let remedy = "run Linux 5.12 or later if programs fork while their own memory is registered";
    Finding::problem("fork", Status::Warn, shortfall, remedy)
}

pub fn cache() -> Finding {
    let remedy =
        "run Linux 5.7 or later, and allow the system call `userfaultfd` in the container's seccomp profile";
    match bareverbs::cache::monitor() {
        Ok(()) => Finding::ok("cache", "userfaultfd reports unmaps, so lent memory is cached"),
        Err(reason) => Finding::problem(
            "cache",
            Status::Warn,
            format!("lent memory is registered on each use: {reason}"),
            remedy,
        ),
    }
}
