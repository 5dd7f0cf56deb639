//! The addresses for which a fabric [answers ARP](crate::port::proxy). Each function shows its own in its presence page.

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use hwmodel::{Gid, Mac};

use super::{PresencePage, ShmPort};
use crate::port::proxy::VlanAddress;

/// Lives in memory that every peer maps. Any value is valid.
#[repr(C)]
pub(super) struct Proxied {
    gid: [AtomicU64; 2],
    /// Zero for no address.
    vlan_and_mac: AtomicU64,
}

impl Proxied {
    pub(super) fn set(&self, held: Option<(VlanAddress, Mac)>) {
        let Some(((ip, vlan), Mac([a, b, c, d, e, f]))) = held else {
            return self.vlan_and_mac.store(0, Relaxed);
        };
        for (word, bytes) in self.gid.iter().zip(Gid::from(ip).0.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        let [high, low] = vlan.to_be_bytes();
        self.vlan_and_mac.store(u64::from_ne_bytes([high, low, a, b, c, d, e, f]), Release);
    }

    pub(super) fn get(&self) -> Option<(VlanAddress, Mac)> {
        let [high, low, mac @ ..] = self.vlan_and_mac.load(Acquire).to_ne_bytes();
        let gid = self.gid.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
        let ip = Gid(*gid.as_flattened().as_array()?).to_ip();
        Mac(mac).is_unicast().then_some(((ip, u16::from_be_bytes([high, low])), Mac(mac)))
    }
}

/// The link to the page of a function that has this address, unless that is its address on the fabric.
pub(super) fn link_name((ip, vlan): VlanAddress) -> String {
    format!("{ip}%{vlan}")
}

impl ShmPort {
    /// The MAC of the living function that has this address.
    pub(super) fn holder(&mut self, asked: VlanAddress) -> Option<Mac> {
        let own_page = if let IpAddr::V4(address) = asked.0 { Some(address) } else { None };
        self.directory.follow(&link_name(asked)).into_iter().chain(own_page).find_map(|address| {
            let page = self.spare.lend(|| PresencePage::open(&self.directory.page(address))).ok()?;
            page.identity().proxied.get().filter(|held| held.0 == asked).map(|held| held.1)
        })
    }
}
