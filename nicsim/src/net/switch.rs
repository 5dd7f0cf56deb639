//! The ports of a fabric on virtual time. A frame takes no time to cross.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use hwmodel::neighbour::Frame;
use hwmodel::roce::EthernetHeader;
use hwmodel::{Layout, Mac};

use crate::port::frame::is_group;
use crate::port::probe::Probe;
use crate::port::proxy::{self, VlanAddress};
use crate::port::{FrameQueue, Listening, Port, Presence};

type Watcher = Box<dyn FnMut(Duration, &[u8]) + Send>;

#[derive(Default)]
pub(crate) struct Switch {
    /// The frames that wait at each port.
    queues: BTreeMap<Ipv4Addr, FrameQueue>,
    /// In the order in which they were made. The last for a MAC holds.
    claims: Vec<(Mac, Ipv4Addr)>,
    promiscuous: BTreeSet<Ipv4Addr>,
    proxied: BTreeMap<Ipv4Addr, (VlanAddress, Mac)>,
    reserved: Vec<u8>,
    /// Sees each frame that is sent, with the time.
    pub(crate) watcher: Option<Watcher>,
}

impl Switch {
    pub(crate) fn plug(&mut self, address: Ipv4Addr) {
        self.queues.entry(address).or_default();
    }

    /// Has the port with this address take these frames, besides those for the MAC that holds its address.
    pub(crate) fn listen(&mut self, address: Ipv4Addr, listening: &Listening) {
        let mut new = listening.macs.clone();
        self.claims.retain(|(mac, port)| *port != address || new.remove(mac));
        self.claims.extend(new.into_iter().map(|mac| (mac, address)));
        self.proxied.remove(&address);
        self.proxied.extend(listening.proxied.map(|held| (address, held)));
        self.promiscuous.remove(&address);
        self.promiscuous.extend(listening.promiscuous.then_some(address));
    }

    pub(crate) fn unplug(&mut self, address: Ipv4Addr) {
        self.queues.remove(&address);
        self.listen(address, &Listening::default());
    }

    fn port_of(&self, mac: Mac) -> Option<Ipv4Addr> {
        mac.to_ipv4().or_else(|| Some(self.claims.iter().rfind(|claim| claim.0 == mac)?.1))
    }

    pub(crate) fn has_frames_for(&self, address: Ipv4Addr) -> bool {
        self.queues.get(&address).is_some_and(|queue| !queue.is_empty())
    }

    pub(crate) fn port(&mut self, address: Ipv4Addr, now: Duration) -> SwitchPort<'_> {
        SwitchPort { switch: self, address, now }
    }
}

pub(crate) struct SwitchPort<'a> {
    switch: &'a mut Switch,
    address: Ipv4Addr,
    now: Duration,
}

impl Port for SwitchPort<'_> {
    fn reserve(&mut self, _: Mac, len: usize) -> Option<&mut [u8]> {
        self.switch.reserved.resize(len, 0);
        Some(&mut self.switch.reserved)
    }

    fn send(&mut self) {
        let frame = std::mem::take(&mut self.switch.reserved);
        self.enqueue(&frame);
        self.switch.reserved = frame;
    }

    fn enqueue(&mut self, frame: &[u8]) {
        let to = EthernetHeader::from_prefix(frame).destination();
        let port = self.switch.port_of(to);
        let Switch { queues, promiscuous, watcher, .. } = &mut *self.switch;
        if let Some(watcher) = watcher.as_mut().filter(|_| Probe::parse(frame).is_none()) {
            watcher(self.now, frame);
        }
        match port.filter(|_| !is_group(to)) {
            Some(address) => queues.get_mut(&address).into_iter().for_each(|queue| queue.enqueue(frame)),
            None => {
                let floods =
                    |address| address != self.address && (is_group(to) || promiscuous.contains(&address));
                queues
                    .iter_mut()
                    .filter(|(address, _)| floods(**address))
                    .for_each(|(_, queue)| queue.enqueue(frame));
            }
        }
    }

    fn receive(&mut self, budget: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        self.switch.queues.get_mut(&self.address).map_or(0, |queue| queue.receive(budget, deliver))
    }

    fn answer(&mut self, frame: &[u8]) -> Option<Frame> {
        proxy::answer(frame, |asked| {
            self.switch.proxied.values().find(|held| held.0 == asked).map(|held| held.1)
        })
    }

    fn presence(&mut self, of: Mac) -> Presence {
        let is_plugged =
            self.switch.port_of(of).is_some_and(|address| self.switch.queues.contains_key(&address));
        if is_plugged { Presence::Running } else { Presence::Gone }
    }
}
