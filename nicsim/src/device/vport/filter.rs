//! Which destinations a function receives for.

use std::collections::{BTreeMap, BTreeSet};

use hwmodel::cmd::AddressList;
use hwmodel::{Mac, Qpn};

use super::Vport;
use crate::port::Listening;
use crate::port::frame::{RoceFrame, is_group};

#[derive(Debug)]
pub(crate) struct Filter {
    /// By [`AddressList`]. As on a card, the list of VLANs is only kept for the PF's driver to read.
    pub(crate) lists: [BTreeSet<Mac>; 3],
    pub(crate) promisc_uc: bool,
    pub(crate) promisc_mc: bool,
    pub(crate) promisc_all: bool,
    /// The queue pairs of each multicast GID.
    pub(crate) groups: BTreeMap<[u8; 16], BTreeSet<Qpn>>,
    /// The network has not been told of the latest addresses.
    pub(crate) changed: bool,
}

impl Default for Filter {
    fn default() -> Self {
        let (lists, groups) = Default::default();
        Self { lists, promisc_uc: false, promisc_mc: false, promisc_all: false, groups, changed: true }
    }
}

impl Vport {
    fn list(&self, list: AddressList) -> &BTreeSet<Mac> {
        &self.filter.lists[usize::from(list.0)]
    }

    fn roce_macs(&self) -> impl Iterator<Item = Mac> {
        let entries = self.roce_addresses.iter().flatten();
        entries.map(|entry| Mac::from_parts(entry.source_mac_47_32(), entry.source_mac_31_0()))
    }

    /// Whether a unicast frame for this MAC stays in the function.
    pub(crate) fn owns(&self, mac: Mac) -> bool {
        mac == self.mac
            || self.list(AddressList::UNICAST).contains(&mac)
            || self.roce_macs().any(|own| own == mac)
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

    pub(crate) fn listening(&self) -> Listening {
        let listed = self.list(AddressList::UNICAST).iter().copied();
        Listening {
            macs: listed.chain(self.roce_macs()).filter(|&mac| mac != self.mac && !is_group(mac)).collect(),
            promiscuous: self.filter.promisc_uc || self.filter.promisc_all,
        }
    }
}
