//! A function that faces a mirror. What it sends comes back as if from its peer, so each queue pair answers itself,
//! and there are sound frames of every kind to damage.

use std::net::Ipv4Addr;
use std::time::Duration;

use hwmodel::Layout;
use hwmodel::roce::{EtherType, EthernetHeader, Ipv4Header, Ipv6Header, VlanHeader};
use nicsim::{Config, FrameQueue, Function, LinkLayer};

use crate::card::{ADDRESS, Bus, Card, Network, PLAIN, Services, XRC};
use crate::input::Input;
use crate::memory::Memory;

pub const PEER: Ipv4Addr = Ipv4Addr::new(127, 255, 1, 2);
/// Bounds the work of one step, since a damaged WQE can rightly ask for a gigabyte.
const ROUNDS: usize = 4;

impl Bus for Function {
    fn config_write(&mut self, offset: u64, data: &[u8]) {
        self.config_write(offset, data);
    }

    fn bar_write(&mut self, offset: u64, data: &[u8]) {
        self.bar_write(offset, data);
    }
}

/// Where a sound frame's IP header starts and ends.
pub fn ip_header(frame: &[u8]) -> (usize, usize) {
    let tagged = EthernetHeader::from_prefix(frame).ether_type() == EtherType::VLAN;
    let start = EthernetHeader::SIZE + if tagged { VlanHeader::SIZE } else { 0 };
    (start, start + if frame[start] >> 4 == 4 { Ipv4Header::SIZE } else { Ipv6Header::SIZE })
}

pub fn reflect(mut frame: Vec<u8>) -> Vec<u8> {
    let (start, end) = ip_header(&frame);
    let address_len = if end - start == Ipv4Header::SIZE { 4 } else { 16 };
    frame[..12].rotate_left(6);
    frame[end - 2 * address_len..end].rotate_left(address_len);
    frame
}

impl Card<Function> {
    pub fn facing_mirror(input: &mut Input) -> Self {
        let network = input.pick(&[Network::Ipv4, Network::TaggedIpv6, Network::InfiniBand]);
        Self::on(network, input.pick(&[PLAIN, PLAIN, XRC]))
    }

    pub fn on(network: Network, services: Services) -> Self {
        let link_layer =
            if network == Network::InfiniBand { LinkLayer::InfiniBand } else { LinkLayer::Ethernet };
        let memory = Memory::new();
        let mut function = Function::new(&Config::default().link_layer(link_layer), ADDRESS);
        #[allow(unsafe_code, reason = "lends memory to the function")]
        // SAFETY: the card drops its function before its memory.
        unsafe {
            memory.lend(|iova, start, len| function.dma_map(iova, start, len, true));
        }
        Self::start(function, memory, network, services, PEER)
    }

    /// What the function sends next, as it would come back.
    pub fn reflections(&mut self) -> Vec<Vec<u8>> {
        let mut wire = FrameQueue::default();
        self.bus.transmit(&mut wire);
        self.poll();
        std::iter::from_fn(|| wire.pop()).map(reflect).collect()
    }

    /// Lets the function talk to itself, and shows `watch` each frame.
    pub fn converse(&mut self, mut watch: impl FnMut(&[u8])) {
        for _ in 0..ROUNDS {
            for frame in self.reflections() {
                watch(&frame);
                self.bus.receive(&frame);
            }
        }
        self.poll();
    }

    /// Starts the timers, and runs the first.
    pub fn wait(&mut self) {
        for _ in 0..2 {
            self.bus.tick(self.bus.next_deadline().unwrap_or(Duration::ZERO));
        }
    }
}
