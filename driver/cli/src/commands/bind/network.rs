//! Learns an interface's place on the network, from sysfs and from iproute2's JSON.

use std::net::IpAddr;

use bareverbs::host::{BindRecord, InterfaceRecord, PciFunction};
use hwmodel::Mac;
use serde_json::Value;

use super::args::BindArgs;
use super::kernel::Kernel;
use crate::support::failure::{Failure, Outcome};
use crate::support::switch::attribute;

pub fn is_infiniband(function: &PciFunction, interface: &str) -> bool {
    attribute(function, interface, "type") == Some(libc::ARPHRD_INFINIBAND.to_string())
}

/// Describes `name`. Its address may sit on a VLAN above it; the route and neighbours are then the VLAN's.
pub fn survey(kernel: &dyn Kernel, name: &str, args: &BindArgs) -> Outcome<InterfaceRecord> {
    let links = query(kernel, &["-details", "address", "show"])?;
    let base = links.iter().find(|link| link["ifname"] == name);
    let base = base.ok_or_else(|| Failure::new(format!("`ip address show` does not list {name}")))?;
    let vlans = links.iter().filter(|link| link["link"] == name && vlan_id(link).is_some());
    let candidates = std::iter::once(base).chain(vlans);
    let chosen = candidates
        .filter(|link| args.vlan.is_none() || vlan_id(link) == args.vlan)
        .flat_map(|link| addresses(link).map(move |address| (link, address)))
        .min_by_key(|(_, (ip, _))| ip.is_ipv4() != args.ip.is_none_or(|(wanted, _)| wanted.is_ipv4()));

    let mut record = InterfaceRecord::default();
    record.name = name.to_owned();
    // A function that is bound goes back to its permanent address. The PF of a VF keeps the one that it has.
    record.mac = parse(&base["permaddr"]).filter(|_| !args.vf).or(parse(&base["address"]));
    record.mtu = number(&base["mtu"]);
    let Some((link, (ip, prefix_len))) = chosen else { return Ok(record) };
    record.ip = Some(ip);
    record.prefix_len = prefix_len;
    record.vlan = vlan_id(link);
    record.mtu = number(&link["mtu"]);

    let (device, family) = (link["ifname"].as_str().unwrap_or(name), if ip.is_ipv4() { "-4" } else { "-6" });
    let neighbours = query(kernel, &[family, "neighbour", "show", "dev", device])?;
    // The driver asks for the others itself, and would never correct a recorded one.
    record.neighbours = neighbours
        .iter()
        .filter(|entry| entry["state"][0] == "PERMANENT")
        .filter_map(|entry| Some((parse(&entry["dst"])?, parse(&entry["lladdr"])?)))
        .collect();
    // The default route comes first; a storage network often has only a narrower one.
    let routes = query(kernel, &[family, "route", "show", "dev", device])?;
    record.gateway = routes.iter().find_map(|route| parse(&route["gateway"]));
    Ok(record)
}

pub fn describe(interface: &InterfaceRecord) -> String {
    let prefix = interface.prefix_len.map_or_else(String::new, |len| format!("/{len}"));
    let facts = [
        interface.ip.map(|ip| format!("address {ip}{prefix}")),
        interface.vlan.map(|vlan| format!("VLAN {vlan}")),
        interface.mac.map(|mac| format!("MAC {mac}")),
        interface.mtu.map(|mtu| format!("MTU {mtu}")),
        interface.gateway.map(|gateway| format!("gateway {gateway}")),
        Some(format!("static neighbours {}", interface.neighbours.len())),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Lets --ip and --vlan overrule what was found.
pub fn apply_options(record: &mut BindRecord, args: &BindArgs) {
    if let Some((ip, prefix_len)) = args.ip {
        let interface = record.interface.get_or_insert_default();
        interface.ip = Some(ip);
        interface.prefix_len = prefix_len.or(interface.prefix_len);
    }
    if args.vlan.is_some() {
        record.interface.get_or_insert_default().vlan = args.vlan;
    }
}

/// The address that the PF's administrator has given a VF; all zeros if none.
pub fn vf_mac(kernel: &dyn Kernel, interface: &str, index: usize) -> Outcome<Mac> {
    let links = query(kernel, &["link", "show", "dev", interface])?;
    Ok(links.first().and_then(|link| parse(&link["vfinfo_list"][index]["address"])).unwrap_or_default())
}

fn query(kernel: &dyn Kernel, args: &[&str]) -> Outcome<Vec<Value>> {
    let text = kernel.run("ip", &[&["-json"], args].concat())?;
    serde_json::from_str(&text).map_err(|error| {
        Failure::new(format!("`ip -json {}` gave no JSON ({error}); install iproute2", args.join(" ")))
    })
}

fn addresses(link: &Value) -> impl Iterator<Item = (IpAddr, Option<u8>)> {
    let global =
        link["addr_info"].as_array().into_iter().flatten().filter(|address| address["scope"] == "global");
    global.filter_map(|address| Some((parse(&address["local"])?, number(&address["prefixlen"]))))
}

fn vlan_id(link: &Value) -> Option<u16> {
    let details = &link["linkinfo"];
    number(&details["info_data"]["id"]).filter(|_| details["info_kind"] == "vlan")
}

fn parse<T: std::str::FromStr>(value: &Value) -> Option<T> {
    value.as_str()?.parse().ok()
}

fn number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    value.as_u64()?.try_into().ok()
}
