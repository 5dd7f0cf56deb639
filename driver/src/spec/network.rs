//! How a function takes part in its network: addresses, next hops and packet marking.

use std::collections::BTreeMap;
use std::net::IpAddr;

use hwmodel::Mac;

use super::value::{self, Parsed};
use crate::error::{Error, Result};
use crate::host::InterfaceRecord;

/// Where frames for a peer go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NextHop {
    Known(Mac),
    /// To whoever answers for this address.
    Holder(IpAddr),
}

/// How a function takes part in its network.
///
/// What is not set here comes from the record that `bareverbs bind` made of the function's interface, and failing
/// that from the port. Values are checked when the device is opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct NetworkOptions {
    pub(crate) source_ip: Option<IpAddr>,
    pub(crate) prefix_len: Option<u8>,
    pub(crate) vlan: Option<u16>,
    pub(crate) gateway: Option<IpAddr>,
    pub(crate) next_hop: Option<Mac>,
    pub(crate) neighbours: BTreeMap<IpAddr, Mac>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<u8>,
    pub(crate) mtu: Option<u32>,
    pub(crate) relaxed_ordering: Option<bool>,
    /// The Ethernet MTU that `bind` recorded. Unlike `mtu`, it yields to what the port allows.
    pub(crate) interface_mtu: Option<u32>,
}

impl NetworkOptions {
    /// No option set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The source address of RoCE packets, which is also the GID.
    pub fn source_ip(self, ip: IpAddr) -> Self {
        Self { source_ip: Some(ip.to_canonical()), ..self }
    }

    /// The length of the source address's subnet prefix. Peers inside it are not sent to the router.
    pub fn prefix_len(self, bits: u8) -> Self {
        Self { prefix_len: Some(bits), ..self }
    }

    /// The VLAN to tag frames with, from 1 to 4094, or 0 for no tag.
    pub fn vlan(self, id: u16) -> Self {
        Self { vlan: Some(id), ..self }
    }

    /// The router for peers outside the subnet, whose MAC address is found as any neighbour's is.
    pub fn gateway(self, ip: IpAddr) -> Self {
        Self { gateway: Some(ip.to_canonical()), ..self }
    }

    /// The MAC address of the router, in place of asking for the [`gateway`](Self::gateway)'s.
    pub fn next_hop(self, mac: [u8; 6]) -> Self {
        Self { next_hop: Some(Mac(mac)), ..self }
    }

    /// Adds a static neighbour: frames for `ip` go to `mac`, whatever else is set.
    pub fn neighbour(mut self, ip: IpAddr, mac: [u8; 6]) -> Self {
        self.neighbours.insert(ip.to_canonical(), Mac(mac));
        self
    }

