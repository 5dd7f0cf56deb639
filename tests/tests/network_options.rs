//! The device string's network options, as they show in the frames that the model sends.

use std::sync::atomic::{AtomicU32, Ordering};

use bareverbs::{Device, Error, Mac, QpOptions};
use bareverbs_tests::eventually;
use hwmodel::Layout;
use hwmodel::neighbour::is_discovery;
use hwmodel::roce::{EtherType, EthernetHeader, Ipv4Header, Ipv6Header, UDP_PORT, UdpHeader, VlanHeader};
use nicsim::{Config, ShmPort};

/// The base transport header and the ICRC.
const TRANSPORT_BYTES: usize = 12 + 4;

/// A fabric with a bare port on it, which stands in for a router or a neighbour.
struct Tap {
    fabric: String,
    port: ShmPort,
}

impl Tap {
    fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let fabric = format!("options{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        Self { port: ShmPort::join(&Config::default().fabric(&fabric)).unwrap(), fabric }
    }

    fn mac(&self) -> Mac {
        Mac::from_ipv4(self.port.address())
    }

    fn open(&self, options: &str) -> Result<Device, Error> {
        Device::open(format!("sim:fabric={},{options}", self.fabric).as_str())
    }

    /// Sends a long message from one function to another. Returns its first frame if that comes to the tap, and
    /// nothing if the message arrives.
    fn intercept(&mut self, from: &str, to: &str) -> Option<Vec<u8>> {
        let [mut sender, mut receiver] = [from, to].map(|options| {
            let device = self.open(options).unwrap();
            let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(16).unwrap());
            (pd.queue_pair(&cq, &QpOptions::default()).unwrap(), cq, pd.buffer(10_000).unwrap())
        });
        sender.0.connect(&receiver.0.endpoint()).unwrap();
        receiver.0.connect(&sender.0.endpoint()).unwrap();
        receiver.0.receive(receiver.2).unwrap();
        sender.0.send(sender.2).unwrap();
        let mut first = None;
        eventually("the message goes somewhere", || {
            self.port.receive(1, |frame| first = (!is_discovery(frame)).then(|| frame.to_vec()));
            first.is_some() || receiver.1.poll().is_some_and(|completion| completion.is_ok())
        });
        first
    }
}

fn take<L: Layout>(frame: &mut &[u8]) -> L {
    L::from_prefix(frame.split_off(..L::SIZE).unwrap())
}

#[test]
fn a_routed_frame_carries_every_option() {
    let mut tap = Tap::new();
    let options = format!("ip=192.0.2.2/24,next-hop={},vlan=100,sl=5,tclass=104,mtu=512", tap.mac());
    let frame = tap.intercept(&options, "ip=198.51.100.9").unwrap();
    let rest = &mut &frame[..];

    let ethernet: EthernetHeader = take(rest);
    assert_eq!((ethernet.destination(), ethernet.ether_type()), (tap.mac(), EtherType::VLAN));
    let tag: VlanHeader = take(rest);
    assert_eq!((tag.id(), tag.priority(), tag.ether_type()), (100, 5, EtherType::IPV4));
    let ip: Ipv4Header = take(rest);
    assert_eq!((ip.saddr(), ip.daddr(), ip.tos() >> 2), ([192, 0, 2, 2], [198, 51, 100, 9], 104 >> 2));
    let udp: UdpHeader = take(rest);
    assert!(udp.source() >= 0xc000 && udp.dest() == UDP_PORT);
    assert_eq!(usize::from(udp.length()), UdpHeader::SIZE + TRANSPORT_BYTES + 512);
}

#[test]
fn a_static_neighbour_overrides_the_peers_own_word() {
    let mut tap = Tap::new();
    let options = format!("ip=2001:db8::1/64,neighbour=2001:db8::2@{},tclass=32", tap.mac());
    let frame = tap.intercept(&options, "ip=2001:db8::2").unwrap();
    let rest = &mut &frame[..];

    assert_eq!(take::<EthernetHeader>(rest).ether_type(), EtherType::IPV6);
    let ip: Ipv6Header = take(rest);
    assert_eq!([ip.source(), ip.destination()].map(|gid| gid.to_string()), ["2001:db8::1", "2001:db8::2"]);
    assert_eq!(ip.traffic_class() >> 2, 32 >> 2);
    assert_eq!(usize::from(ip.payload_len()), UdpHeader::SIZE + TRANSPORT_BYTES + 4096);
}

#[test]
fn the_traffic_class_gives_the_priority_unless_a_level_is_named() {
    for (level, priority) in [("", 3), (",sl=0", 0), (",sl=6", 6)] {
        let mut tap = Tap::new();
        let options = format!("ip=192.0.2.2/24,next-hop={},vlan=100,tclass=104{level}", tap.mac());
        let frame = tap.intercept(&options, "ip=198.51.100.9").unwrap();
        let rest = &mut &frame[EthernetHeader::SIZE..];
        // The low bits say that the sender understands congestion marks.
        assert_eq!((take::<VlanHeader>(rest).priority(), take::<Ipv4Header>(rest).tos()), (priority, 106));
    }
}

#[test]
fn a_peer_in_the_subnet_is_reached_without_the_router() {
    let mut tap = Tap::new();
    let options = format!("ip=192.0.2.2/24,vlan=7,next-hop={}", tap.mac());
    assert_eq!(tap.intercept(&options, "ip=192.0.2.3,vlan=7"), None);
}

#[test]
fn a_physical_function_raises_its_ports_mtu_only_when_asked() {
    let mut tap = Tap::new();
    assert_eq!(tap.open("pf").unwrap().port().unwrap().mtu, 1024);
    assert_eq!(tap.open("pf,mtu=4k").unwrap().port().unwrap().mtu, 4096);
    assert_eq!(tap.intercept("pf,mtu=4k", "pf,mtu=4k"), None);
}
