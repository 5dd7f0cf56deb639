//! `bareverbs bind` and `unbind`: their arguments and what they print.

#[cfg(test)]
mod fake_kernel;
mod kernel;
mod network;
mod rebind;
mod sriov;
#[cfg(test)]
#[path = "../../../tests/support/sysfs.rs"]
mod sysfs;
#[cfg(test)]
mod tests;
mod transaction;

use std::net::IpAddr;

use bareverbs::host::{Host, InterfaceRecord, PciAddress, VFIO_DRIVER};
use hwmodel::Mac;

use self::kernel::Linux;
use self::transaction::Transaction;
use crate::support::failure::{Failure, Outcome};
use crate::support::{output, system};

#[derive(clap::Args)]
pub struct BindArgs {
    /// The function's PCI address, as `bareverbs devices` lists it
    #[arg(value_name = "ADDR")]
    address: PciAddress,
    /// Leave ADDR with the kernel, and make, address and bind one of its virtual functions
    #[arg(long)]
    vf: bool,
    /// Take the function even if its interface is up
    #[arg(long, conflicts_with = "vf")]
    force: bool,
    /// Give the device node to this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The source address to record; a VF needs one of its own [default: the interface's]
    #[arg(long, value_name = "IP[/PREFIX]", value_parser = network::parse_address)]
    ip: Option<(IpAddr, Option<u8>)>,
    /// The VLAN to record [default: the interface's]
    #[arg(long, value_name = "ID", value_parser = clap::value_parser!(u16).range(1..4095))]
    vlan: Option<u16>,
    /// The VF's MAC address [default: derived from --ip, or from the PF's]
    #[arg(long, requires = "vf", value_parser = network::parse_unicast_mac)]
    mac: Option<Mac>,
    /// How many VFs to enable if SR-IOV is off; later calls take the spare ones
    #[arg(long, value_name = "N", requires = "vf", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    vfs: u32,
}

#[derive(clap::Args)]
pub struct UnbindArgs {
    /// The function's PCI address
    #[arg(value_name = "ADDR")]
    address: PciAddress,
}

pub fn bind(args: &BindArgs) -> Outcome {
    let host = Host::system();
    check_target(&host, args.address)?;
    let address = Transaction::run(&host, &Linux, |transaction| rebind::bind(transaction, args))?;
    output::line(format_args!("{address} is bound to {VFIO_DRIVER}"))?;
    if let Some(interface) = host.bind_record(address)?.and_then(|record| record.interface) {
        output::line(format_args!("recorded {}", describe(&interface)))?;
        if let InterfaceRecord { ip: Some(ip), mac: Some(mac), .. } = interface {
            output::line(format_args!(
                "nothing answers ARP for {ip}; on a Linux peer or router run: \
                 ip neigh replace {ip} lladdr {mac} dev INTERFACE"
            ))?;
        }
    }
    output::line(format_args!("next: bareverbs selftest --device {address}"))
}

pub fn unbind(args: &UnbindArgs) -> Outcome {
    let host = Host::system();
    check_target(&host, args.address)?;
    output::line(Transaction::run(&host, &Linux, |transaction| rebind::unbind(transaction, args.address))?)
}

/// A wrong address is reported first, so that nobody reaches for sudo in vain.
fn check_target(host: &Host, address: PciAddress) -> Outcome {
    host.connectx(address)?;
    if !system::is_root() {
        return Err(Failure::new(format!(
            "only root can change the driver of {address}; run this under sudo"
        )));
    }
    Ok(())
}

fn describe(interface: &InterfaceRecord) -> String {
    let prefix = interface.prefix_len.map_or_else(String::new, |len| format!("/{len}"));
    let facts = [
        interface.ip.map(|ip| format!("address {ip}{prefix}")),
        interface.vlan.map(|vlan| format!("VLAN {vlan}")),
        interface.mac.map(|mac| format!("MAC {mac}")),
        interface.mtu.map(|mtu| format!("MTU {mtu}")),
        interface.gateway.map(|gateway| format!("gateway {gateway}")),
        Some(format!("neighbours {}", interface.neighbours.len())),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
