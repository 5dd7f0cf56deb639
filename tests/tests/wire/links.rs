//! Socket links, and reaching functions that run.

use std::net::UdpSocket;
use std::os::unix::net::UnixDatagram;

use bareverbs::QpOptions;
use bareverbs_tests::{DEADLINE, eventually};

use crate::{Lab, connect, exercise};

const LEN: usize = 1 << 20;

fn carries_traffic(near: &str, far: &str) -> Lab {
    let lab = Lab::new();
    let mut ends = connect(&lab.open("a", near), &lab.open("b", far), QpOptions::default());
    exercise(&mut ends, LEN);
    assert!(lab.counter("a", "link_sent_bytes") > 2 * LEN as u64);
    assert!(lab.counter("a", "link_received_bytes") > LEN as u64);
    assert_eq!(lab.counter("b", "bad_icrc"), 0);
    lab
}

/// Endpoints on two loopback addresses of this process's own, so that the ports are free.
fn two_hosts(ports: &str) -> [String; 2] {
    let [_, x, y, z] = std::process::id().to_be_bytes();
    [64, 128].map(|base| format!("127.{}.{y}.{z}:{ports}", base + x))
}

#[test]
fn two_fabrics_meet_over_udp() {
    let [a, b] = two_hosts("4800");
    carries_traffic(&format!("udp={a},peer={b}"), &format!("udp={b},peer={a}"));
}

#[test]
fn the_functions_of_a_host_share_a_range_of_ports_and_keep_to_their_rings() {
    let (lab, [a, b]) = (Lab::new(), two_hosts("4801-4802"));
    let options = |own| format!("name=rank,udp={own},peer={a},peer={b}");
    let [a1, a2, b1, b2] =
        [("a", &a), ("a", &a), ("b", &b), ("b", &b)].map(|(fabric, own)| lab.open(fabric, &options(own)));
    assert!(lab.try_open("a", &options(&a)).err().unwrap().to_string().contains("in use"));
    for (near, far) in [(&a1, &b2), (&a2, &b1), (&a2, &b2)] {
        exercise(&mut connect(near, far, QpOptions::default()), 4096);
    }
    exercise(&mut connect(&a1, &a2, QpOptions::default()), LEN);
    assert!((2 * 4096..LEN as u64).contains(&lab.counter("a", "link_sent_bytes")));
}

#[test]
fn two_fabrics_meet_over_unix_sockets_by_mapped_macs() {
    let near = "unix=~/a,peer=10.9.9.9@~/nobody,peer=10.0.0.2@~/b";
    let lab = carries_traffic(near, "address=10.0.0.2,unix=~/b,peer=~/a");
    assert!(!lab.path("a").exists());
}

#[test]
fn only_whole_frames_from_a_peer_with_the_right_icrc_are_taken() {
    // The test stands in the wire between the two.
    let lab = Lab::new();
    let [middle, stranger] = ["middle", "stranger"].map(|name| UnixDatagram::bind(lab.path(name)).unwrap());
    let [a, b] = ["a", "b"].map(|name| lab.open(name, &format!("unix=~/{name},peer=~/middle")));
    let (mut near, mut far) = connect(&a, &b, QpOptions::default().timeout(0));
    far.receive(b.buffer(8).unwrap()).unwrap();
    near.send(b"genuine!").unwrap();
    let mut frame = vec![0; 200];
    middle.set_read_timeout(Some(DEADLINE)).unwrap();
    let len = middle.recv(&mut frame).unwrap();
    frame.truncate(len);

    let mut spoilt = frame.clone();
    spoilt[len - 6] ^= 1;
    for (from, frame) in
        [(&stranger, &frame[..]), (&middle, &frame[..len - 4]), (&middle, &[]), (&middle, &spoilt)]
    {
        from.send_to(frame, lab.path("b")).unwrap();
    }
    let counts = || {
        ["link_strangers", "link_not_roce", "bad_icrc", "received_frames"].map(|name| lab.counter("b", name))
    };
    eventually("all four are dropped", || counts() == [1, 2, 1, 0]);
    middle.send_to(&frame, lab.path("b")).unwrap();
    assert_eq!(far.wait().unwrap().data(), b"genuine!");
}

#[test]
fn a_link_that_cannot_work_is_refused_by_name() {
    let (lab, taken) = (Lab::new(), UdpSocket::bind("127.0.0.1:0").unwrap());
    std::fs::write(lab.path("notes"), "precious").unwrap();
    let busy = format!("udp={0},peer={0}", taken.local_addr().unwrap());
    for (options, phrase) in [
        (busy.as_str(), "in use"),
        ("udp=4800", "an address and a port"),
        ("udp=127.0.0.1:0", "at least one"),
        ("udp=127.0.0.1:0,peer=[::1]:9", "IP version"),
        ("udp=127.0.0.1:9-8,peer=127.0.0.1:9", "the lowest first"),
        ("udp=127.0.0.1:0,peer=127.0.0.1:1-257", "1 to 256 ports"),
        ("udp=127.0.0.1:0,peer=10.0.0.2@127.0.0.1:8-9", "behind one port"),
        ("peer=~/b", "needs a link"),
        ("ib,unix=~/a,peer=~/b", "only Ethernet"),
        ("unix=~/notes,peer=~/b", "not a socket"),
        ("pcap=~/notes", "something else"),
        ("faults=~/notes", "line 1"),
        ("name=a/b", "letters"),
    ] {
        let message = lab.try_open("", options).err().unwrap().to_string();
        assert!(message.contains(phrase), "{options}: {message}");
    }
    assert_eq!(std::fs::read(lab.path("notes")).unwrap(), b"precious");
}

#[test]
fn running_functions_have_distinct_names_and_obey() {
    let lab = Lab::new();
    let mut domains = Vec::from(
        ["name=rail", "name=rail,strict", "address=127.3.3.3"].map(|options| lab.open("", options)),
    );
    let states =
        || lab.running("").into_iter().map(|function| format!("{} {}", function.name, function.link_up));
    lab.running("")[2].set_link(false).unwrap();
    assert!(states().eq(["127.3.3.3 true", "rail true", "rail.2 false"]));

    let listed = lab.running("").remove(1);
    domains.remove(0);
    assert!(states().eq(["127.3.3.3 true", "rail.2 false"]));
    assert!(listed.stats().unwrap_err().to_string().contains("has ended"));
}
