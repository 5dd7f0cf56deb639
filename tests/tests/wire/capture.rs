//! Captures, and what outsiders make of one that holds every opcode.

use std::collections::BTreeSet;
use std::process::Command;

use bareverbs::{
    Access, CompletionQueue, GRH_LEN, ProtectionDomain, QpOptions, QueuePair, Request, Transport,
};
use bareverbs_tests::{DEADLINE, eventually};

use crate::{Lab, connect, exercise, filled, pattern};

/// One packet that needs padding, and three packets.
const SIZES: [usize; 2] = [101, 2500];

fn queues(domain: &ProtectionDomain, transport: Transport) -> (QueuePair, CompletionQueue) {
    let cq = domain.device().completion_queue(512).unwrap();
    (domain.queue_pair(&cq, &QpOptions::default().transport(transport)).unwrap(), cq)
}

#[track_caller]
fn succeeds(cq: &mut CompletionQueue) {
    cq.wait(DEADLINE).unwrap().unwrap().check().unwrap();
}

fn sends_and_writes(near: &ProtectionDomain, far: &ProtectionDomain, transport: Transport) {
    let [(mut sender, mut sent), (mut receiver, mut received)] =
        [near, far].map(|end| queues(end, transport));
    sender.connect(&receiver.endpoint()).unwrap();
    receiver.connect(&sender.endpoint()).unwrap();
    let region = far.region(SIZES[1]).unwrap();
    let export = region.export(.., Access::all()).unwrap();
    for len in SIZES {
        let data = || filled(near, &pattern(len, 1));
        let write = || Request::write(data(), export.remote());
        sender.post(write()).unwrap();
        succeeds(&mut sent);
        for request in [Request::send(data()), Request::send(data()).immediate(7), write().immediate(7)] {
            receiver.receive(far.buffer(len).unwrap()).unwrap();
            sender.post(request).unwrap();
            succeeds(&mut sent);
            succeeds(&mut received);
        }
    }
}

fn datagrams(near: &ProtectionDomain, far: &ProtectionDomain) {
    let [(mut sender, _sent), (mut receiver, mut received)] =
        [near, far].map(|end| queues(end, Transport::Ud));
    sender.activate().and(receiver.activate()).unwrap();
    let (to, data) = (receiver.endpoint(), || filled(near, &pattern(SIZES[0], 1)));
    let address = near.address_handle(&to).unwrap();
    for request in [Request::send(data()), Request::send(data()).immediate(7)] {
        receiver.receive(far.buffer(GRH_LEN + SIZES[0]).unwrap()).unwrap();
        sender.post(request.to(&address, to.queue_pair(), to.qkey())).unwrap();
        succeeds(&mut received);
    }
}

/// Leaves every opcode in the file `pcap`, and checks that it has each of the first function's frames once.
fn every_opcode(near_options: &str, far_options: &str) -> Lab {
    let lab = Lab::new();
    let near = lab.open("", &format!("name=a,mtu=1024,pcap=~/pcap,{near_options}"));
    let far = lab.open("", &format!("name=b,{far_options}"));
    for len in SIZES {
        exercise(&mut connect(&near, &far, QpOptions::default()), len);
    }
    sends_and_writes(&near, &far, Transport::Rc);
    sends_and_writes(&near, &far, Transport::Uc);
    datagrams(&near, &far);
    eventually("the capture matches the counters", || {
        let counted = ["sent_frames", "received_frames", "dropped_frames"].map(|name| lab.counter("", name));
        frames(&lab).len() as u64 == counted.iter().sum::<u64>()
    });
    lab
}

fn frames(lab: &Lab) -> Vec<Vec<u8>> {
    let file = std::fs::read(lab.path("pcap")).unwrap();
    let mut rest = &file[24..];
    let next = || {
        let len = u32::from_le_bytes(*rest.split_off(..16)?.last_chunk()?);
        rest.split_off(..len as usize).map(<[u8]>::to_vec)
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn a_capture_has_both_directions_once_even_when_it_is_shared() {
    for far_options in ["", "pcap=~/pcap"] {
        let opcodes: BTreeSet<_> =
            frames(&every_opcode("", far_options)).iter().map(|frame| frame[42]).collect();
        assert_eq!(opcodes, (0..=0x14).chain(0x20..=0x2b).chain([0x64, 0x65]).collect());
    }
}

#[test]
#[ignore = "needs tshark and python3-scapy"]
fn tshark_and_scapy_agree_with_every_frame() {
    for options in ["", "vlan=7,tclass=106"] {
        let lab = every_opcode(options, options);
        let judge = concat!(env!("CARGO_MANIFEST_DIR"), "/wire/judge-capture");
        assert!(Command::new(judge).arg(lab.path("pcap")).status().unwrap().success());
    }
}
