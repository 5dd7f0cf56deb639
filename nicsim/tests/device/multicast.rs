//! Datagrams for a group, on both link layers, and datagrams with a VLAN tag.

use std::net::Ipv6Addr;

use hwmodel::cmd::{AttachToMcgIn, DestroyQpIn, DetachFromMcgIn, QueryVportCounterIn, Status};
use hwmodel::context::ServiceType;
use hwmodel::wqe::{AddressVector, SendOpcode};
use hwmodel::{Gid, Mac, Qpn};

use crate::dialogues::sent;
use crate::driver::{DATA, Driver};
use crate::ethernet::{enable_roce, mac};

fn gid(text: &str) -> Gid {
    Gid(text.parse::<Ipv6Addr>().unwrap().octets())
}

/// The way to an Ethernet function.
pub fn vector_to(function: u8) -> AddressVector {
    *AddressVector::new().set_rmac(Mac(mac(function))).set_rgid(gid(&format!("::ffff:127.255.0.{function}")))
}

/// A function with a datagram queue pair and eight receives.
pub fn member(link_layer: &str, function: u8, vlan: u16) -> Driver {
    let mut driver = Driver::open_as(link_layer, function);
    if link_layer == "eth" {
        enable_roce(&mut driver, function, vlan);
    }
    driver.remake(|qp| qp.set_st(ServiceType::UD));
    driver.connect(0, Qpn(0));
    (0..8).for_each(|_| driver.receive(0x1000, 100));
    driver
}

fn attach(driver: &mut Driver, group: Gid) -> Result<(), Status> {
    driver.run(AttachToMcgIn::new().set_qpn(driver.qpn).set_multicast_gid(group), &[]).map(drop)
}

fn detach(driver: &mut Driver, group: Gid) -> Result<(), Status> {
    driver.run(DetachFromMcgIn::new().set_qpn(driver.qpn).set_multicast_gid(group), &[]).map(drop)
}

/// Sends from the first function to all, and counts the datagrams that each has had.
fn send(functions: &mut [Driver; 3], vector: AddressVector) -> [usize; 3] {
    let [sender, others @ ..] = functions;
    sender.write(DATA, b"greeting");
    sender.post(SendOpcode::SEND, &[vector.0.as_chunks().0, &[sender.segment(0, 8)]].concat());
    let [frame] = &sent(sender)[..] else { panic!("one frame goes to all") };
    assert_eq!(frame[0] & 1, 1);
    others.iter_mut().for_each(|other| other.function.receive(frame));
    functions.each_mut().map(|driver| driver.completions().iter().filter(|&&len| len == Ok(48)).count())
}

#[test]
fn a_datagram_for_a_group_reaches_its_members_and_the_senders_own_function_too() {
    for (link_layer, group, other) in
        [("eth", "::ffff:239.1.2.3", "::ffff:239.129.2.3"), ("ib", "ff12:401b::1", "ff12:401b::2")]
    {
        let (group, mut all) = (gid(group), [1, 2, 3].map(|function| member(link_layer, function, 0)));
        let mut vector = *AddressVector::new().set_rgid(group).set_dqp(Qpn(0xff_ffff)).set_grh(true);
        vector.set_rmac(Mac([0x01, 0x00, 0x5e, 1, 2, 3])).set_rlid(0xc001);
        // To join twice is to join once. The other group has the same MAC or LID.
        (0..2).for_each(|_| attach(&mut all[1], group).unwrap());
        attach(&mut all[2], gid(other)).unwrap();
        assert_eq!(send(&mut all, vector), [0, 1, 0], "{link_layer}");
        assert_eq!(all[1].bytes(DATA + 0x1000 + 40, 8), b"greeting");
        attach(&mut all[0], group).unwrap();
        attach(&mut all[2], group).unwrap();
        assert_eq!(send(&mut all, vector), [1, 1, 1], "{link_layer}");
        detach(&mut all[1], group).unwrap();
        assert_eq!(send(&mut all, vector), [1, 0, 1], "{link_layer}");
        assert_eq!(all[1].function.stats().counter("dropped_frames"), Some(0));
        // The copies for the sender's own function count too.
        let counted = all[0].run(&QueryVportCounterIn::new(), &[]).unwrap();
        let multicast = [counted.transmitted_ib_multicast(), counted.received_ib_multicast()];
        assert_eq!(multicast.map(|traffic| traffic.packets()), [5, 2], "{link_layer}");
        let unicast = [counted.transmitted_ib_unicast(), counted.received_ib_unicast()];
        assert_eq!(unicast.map(|traffic| (traffic.packets(), traffic.octets())), [(0, 0); 2], "{link_layer}");
    }
}

#[test]
fn only_a_datagram_queue_pair_joins_and_it_must_leave_before_it_is_destroyed() {
    let (mut reliable, mut a, group) = (Driver::open(2), member("ib", 1, 0), gid("ff12::1"));
    assert_eq!(attach(&mut reliable, group), Err(Status::BAD_PARAM_ERR));
    reliable.assert_explained("only UD has multicast");
    assert_eq!(attach(&mut a, gid("fe80::1")), Err(Status::BAD_PARAM_ERR));
    a.assert_explained("is not a multicast GID");
    assert_eq!(detach(&mut a, group), Err(Status::BAD_RES_ERR));
    a.assert_explained("is not in the multicast group");
    attach(&mut a, group).unwrap();
    let destroy = *DestroyQpIn::new().set_qpn(a.qpn);
    assert_eq!(a.run(&destroy, &[]), Err(Status::BAD_RES_STATE_ERR));
    a.assert_explained("still in a multicast group");
    detach(&mut a, group).unwrap();
    a.run(&destroy, &[]).unwrap();
}

#[test]
fn a_datagrams_completion_has_its_vlan_tag() {
    for (vlan, expected) in [(0x123, [1, 0xa1, 0x23]), (0, [0; 3])] {
        let (mut a, mut b) = (member("eth", 1, vlan), member("eth", 2, vlan));
        let vector = vector_to(2).set_dqp(b.qpn).set_stat_rate_sl(5 << 1).0;
        a.post(SendOpcode::SEND, &[vector.as_chunks().0, &[a.segment(0, 8)]].concat());
        b.function.receive(&sent(&mut a)[0]);
        assert_eq!((b.completions(), &b.cqe(0).0[29..32]), (vec![Ok(48)], &expected[..]));
    }
}