    /// The IP header's traffic class: the DSCP times four. The device sets the two ECN bits.
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic_class: Some(class), ..self }
    }

    /// The InfiniBand service level. On Ethernet its low three bits are the priority.
    pub fn service_level(self, level: u8) -> Self {
        Self { service_level: Some(level), ..self }
    }

    /// The path MTU: the most payload in one packet, a power of two from 256 to 4096.
    pub fn mtu(self, bytes: u32) -> Self {
        Self { mtu: Some(bytes), ..self }
    }

    /// Lets PCIe reorder the device's accesses to regions, where the device can. A write's bytes may then land in
    /// any order, so only a completion shows that they have all arrived.
    pub fn relaxed_ordering(self, on: bool) -> Self {
        Self { relaxed_ordering: Some(on), ..self }
    }

    pub(super) fn recorded(interface: InterfaceRecord) -> Self {
        let InterfaceRecord { ip, prefix_len, vlan, gateway, next_hop, neighbours, mtu, .. } = interface;
        Self {
            source_ip: ip,
            prefix_len,
            vlan,
            gateway,
            next_hop,
            neighbours,
            interface_mtu: mtu,
            ..Self::new()
        }
    }

    /// These options, with `defaults` for the ones that are not set.
    pub(super) fn or(mut self, mut defaults: Self) -> Self {
        defaults.neighbours.append(&mut self.neighbours);
        // A prefix says nothing about an address outside it.
        let same_subnet = self.source_ip.is_none_or(|ip| defaults.subnet_holds(ip));
        let same_router = self.gateway.is_none() && (same_subnet || defaults.source_ip.is_none());
        Self {
            source_ip: self.source_ip.or(defaults.source_ip),
            prefix_len: self.prefix_len.or(defaults.prefix_len.filter(|_| same_subnet)),
            vlan: self.vlan.or(defaults.vlan),
            gateway: self.gateway.or(defaults.gateway.filter(|_| same_router)),
            next_hop: self.next_hop.or(defaults.next_hop.filter(|_| same_router)),
            neighbours: defaults.neighbours,
            traffic_class: self.traffic_class.or(defaults.traffic_class),
            service_level: self.service_level.or(defaults.service_level),
            mtu: self.mtu.or(defaults.mtu),
            relaxed_ordering: self.relaxed_ordering.or(defaults.relaxed_ordering),
            interface_mtu: self.interface_mtu.or(defaults.interface_mtu),
        }
    }

    /// These options, with this address and prefix length if they have no address.
    pub(crate) fn or_address(self, address: Option<(IpAddr, Option<u8>)>) -> Self {
        let Some((ip, bits)) = address.filter(|_| self.source_ip.is_none()) else { return self };
        Self { source_ip: Some(ip), prefix_len: self.prefix_len.or(bits), ..self }
    }

    /// Where the options send frames for `peer`, if they say.
    pub(crate) fn route(&self, peer: IpAddr) -> Option<NextHop> {
        let fixed = |ip| self.neighbours.get(&ip).copied().map(NextHop::Known);
        if self.is_neighbour(peer) || matches!(peer, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
            return fixed(peer);
        }
        let gateway = self.gateway.map(|ip| fixed(ip).unwrap_or(NextHop::Holder(ip)));
        self.next_hop.map(NextHop::Known).or(gateway)
    }

    /// The gateway, if its MAC must be asked for.
    pub(crate) fn unresolved_gateway(&self) -> Option<IpAddr> {
        self.gateway.filter(|ip| self.next_hop.is_none() && !self.neighbours.contains_key(ip))
    }

    pub(crate) fn is_neighbour(&self, ip: IpAddr) -> bool {
        self.subnet_holds(ip) || self.neighbours.contains_key(&ip)
    }

    fn subnet_holds(&self, peer: IpAddr) -> bool {
        let common_bits = match (self.source_ip, peer) {
            (Some(own), peer) if own == peer => return true,
            (Some(IpAddr::V4(own)), IpAddr::V4(peer)) => (own.to_bits() ^ peer.to_bits()).leading_zeros(),
            (Some(IpAddr::V6(own)), IpAddr::V6(peer)) => (own.to_bits() ^ peer.to_bits()).leading_zeros(),
            _ => return false,
        };
        self.prefix_len.is_some_and(|bits| common_bits >= bits.into())
    }

    pub(crate) fn validate(&self) -> Result<()> {
        fn check<T: ToString>(option: &'static str, bad: Option<T>, rule: &str) -> Result<()> {
            bad.map_or(Ok(()), |value| {
                Err(Error::BadOption { option, value: value.to_string(), rule: rule.into() })
            })
        }
        let address_bits = if self.source_ip.is_some_and(|ip| ip.is_ipv4()) { 32 } else { 128 };
        let long_prefix = self.prefix_len.filter(|&bits| bits > address_bits).map(|bits| format!("/{bits}"));
        let odd_mtu = self.mtu.filter(|mtu| !(mtu.is_power_of_two() && (256..=4096).contains(mtu)));
        for (option, ip) in [("ip", self.source_ip), ("gateway", self.gateway)] {
            check(option, ip.filter(|ip| ip.is_multicast() || ip.is_unspecified()), "it must be unicast")?;
        }
        let is_foreign =
            |gateway: &IpAddr| self.source_ip.is_some_and(|ip| ip.is_ipv4() != gateway.is_ipv4());
        check("gateway", self.gateway.filter(is_foreign), "it must be of the same IP version as `ip`")?;
        check(
            "gateway",
            self.gateway.filter(|_| self.gateway == self.source_ip),
            "that is the device's own address",
        )?;
        check("ip", long_prefix, &format!("the prefix has at most {address_bits} bits"))?;
        check("vlan", self.vlan.filter(|&id| id > 4094), "use 1 to 4094, or 0 for no tag")?;
        check("sl", self.service_level.filter(|&level| level > 15), "use 0 to 15")?;
        check(
            "mtu",
            odd_mtu,
            "a path MTU is 256, 512, 1024, 2048 or 4096; 1024 suits an Ethernet MTU of 1500",
        )
    }

    /// Sets the option `key` from a device string. False if there is no such option.
    pub(super) fn apply(&mut self, key: &str, text: &str) -> Parsed<bool> {
        match key {
            "ip" => {
                let (ip, prefix) = text.split_once('/').map_or((text, None), |(ip, bits)| (ip, Some(bits)));
                self.source_ip = Some(value::ip(ip)?.to_canonical());
                self.prefix_len = prefix.map(value::number).transpose()?;
            }
            "vlan" => self.vlan = Some(value::number(text)?),
            "gateway" => self.gateway = Some(value::ip(text)?.to_canonical()),
            "next-hop" => self.next_hop = Some(value::mac(text)?),
            "neighbour" | "neighbor" => {
                let (ip, mac) = text.split_once('@').ok_or("the form IP@MAC")?;
                self.neighbours.insert(value::ip(ip)?.to_canonical(), value::mac(mac)?);
            }
            "tclass" => self.traffic_class = Some(value::number(text)?),
            "sl" => self.service_level = Some(value::number(text)?),
            "mtu" => self.mtu = Some(value::size(text)?),
            "relaxed-ordering" => self.relaxed_ordering = Some(value::switch(text)?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// The options that are set, as a device string spells them.
    pub(super) fn words(&self) -> impl Iterator<Item = String> {
        let prefix = self.prefix_len.map(|bits| format!("/{bits}")).unwrap_or_default();
        let ordering = |on| if on { "relaxed-ordering" } else { "relaxed-ordering=off" };
        (self.source_ip.map(|ip| format!("ip={ip}{prefix}")).into_iter())
            .chain(self.vlan.map(|id| format!("vlan={id}")))
            .chain(self.gateway.map(|ip| format!("gateway={ip}")))
            .chain(self.next_hop.map(|mac| format!("next-hop={mac}")))
            .chain(self.neighbours.iter().map(|(ip, mac)| format!("neighbour={ip}@{mac}")))
            .chain(self.traffic_class.map(|class| format!("tclass={class}")))
            .chain(self.service_level.map(|level| format!("sl={level}")))
            .chain(self.mtu.map(|bytes| format!("mtu={bytes}")))
            .chain(self.relaxed_ordering.map(|on| ordering(on).to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUTER: [u8; 6] = [2, 0, 0, 0, 0, 1];
    const NEIGHBOUR: [u8; 6] = [2, 0, 0, 0, 0, 9];

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn routed() -> NetworkOptions {
        NetworkOptions::new().source_ip(ip("10.0.0.2")).prefix_len(24).next_hop(ROUTER)
    }

    #[test]
    fn only_peers_outside_the_subnet_go_to_the_router() {
        let options = routed().neighbour(ip("10.0.9.9"), NEIGHBOUR);
        assert_eq!(options.route(ip("10.0.0.255")), None);
        assert_eq!(options.route(ip("10.0.1.0")), Some(NextHop::Known(Mac(ROUTER))));
        assert_eq!(options.route(ip("10.0.9.9")), Some(NextHop::Known(Mac(NEIGHBOUR))));
    }

    #[test]
    fn a_gateway_is_asked_for_unless_its_mac_is_given() {
        let options = NetworkOptions::new().gateway(ip("10.0.0.9")).or(routed());
        assert_eq!(options.route(ip("10.0.1.0")), Some(NextHop::Holder(ip("10.0.0.9"))));
        assert_eq!((options.route(ip("10.0.0.3")), options.route(ip("fe80::1"))), (None, None));
        for given in [options.clone().next_hop(ROUTER), options.neighbour(ip("10.0.0.9"), ROUTER)] {
            assert_eq!(given.route(ip("10.0.1.0")), Some(NextHop::Known(Mac(ROUTER))));
            assert_eq!(given.unresolved_gateway(), None);
        }
    }

    #[test]
    fn without_a_prefix_every_peer_but_itself_goes_to_the_router() {
        let options = NetworkOptions::new().source_ip(ip("10.0.0.2")).next_hop(ROUTER);
        assert_eq!(options.route(ip("10.0.0.3")), Some(NextHop::Known(Mac(ROUTER))));
        assert_eq!(options.route(ip("10.0.0.2")), None);
    }

    #[test]
    fn a_default_subnet_and_router_hold_only_for_an_address_inside_it() {
        let with_source = |text| NetworkOptions::new().source_ip(ip(text)).or(routed());
        assert_eq!(with_source("10.0.0.7"), routed().source_ip(ip("10.0.0.7")));
        assert_eq!(with_source("10.9.0.7"), NetworkOptions::new().source_ip(ip("10.9.0.7")));
    }
}
