//! `bareverbs devices`: what `--device` can name.

use std::path::PathBuf;

use bareverbs::Device;
use bareverbs::host::{Host, Model, PciFunction};
use serde::Serialize;

use crate::support::failure::Outcome;
use crate::support::output::{self, or_dash};

const SIMULATED: [(&str, &str); 2] =
    [("sim", "nicsim, Ethernet (RoCE v2)"), ("sim:ib", "nicsim, InfiniBand")];

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Look at the /sys under this directory in place of the machine's own
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = sysroot)]
    sysroot: PathBuf,
}

/// Without this check, a mistyped `--sysroot` would pass for a machine that has no card.
pub fn sysroot(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text))
        .filter(|root| root.is_dir())
        .ok_or("expected a directory that holds a copy of /sys")
}

#[derive(Default, Serialize)]
struct Listing {
    device: String,
    bus: &'static str,
    model: &'static str,
    driver: Option<String>,
    iommu_group: Option<u32>,
    numa_node: Option<u32>,
    interfaces: Vec<String>,
    ready: bool,
    status: String,
}

pub fn run(args: &Args) -> Outcome {
    let functions = Host::at(&args.sysroot).connectx_functions()?;
    let mut listings = SIMULATED.into_iter().map(simulated).chain(functions.iter().map(card));
    if args.json {
        return listings.try_for_each(|listing| output::json(&listing));
    }
    let header = ["DEVICE", "MODEL", "DRIVER", "IOMMU GROUP", "NUMA NODE", "INTERFACE", "STATUS"];
    output::table(header, listings.map(row))
}

/// Why `device` cannot be opened, if it cannot.
pub fn obstacle_to_opening(device: &str) -> Option<String> {
    Device::open(device).err().map(|error| error.to_string())
}

fn simulated((device, model): (&str, &'static str)) -> Listing {
    let obstacle = obstacle_to_opening(device);
    Listing {
        device: device.into(),
        bus: "sim",
        model,
        ready: obstacle.is_none(),
        status: obstacle.unwrap_or_else(|| "ready".into()),
        ..Listing::default()
    }
}

/// What sysfs shows to be in the way of opening `function`.
pub fn obstacle(function: &PciFunction) -> Option<String> {
    if !function.model().is_some_and(Model::is_supported) {
        Some("older than ConnectX-5".to_owned())
    } else if function.iommu_group().is_none() {
        Some("no IOMMU: run `bareverbs doctor`".to_owned())
    } else if !function.is_bound_to_vfio() {
        Some(format!("needs `bareverbs bind {}`", function.address()))
    } else {
        None
    }
}

fn card(function: &PciFunction) -> Listing {
    let obstacle = obstacle(function);
    Listing {
        device: function.address().to_string(),
        bus: "pci",
        model: function.model().map_or("", Model::name),
        driver: function.driver(),
        iommu_group: function.iommu_group(),
        numa_node: function.numa_node(),
        interfaces: function.interfaces(),
        ready: obstacle.is_none(),
        status: obstacle.unwrap_or_else(|| "ready".into()),
    }
}

fn row(listing: Listing) -> [String; 7] {
    [
        listing.device,
        listing.model.into(),
        or_dash(listing.driver),
        or_dash(listing.iommu_group),
        or_dash(listing.numa_node),
        or_dash(Some(listing.interfaces.join(",")).filter(|names| !names.is_empty())),
        listing.status,
    ]
}
