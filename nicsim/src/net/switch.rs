//! The ports of a fabric on virtual time. A frame takes no time to cross.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::time::Duration;

use hwmodel::roce::EthernetHeader;
use hwmodel::{Layout, Mac};

use crate::port::frame::is_group;
use crate::port::probe::Probe;
use crate::port::{FrameQueue, Port, Presence};

type Watcher = Box<dyn FnMut(Duration, &[u8]) + Send>;

#[derive(Default)]
pub(crate) struct Switch {
    /// The frames that wait at each port.
    queues: BTreeMap<Ipv4Addr, FrameQueue>,
    macs: HashMap<Mac, Ipv4Addr>,
    reserved: Vec<u8>,
    /// Sees each frame that is sent, with the time.
    pub(crate) watcher: Option<Watcher>,
}

impl Switch {
    /// Has frames for `mac` go to the port with this address, which is made if it is new.
    pub(crate) fn listen(&mut self, address: Ipv4Addr, mac: Mac) {
        self.queues.entry(address).or_default();
        self.macs.insert(mac, address);
    }

    pub(crate) fn unplug(&mut self, address: Ipv4Addr) {
        self.queues.remove(&address);
        self.macs.retain(|_, port| *port != address);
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
        let Switch { queues, macs, watcher, .. } = &mut *self.switch;
        if let Some(watcher) = watcher.as_mut().filter(|_| Probe::parse(frame).is_none()) {
            watcher(self.now, frame);
        }
        let to = EthernetHeader::from_prefix(frame).destination();
        if is_group(to) {
            let others = queues.iter_mut().filter(|(address, _)| **address != self.address);
            others.for_each(|(_, queue)| queue.enqueue(frame));
        } else if let Some(queue) = macs.get(&to).and_then(|address| queues.get_mut(address)) {
            queue.enqueue(frame);
        }
    }

    fn receive(&mut self, budget: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        self.switch.queues.get_mut(&self.address).map_or(0, |queue| queue.receive(budget, deliver))
    }

    fn presence(&mut self, of: Mac) -> Presence {
        if self.switch.macs.contains_key(&of) { Presence::Running } else { Presence::Gone }
    }
}
