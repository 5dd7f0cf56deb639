//! The arguments of `bind` and `unbind`.

use std::net::IpAddr;

use bareverbs::host::PciAddress;
use hwmodel::Mac;

#[derive(clap::Args)]
pub struct BindArgs {
    /// The function's PCI address, as `bareverbs devices` lists it
    #[arg(value_name = "ADDR")]
    pub address: PciAddress,
    /// Leave ADDR with the kernel, and make, address and bind one of its virtual functions
    #[arg(long)]
    pub vf: bool,
    /// Take the function even if its interface is up
    #[arg(long, conflicts_with = "vf")]
    pub force: bool,
    /// Give the device node to this user
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// The source address to record; a VF needs one of its own [default: the interface's]
    #[arg(long, value_name = "IP[/PREFIX]", value_parser = parse_address)]
    pub ip: Option<(IpAddr, Option<u8>)>,
    /// The VLAN to record [default: the interface's]
    #[arg(long, value_name = "ID", value_parser = clap::value_parser!(u16).range(1..4095))]
    pub vlan: Option<u16>,
    /// The VF's MAC address [default: derived from --ip, or from the PF's]
    #[arg(long, requires = "vf", value_parser = parse_unicast_mac)]
    pub mac: Option<Mac>,
    /// How many VFs to enable if SR-IOV is off; later calls take the spare ones
    #[arg(long, value_name = "N", requires = "vf", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub vfs: u32,
}

#[derive(clap::Args)]
pub struct UnbindArgs {
    /// The function's PCI address
    #[arg(value_name = "ADDR")]
    pub address: PciAddress,
}

fn parse_address(text: &str) -> Result<(IpAddr, Option<u8>), String> {
    let (ip, prefix) = text.split_once('/').map_or((text, None), |(ip, prefix)| (ip, Some(prefix)));
    let ip: IpAddr = ip.parse().map_err(|_| "expected an address such as 192.0.2.7/24")?;
    let bits = if ip.is_ipv4() { 32 } else { 128 };
    let length = |text: &str| text.parse().ok().filter(|&length| length <= bits);
    let prefix = prefix.map(|text| length(text).ok_or(format!("the prefix length must be 0 to {bits}")));
    Ok((ip, prefix.transpose()?))
}

fn parse_unicast_mac(text: &str) -> Result<Mac, &'static str> {
    let unicast = |mac: &Mac| mac.0[0] & 1 == 0 && *mac != Mac::default();
    text.parse().ok().filter(unicast).ok_or("expected a unicast address such as 02:00:00:00:00:01")
}
