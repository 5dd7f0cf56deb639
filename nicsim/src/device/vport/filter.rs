//! Which destinations a function receives for.

use std::collections::{BTreeMap, BTreeSet};

use hwmodel::cmd::AddressList;
use hwmodel::{Mac, Qpn};

use super::Vport;
use crate::port::Listening;
use crate::port::frame::{RoceFrame, is_group};

#[derive(Debug, Default)]
pub(crate) struct Filter {
    /// By [`AddressList`]. As on a card, the list of VLANs is only kept for the PF's driver to read.
    pub(crate) lists: [BTreeSet<Mac>; 3],
    pub(crate) promisc_uc: bool,
    pub(crate) promisc_mc: bool,
    pub(crate) promisc_all: bool,
    /// The queue pairs of each multicast GID.
    pub(crate) groups: BTreeMap<[u8; 16], BTreeSet<Qpn>>,
    /// The unicast MACs of the list and of the RoCE address table, but for the permanent one. Every datagram asks.
    other_macs: BTreeSet<Mac>,
    /// The network has been told of the latest addresses.
    announced: bool,
}

impl Vport {
    fn list(&self, list: AddressList) -> &BTreeSet<Mac> {
        &self.filter.lists[usize::from(list.0)]
    }

    /// Follows a change to the lists, the promiscuous modes or the RoCE address table.
    pub(crate) fn addresses_changed(&mut self) {
        let roce = self.roce_addresses.iter().flatten();
        let roce = roce.map(|entry| Mac::from_parts(entry.source_mac_47_32(), entry.source_mac_31_0()));
        let all = self.list(AddressList::UNICAST).iter().copied().chain(roce);
        self.filter.other_macs = all.filter(|&mac| mac != self.mac && !is_group(mac)).collect();
        self.filter.announced = false;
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
                self.owns(to)
            }
    }

    /// A VF gets only the multicast that it asks its PF's switch for, broadcast included.
    pub(super) fn takes_frames_for(&self, to: Mac) -> bool {
        let Filter { promisc_uc, promisc_mc, promisc_all, .. } = self.filter;
        !self.is_infiniband()
            && (promisc_all
                || if is_group(to) {
                    self.physical || promisc_mc || self.list(AddressList::MULTICAST).contains(&to)
                } else {
                    promisc_uc || self.owns(to)
                })
    }

    /// What the network must be told, if that may have changed since the last call.
    pub(crate) fn take_listening(&mut self) -> Option<Listening> {
        let Filter { other_macs, promisc_uc, promisc_all, announced, .. } = &mut self.filter;
        (!std::mem::replace(announced, true))
            .then(|| Listening { macs: other_macs.clone(), promiscuous: *promisc_uc || *promisc_all })
    }
}
