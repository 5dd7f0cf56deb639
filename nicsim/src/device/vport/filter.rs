//! Which destinations a function receives for.

use std::collections::{BTreeMap, BTreeSet};

use hwmodel::cmd::{AddressList, RoceAddrLayout};
use hwmodel::{Mac, Qpn};

use super::Vport;
use crate::device::{DeviceOptions, Quirks};
use crate::port::Listening;
use crate::port::frame::{RoceFrame, is_group};

#[derive(Debug, Default)]
pub(crate) struct Filter {
    /// By [`AddressList`]. As on a card, the list of VLANs is only kept for the PF's driver to read.
    pub(crate) lists: [BTreeSet<Mac>; 3],
    pub(crate) promisc_uc: bool,
    pub(crate) promisc_mc: bool,
    pub(crate) promisc_all: bool,
    /// By index. Only a PF that shares its port has one.
    pub(crate) l2_table: Option<BTreeMap<u32, Mac>>,
    /// The port's room for a RoCE frame, or zero unless frames for every RoCE address come through.
    roce_room: usize,
    /// The queue pairs of each multicast GID.
    pub(crate) groups: BTreeMap<[u8; 16], BTreeSet<Qpn>>,
    /// The unicast MACs of the list and of the RoCE address table, but for the permanent one. Every datagram asks.
    other_macs: BTreeSet<Mac>,
    /// The network has been told of the latest addresses.
    announced: bool,
}

impl Filter {
    pub(super) fn new(options: &DeviceOptions) -> Self {
        Self {
            l2_table: (options.physical && options.quirks().contains(Quirks::L2_TABLE)).then(BTreeMap::new),
            ..Self::default()
        }
    }
}

fn source_mac(entry: &RoceAddrLayout) -> Mac {
    Mac::from_parts(entry.source_mac_47_32(), entry.source_mac_31_0())
}

impl Vport {
    fn list(&self, list: AddressList) -> &BTreeSet<Mac> {
        &self.filter.lists[usize::from(list.0)]
    }

    /// Follows a change to the lists, the promiscuous modes or the RoCE address table.
    pub(crate) fn addresses_changed(&mut self) {
        let roce = self.roce_addresses.iter().flatten().map(source_mac);
        let all = self.list(AddressList::UNICAST).iter().copied().chain(roce);
        self.filter.other_macs = all.filter(|&mac| mac != self.mac && !is_group(mac)).collect();
        self.filter.announced = false;
        self.update_receiving();
    }

    /// Leaves the permanent MAC alone, as the next driver expects.
    pub(crate) fn forget_addresses(&mut self) {
        self.roce_addresses.fill(None);
        let l2_table = self.filter.l2_table.is_some().then(BTreeMap::new);
        self.filter = Filter { l2_table, ..Filter::default() };
        self.addresses_changed();
    }

    /// Follows a change to the port's state.
    pub(super) fn update_receiving(&mut self) {
        let all = self.roce_addresses.iter().flatten().all(|entry| self.is_switched_here(source_mac(entry)));
        self.filter.roce_room = if all { self.roce_room } else { 0 };
    }

    /// Whether a RoCE frame of this length surely comes through, whichever address it is for. Every packet asks.
    #[inline(always)]
    pub(crate) fn receives(&self, frame_len: usize) -> bool {
        frame_len <= self.filter.roce_room
    }

    /// Whether the card's switches bring this unicast MAC's frames. A PF's driver enters in them only what a VF lists,
    /// which need not include its permanent MAC.
    fn is_switched_here(&self, mac: Mac) -> bool {
        let Filter { promisc_uc, promisc_all, l2_table, .. } = &self.filter;
        *promisc_uc
            || *promisc_all
            || match l2_table {
                Some(table) => table.values().any(|&entry| entry == mac),
                None => self.physical || self.list(AddressList::UNICAST).contains(&mac),
            }
    }

    /// Whether a frame for this MAC stays in the function.
    pub(crate) fn owns(&self, mac: Mac) -> bool {
        mac == self.mac || self.filter.other_macs.contains(&mac)
    }

    pub(super) fn takes_roce(&self, to: Mac, roce: &RoceFrame<'_>) -> bool {
        (self.roce_enabled || self.is_infiniband())
            && if is_group(to) {
                self.filter.groups.contains_key(&roce.destination().0)
            } else {
                self.owns(to) && (self.filter.roce_room != 0 || self.is_switched_here(to))
            }
    }

    /// A VF gets only the multicast that it asks its PF's switch for, broadcast included.
    pub(crate) fn takes_frames_for(&self, to: Mac) -> bool {
        let Filter { promisc_uc, promisc_mc, promisc_all, .. } = self.filter;
        !self.is_infiniband()
            && (promisc_all
                || if is_group(to) {
                    self.physical || promisc_mc || self.list(AddressList::MULTICAST).contains(&to)
                } else {
                    promisc_uc || self.owns(to) && self.is_switched_here(to)
                })
    }

    /// What the network must be told, if that may have changed since the last call.
    pub(crate) fn take_listening(&mut self) -> Option<Listening> {
        if std::mem::replace(&mut self.filter.announced, true) {
            return None;
        }
        let mut macs = self.filter.other_macs.clone();
        macs.extend(Some(self.mac).filter(|mac| mac.to_ipv4() != Some(self.address)));
        let proxied = self.roce_addresses[0].filter(|_| self.proxied).map(|entry| {
            let vlan = if entry.vlan_valid() { entry.vlan_id() } else { 0 };
            ((entry.source_l3_address().to_ip(), vlan), source_mac(&entry))
        });
        Some(Listening { macs, promiscuous: self.filter.promisc_uc || self.filter.promisc_all, proxied })
    }
}
