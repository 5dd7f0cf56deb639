//! Frames that are not RoCE cross each kind of port, through faults and a capture at both ends.

use std::net::{Ipv4Addr, UdpSocket};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use hwmodel::Mac;

use super::node::Layers;
use super::options::Config;
use crate::net::impair::{Action, Direction, FaultPlan, Rule};
use crate::net::link::Link;
use crate::net::pcap::Capture;
use crate::net::shm::ShmPort;
use crate::net::switch::Switch;
use crate::port::Port;

/// It holds no address.
const RECEIVER: Mac = Mac([0x52, 0x54, 0, 0, 0, 7]);
const BROADCAST: Mac = Mac([0xff; 6]);
const MULTICAST: Mac = Mac([0x01, 0x00, 0x5e, 0, 0, 1]);

fn frames() -> [Vec<u8>; 4] {
    [(RECEIVER, 64), (BROADCAST, 60), (RECEIVER, 9000), (MULTICAST, 1514)].map(|(to, len)| {
        let header = [to.0.as_slice(), &[0x52, 0x54, 0, 0, 0, 6], &[0x88, 0xb6]].concat();
        header.into_iter().chain((0..).map(|at| (at % 251) as u8)).take(len).collect()
    })
}

/// The sender loses its first frame, and the receiver doubles the others.
fn layers(folder: &Path) -> [Layers; 2] {
    let doubling = Rule::new(Action::Duplicate).direction(Direction::In);
    [("sent", Rule::new(Action::Drop).nth(1)), ("received", doubling)].map(|(name, rule)| {
        let mut layers =
            Layers::following(&FaultPlan::new(1).rule(rule), &[], Ipv4Addr::LOCALHOST, Duration::ZERO);
        layers.capture = Some(Capture::open(&folder.join(name), false).unwrap());
        layers
    })
}

fn send(layers: &mut Layers, port: &mut dyn Port) {
    for frame in frames() {
        layers.wrap(Duration::ZERO, port, |port| {
            port.reserve(Mac(*frame.first_chunk().unwrap()), frame.len()).unwrap().copy_from_slice(&frame);
            port.send();
        });
    }
}

fn expect(layers: &mut Layers, port: &mut dyn Port, folder: &Path) {
    let (start, mut received) = (Instant::now(), Vec::new());
    while received.len() < 6 {
        assert!(start.elapsed() < Duration::from_secs(30), "only {} frames came", received.len());
        layers.wrap(Duration::ZERO, port, |port| port.receive(8, &mut |frame| received.push(frame.to_vec())));
    }
    let [lost, crossed @ ..] = frames();
    assert!(received == crossed.iter().flat_map(|frame| [frame.clone(), frame.clone()]).collect::<Vec<_>>());
    for name in ["sent", "received"] {
        let capture = std::fs::read(folder.join(name)).unwrap();
        let holds = |frame: &Vec<u8>| {
            let record = [&(frame.len() as u32).to_le_bytes(), &frame[..]].concat();
            capture.windows(record.len()).any(|window| window == record)
        };
        assert!(crossed.iter().all(holds) && !holds(&lost), "{name}");
    }
}

/// `fabrics` and `links` are the sender's and the receiver's.
fn cross(folder: &Path, fabrics: [&str; 2], links: [String; 2], ready: impl FnOnce()) {
    let (mut layers, prefix) =
        (layers(folder), folder.file_name().unwrap().to_str().unwrap().replace('.', ""));
    let [mut near, mut far] = [0, 1].map(|end| {
        let config: Config = format!("fabric={prefix}{},{}", fabrics[end], links[end]).parse().unwrap();
        let mut port = ShmPort::join(&config).unwrap();
        layers[end].link = Link::open(&config.link, config.device.link_layer, &mut port).unwrap();
        port
    });
    far.listen(RECEIVER).unwrap();
    ready();
    send(&mut layers[0], &mut near);
    near.flush();
    expect(&mut layers[1], &mut far, folder);
}

#[test]
fn over_rings() {
    cross(tempfile::tempdir().unwrap().path(), ["a", "a"], Default::default(), || ());
}

#[test]
fn over_unix_sockets() {
    let folder = tempfile::tempdir().unwrap();
    let link = |own, peer| format!("unix={0}/{own},peer={0}/{peer}", folder.path().display());
    cross(folder.path(), ["a", "b"], [link("a", "b"), link("b", "a")], || ());
}

#[test]
fn over_udp() {
    let [a, b] =
        [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap()).map(|free| free.local_addr().unwrap());
    let links = [format!("udp={a},peer={b}"), format!("udp={b},peer={a}")];
    cross(tempfile::tempdir().unwrap().path(), ["a", "b"], links, || ());
}

#[test]
#[ignore = "needs root, and a network namespace of its own"]
fn over_tap() {
    let script = "[ -z \"$(ip -o link show up)\" ] || exit 1
        sysctl -qw net.ipv6.conf.default.disable_ipv6=1
        ip link add hub up mtu 9000 type bridge mcast_snooping 0
        for tap in tap0 tap1; do ip tuntap add $tap mode tap; ip link set $tap mtu 9000 master hub up; done";
    let shell = |script| {
        assert!(Command::new("timeout").args(["30", "sh", "-ec", script]).status().unwrap().success())
    };
    shell(script);
    cross(tempfile::tempdir().unwrap().path(), ["a", "b"], ["tap=tap0".into(), "tap=tap1".into()], || {
        shell("until [ $(bridge link | grep -c 'state forwarding') = 2 ]; do sleep 0.1; done");
    });
}

#[test]
fn on_virtual_time() {
    let (folder, mut switch) = (tempfile::tempdir().unwrap(), Switch::default());
    let ([mut sender, mut receiver], [near, far]) = (layers(folder.path()), [1, 2].map(Ipv4Addr::from_bits));
    switch.listen(far, RECEIVER);
    send(&mut sender, &mut switch.port(near, Duration::ZERO));
    expect(&mut receiver, &mut switch.port(far, Duration::ZERO), folder.path());
}
