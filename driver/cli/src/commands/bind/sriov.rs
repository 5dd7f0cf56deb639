//! Makes and addresses a virtual function, so that its physical function can stay with the kernel.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use bareverbs::host::{BindRecord, PciFunction};
use hwmodel::Mac;

use super::args::BindArgs;
use super::network;
use super::transaction::{Step, Transaction};
use crate::support::failure::{Failure, Outcome};
use crate::support::switch;

/// Returns an addressed VF of `pf` that has no driver, and the record to keep for it.
pub fn provide(
    transaction: &mut Transaction,
    pf: &PciFunction,
    args: &BindArgs,
) -> Outcome<(PciFunction, BindRecord)> {
    let name = managing_interface(pf)?;
    let mut interface = network::survey(transaction.kernel, &name, args)?;
    interface.mac = None;
    if let Some(ip) = interface.ip.take().filter(|&ip| args.ip.is_some_and(|(wanted, _)| wanted == ip)) {
        return Err(Failure::new(format!("{ip} belongs to {name}; give the VF an address of its own")));
    }

    let mut record = BindRecord::default();
    record.created = enable(transaction, pf, args.vfs)?;
    let (index, vf) = spare(transaction, pf)?;
    let set = |setting: &str, value: &str| {
        Step::Ip(
            ["link", "set", "dev", &name, "vf", &index.to_string(), setting, value].map(String::from).into(),
        )
    };
    if network::is_infiniband(pf, &name) {
        let guid = local_address(pf, &name, index).map(|byte| format!("{byte:02x}")).join(":");
        for (setting, value) in [("node_guid", guid.as_str()), ("port_guid", &guid), ("state", "auto")] {
            transaction.apply(&set(setting, value))?;
        }
    } else {
        let mac = args.mac.unwrap_or_else(|| match (args.ip, local_address(pf, &name, index)) {
            (Some((IpAddr::V4(ip), _)), _) => Mac::from_ipv4(ip),
            (_, [octets @ .., _, _]) => Mac(octets),
        });
        let before = network::vf_mac(transaction.kernel, &name, index)?;
        transaction.change(set("mac", &mac.to_string()), set("mac", &before.to_string()))?;
        interface.mac = Some(mac);
        if args.ip.is_none() {
            tracing::warn!(target: "bareverbs::bind::sriov", "{} has no IP address yet; `bind --ip` records one", vf.address());
        }
    }
    record.interface = Some(interface);
    network::apply_options(&mut record, args);
    Ok((vf, record))
}

/// Turns SR-IOV off if no sibling of `vf` is in use, and tells whether it did.
pub fn retire(transaction: &Transaction, vf: &PciFunction) -> Outcome<bool> {
    let Some(pf) = vf.physical_function() else { return Ok(false) };
    let pf = transaction.host.function(pf)?;
    for sibling in pf.virtual_functions() {
        if transaction.host.function(sibling)?.driver().is_some() {
            return Ok(false);
        }
    }
    transaction.apply(&Step::store(pf.sysfs_path(), "sriov_numvfs", 0))?;
    Ok(true)
}

fn managing_interface(pf: &PciFunction) -> Outcome<String> {
    let address = pf.address();
    let obstacle = if pf.model().is_some_and(|model| model.is_virtual()) {
        "is a VF already; bind it without --vf".to_owned()
    } else if pf.max_virtual_functions() == 0 {
        format!(
            "has SR-IOV turned off in its firmware; run `mstconfig -d {address} set SRIOV_EN=1 NUM_OF_VFS=8` and reboot"
        )
    } else if pf.is_bound_to_vfio() {
        format!("must be with the kernel to have VFs; run `bareverbs unbind {address}`")
    } else if let Some(name) = switch::uplink(pf) {
        return Ok(name);
    } else {
        "has no interface through which to address a VF; load mlx5_core, and for InfiniBand ib_ipoib"
            .to_owned()
    };
    Err(Failure::new(format!("{address} {obstacle}")))
}

/// Turns SR-IOV on unless it is, and tells whether the VFs are of our making.
fn enable(transaction: &mut Transaction, pf: &PciFunction, count: u32) -> Outcome<bool> {
    let existing = pf.virtual_functions();
    if !existing.is_empty() {
        let record = |vf| transaction.host.bind_record(vf).ok().flatten();
        return Ok(existing.into_iter().filter_map(record).any(|record| record.created));
    }
    let (address, limit) = (pf.address(), pf.max_virtual_functions());
    if count > limit {
        return Err(Failure::new(format!("--vfs {count} is more than the {limit} that {address} allows")));
    }
    let set = |attribute, value: &str| Step::store(pf.sysfs_path(), attribute, value);
    let autoprobe = "sriov_drivers_autoprobe";
    let before = fs::read_to_string(pf.sysfs_path().join(autoprobe)).unwrap_or_else(|_| "1".into());
    // Otherwise mlx5_core starts each new VF, and a network manager may configure it.
    transaction.change(set(autoprobe, "0"), set(autoprobe, before.trim()))?;
    transaction.change(set("sriov_numvfs", &count.to_string()), set("sriov_numvfs", "0"))?;
    transaction.apply(&set(autoprobe, before.trim()))?;
    Ok(true)
}

fn spare(transaction: &Transaction, pf: &PciFunction) -> Outcome<(usize, PciFunction)> {
    for (index, address) in pf.virtual_functions().into_iter().enumerate() {
        let vf = transaction.host.function(address)?;
        if vf.driver().is_none() {
            return Ok((index, vf));
        }
    }
    Err(Failure::new(format!(
        "every VF of {} has a driver, and Linux cannot add one without destroying the rest; \
         bind one by its own address, from `bareverbs devices`",
        pf.address()
    )))
}

/// A locally administered unicast address that differs between cards and VFs, and not between boots.
fn local_address(pf: &PciFunction, interface: &str, index: usize) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    (switch::attribute(pf, interface, "address"), index).hash(&mut hasher);
    let mut bytes = hasher.finish().to_be_bytes();
    bytes[0] = 0x02;
    bytes
}
