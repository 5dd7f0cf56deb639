//! Moves a function from its kernel driver to vfio-pci, and back.

use std::fs;
use std::path::PathBuf;

use bareverbs::host::{BindRecord, Host, PciAddress, PciFunction, VFIO_DRIVER};

use super::args::BindArgs;
use super::transaction::{Step, Transaction};
use super::{network, sriov};
use crate::support::failure::{Failure, Outcome};
use crate::support::switch::{self, Obstacle};

/// Binds the function that `args` names, or one of its VFs, and returns the address of the one bound.
pub fn bind(transaction: &mut Transaction, args: &BindArgs) -> Outcome<PciAddress> {
    let host = transaction.host;
    let mut function = host.connectx(args.address)?;
    iommu_group(&function)?;
    if args.vf {
        load_vfio(transaction)?;
        let (vf, record) = sriov::provide(transaction, &function, args)?;
        hand_to_vfio(transaction, &vf, record)?;
        function = vf;
    } else if function.is_bound_to_vfio() {
        amend_record(transaction, args)?;
    } else {
        refuse_if_in_use(&function, args.force)?;
        load_vfio(transaction)?;
        let mut record = BindRecord::default();
        record.previous_driver = function.driver();
        if let Some(name) = switch::uplink(&function) {
            record.interface = Some(network::survey(transaction.kernel, &name, args)?);
        }
        network::apply_options(&mut record, args);
        hand_to_vfio(transaction, &function, record)?;
    }
    if let Some(user) = &args.user {
        let node = host.group_node(iommu_group(&function)?);
        transaction.kernel.run("chown", &["--", user, &node.to_string_lossy()])?;
    }
    for other in host.group_blockers(&function)? {
        let (address, other) = (function.address(), other.address());
        tracing::warn!(target: "bareverbs::bind::rebind",
            "{address} cannot be opened while {other}, in the same IOMMU group, has a kernel driver"
        );
    }
    for Obstacle { detail, remedy, .. } in switch::obstacles(host, &function) {
        tracing::warn!(target: "bareverbs::bind::rebind", "{}: {detail}; {remedy}", function.address());
    }
    Ok(function.address())
}

/// Gives a function back, and returns a line that says where it went.
pub fn unbind(transaction: &mut Transaction, address: PciAddress) -> Outcome<String> {
    let host = transaction.host;
    let function = host.connectx(address)?;
    let record = host.bind_record(address).unwrap_or_else(|error| {
        tracing::warn!(target: "bareverbs::bind::rebind", "{error}; the kernel will choose a driver");
        None
    });
    if function.is_bound_to_vfio() {
        // The write to `unbind` would block until that process ends.
        if let Some(holder) = function.iommu_group().and_then(|group| host.group_holder(group)) {
            return Err(Failure::new(format!("{address} is in use by {holder}; stop it first")));
        }
        release(transaction, &function)?;
    } else if record.is_none() {
        return Ok(format!("{address} is not bound to {VFIO_DRIVER}; nothing to do"));
    }
    set_override(transaction, &function, "")?;

    let removed =
        record.as_ref().is_some_and(|record| record.created) && sriov::retire(transaction, &function)?;
    if !removed && function.driver().is_none() {
        match record.as_ref().map(|record| &record.previous_driver) {
            Some(Some(driver)) => {
                transaction.apply(&Step::store(&driver_path(host, driver), "bind", address))?
            }
            Some(None) => {}
            None => probe(transaction, address)?,
        }
    }
    transaction.apply(&Step::Record(address, None))?;

    Ok(match (function.driver(), record.and_then(|record| record.interface)) {
        _ if removed => format!("{address} is removed, and SR-IOV is off again"),
        (None, _) => format!("{address} has no driver now"),
        (Some(driver), Some(interface)) if interface.ip.is_some() => format!(
            "{address} is back with {driver}; its interface starts unconfigured, and had {}",
            network::describe(&interface)
        ),
        (Some(driver), _) => format!("{address} is back with {driver}"),
    })
}

fn iommu_group(function: &PciFunction) -> Outcome<u32> {
    function.iommu_group().ok_or_else(|| {
        let address = function.address();
        Failure::new(format!("{address} is behind no IOMMU; `bareverbs doctor` says how to turn it on"))
    })
}

fn refuse_if_in_use(function: &PciFunction, force: bool) -> Outcome {
    let address = function.address();
    if !function.virtual_functions().is_empty() {
        return Err(Failure::new(format!(
            "{address} has virtual functions, which binding it would destroy; \
             use `bareverbs bind --vf {address}`, or first write 0 to {}/sriov_numvfs",
            function.sysfs_path().display()
        )));
    }
    match function.interfaces().into_iter().find(|name| switch::is_up(function, name)) {
        Some(name) if !force => Err(Failure::new(format!(
            "{name}, the interface of {address}, is up, and binding would cut its traffic; \
             use `bareverbs bind --vf {address}` to keep it, or add --force"
        ))),
        _ => Ok(()),
    }
}

fn load_vfio(transaction: &Transaction) -> Outcome {
    if !driver_path(transaction.host, VFIO_DRIVER).exists() {
        transaction.kernel.run("modprobe", &[VFIO_DRIVER])?;
    }
    Ok(())
}

/// A second `bind` keeps the first one's record, apart from what its options say.
fn amend_record(transaction: &mut Transaction, args: &BindArgs) -> Outcome {
    if args.ip.is_none() && args.vlan.is_none() {
        return Ok(());
    }
    let before = transaction.host.bind_record(args.address)?.map(Box::new);
    let mut record = before.clone().unwrap_or_default();
    network::apply_options(&mut record, args);
    transaction.change(Step::Record(args.address, Some(record)), Step::Record(args.address, before))
}

fn hand_to_vfio(transaction: &mut Transaction, function: &PciFunction, record: BindRecord) -> Outcome {
    let address = function.address();
    // The record goes first, so that `unbind` can mend a `bind` that was killed half-way.
    transaction.change(Step::Record(address, Some(Box::new(record))), Step::Record(address, None))?;
    release(transaction, function)?;
    set_override(transaction, function, VFIO_DRIVER)?;
    probe(transaction, address)?;
    if !function.is_bound_to_vfio() {
        return Err(Failure::new(format!("{VFIO_DRIVER} did not take {address}; `dmesg` may say why")));
    }
    transaction.on_failure(Step::store(function.sysfs_path(), "driver/unbind", address));
    Ok(())
}

fn release(transaction: &mut Transaction, function: &PciFunction) -> Outcome {
    let Some(driver) = function.driver() else { return Ok(()) };
    let (driver, address) = (driver_path(transaction.host, &driver), function.address());
    transaction.change(Step::store(&driver, "unbind", address), Step::store(&driver, "bind", address))
}

fn set_override(transaction: &mut Transaction, function: &PciFunction, driver: &str) -> Outcome {
    let set = |driver| Step::store(function.sysfs_path(), "driver_override", driver);
    let before = fs::read_to_string(function.sysfs_path().join("driver_override")).unwrap_or_default();
    transaction.change(set(driver), set(before.trim().trim_start_matches("(null)")))
}

fn probe(transaction: &Transaction, address: PciAddress) -> Outcome {
    transaction.apply(&Step::store(&transaction.host.path("/sys/bus/pci"), "drivers_probe", address))
}

fn driver_path(host: &Host, driver: &str) -> PathBuf {
    host.path("/sys/bus/pci/drivers").join(driver)
}
