//! `bareverbs devices`: what `--device` can name.

use std::path::PathBuf;

use bareverbs::host::{Host, Model, PciFunction};
use serde::Serialize;

use crate::support::failure::Outcome;
use crate::support::host::{obstacle, obstacle_to_opening, parse_sysroot};
use crate::support::output::{self, or_dash};

const SIMULATED: [(&str, &str); 2] =
    [("sim", "nicsim, Ethernet (RoCE v2)"), ("sim:ib", "nicsim, InfiniBand")];

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Look at the /sys under this directory in place of the machine's own
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = parse_sysroot)]
    sysroot: PathBuf,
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
