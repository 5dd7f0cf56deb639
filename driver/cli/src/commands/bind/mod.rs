//! `bareverbs bind` and `unbind`.

mod args;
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

use bareverbs::host::{Host, PciAddress, VFIO_DRIVER};

pub use self::args::{BindArgs, UnbindArgs};
use self::kernel::Linux;
use self::transaction::Transaction;
use crate::support::failure::{Failure, Outcome};
use crate::support::{output, system};

pub fn bind(args: &BindArgs) -> Outcome {
    let host = Host::system();
    check_target(&host, args.address)?;
    let address = Transaction::run(&host, &Linux, |transaction| rebind::bind(transaction, args))?;
    output::line(format_args!("{address} is bound to {VFIO_DRIVER}"))?;
    if let Some(interface) = host.bind_record(address)?.and_then(|record| record.interface) {
        output::line(format_args!("recorded {}", network::describe(&interface)))?;
        if let Some(ip) = interface.ip {
            output::line(format_args!(
                "{ip} answers ARP while a program has the device open, and never answers ping"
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
