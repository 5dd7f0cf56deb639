//! Which frames pass the port: by their address, their length and their protocol.

use hwmodel::Layout;
use hwmodel::cmd::*;
use hwmodel::context::ServiceType;
use hwmodel::wqe::SendOpcode;

use super::interface::*;
use super::packet::*;
use crate::dialogues::sent;
use crate::multicast::{member, vector_to};

const LISTED: [u8; 6] = [0x52, 0x54, 0, 0, 0, 7];
const GROUP: [u8; 6] = [0x01, 0x00, 0x5e, 0, 0, 1];
const BROADCAST: [u8; 6] = [0xff; 6];

fn frame_for(to: [u8; 6]) -> Vec<u8> {
    Packet { to, ..Packet::to(0, UDP, 20) }.frame()
}

fn taken(a: &mut Interface) -> [u8; 5] {
    [mac(1), LISTED, mac(2), GROUP, BROADCAST].map(|to| a.takes(&frame_for(to)).into())
}

#[test]
fn a_vf_takes_what_its_lists_and_its_promiscuous_modes_allow() {
    let mut a = Interface::open(1);
    assert_eq!(taken(&mut a), [1, 0, 0, 0, 0]);
    set_list(&mut a, AddressList::UNICAST, &[]);
    assert_eq!(taken(&mut a), [0; 5]);
    set_list(&mut a, AddressList::UNICAST, &[mac(1), LISTED]);
    set_list(&mut a, AddressList::MULTICAST, &[BROADCAST]);
    assert_eq!(taken(&mut a), [1, 1, 0, 0, 1]);
    assert!(a.send(&frame_for(LISTED)).is_empty());
    set_list(&mut a, AddressList::UNICAST, &[mac(1)]);
    assert_eq!(a.send(&frame_for(LISTED)).len(), 1);
    for (context, expected) in [
        (NicVportContext::new().set_promisc_uc(true), [1, 1, 1, 0, 1]),
        (NicVportContext::new().set_promisc_mc(true), [1, 0, 0, 1, 1]),
        (NicVportContext::new().set_promisc_all(true), [1; 5]),
        (&mut NicVportContext::new(), [1, 0, 0, 0, 1]),
    ] {
        modify_vport(&mut a, ModifyNicVportFieldSelect::new().set_promisc(true), context, &[]).unwrap();
        assert_eq!(taken(&mut a), expected);
    }
}

#[test]
fn a_vf_takes_roce_only_while_it_lists_its_mac() {
    let (mut a, mut b) = (member("eth", 1, 0), member("eth", 2, 0));
    b.receive(0, 100);
    let vector = vector_to(2).set_dqp(b.qpn).0;
    a.post(SendOpcode::SEND, &[vector.as_chunks().0, &[a.segment(0, 8)]].concat());
    let frame = sent(&mut a).remove(0);
    for (list, completions) in [(&[][..], vec![]), (&[mac(2)], vec![Ok(48)])] {
        set_list(&mut b, AddressList::UNICAST, list);
        b.function.receive(&frame);
        assert_eq!(b.completions(), completions);
    }
}

#[test]
fn a_pf_that_shares_its_port_takes_only_the_macs_of_its_l2_table() {
    let entry = *SetL2TableEntryIn::new().set_mac_address(hwmodel::Mac(mac(1)).into());
    let mut a = Interface::open_as("l2-table,virtual", 1);
    a.set_port(PORT_UP);
    assert_eq!(taken(&mut a), [0, 0, 0, 1, 1]);
    a.must(|_| entry);
    assert_eq!(taken(&mut a), [1, 0, 0, 1, 1]);
    assert_eq!(Interface::open(1).run(&entry, &[]).err(), Some(Status::BAD_PARAM_ERR));
}

#[test]
fn a_pf_takes_all_multicast_and_nothing_while_its_port_is_down() {
    let mut a = Interface::open_as("pf,virtual", 1);
    assert_eq!((taken(&mut a), a.send(&frame_for(mac(2))), a.outcomes()), ([0; 5], vec![], vec![(0, None)]));
    assert_eq!(a.set_port(PORT_UP), PORT_UP);
    assert_eq!((taken(&mut a), a.send(&frame_for(mac(2))).len()), ([1, 0, 0, 1, 1], 1));
    assert_eq!((a.set_port(PORT_DOWN), taken(&mut a)), (PORT_DOWN, [0; 5]));
}

/// Checks that frames of this length pass both ways, and none that is longer.
#[track_caller]
fn assert_longest(a: &mut Interface, len: usize) {
    for (len, passes) in [(len, true), (len + 1, false)] {
        assert_eq!(a.takes(&Packet::to(1, UDP, len - 42).frame()), passes);
        assert_eq!(a.send(&Packet::to(2, UDP, len - 42).frame()).len(), passes.into());
        assert_eq!(a.outcomes(), [(a.posted - 1, None)]);
    }
    a.assert_explained(&format!("dropped a frame of {} bytes; the MTU allows {len}", len + 1));
}

fn set_port_mtu(a: &mut Interface, mtu: u16) -> u16 {
    a.write_register(RegisterId::PMTU, PmtuReg::new().set_local_port(1).set_admin_mtu(mtu)).oper_mtu()
}

#[test]
fn the_lower_of_the_two_mtus_holds_both_ways() {
    let mut a = Interface::open_as("pf,virtual", 1);
    a.set_port(PORT_UP);
    assert_longest(&mut a, 1518);
    assert_eq!(set_port_mtu(&mut a, 4022), 4022);
    for (mtu, longest) in [(9022, 4018), (2022, 2018)] {
        let mut select = ModifyNicVportFieldSelect::new();
        modify_vport(&mut a, select.set_mtu(true), NicVportContext::new().set_mtu(mtu), &[]).unwrap();
        assert_eq!(a.must(|_| QueryNicVportContextIn::new()).nic_vport_context().mtu(), mtu);
        assert_longest(&mut a, longest);
    }
    let read = *AccessRegisterIn::new().set_register_id(RegisterId::PPCNT).set_op_mod(REGISTER_READ);
    a.run(&read, &PpcntReg::new().set_local_port(1).0).unwrap();
    let counters = EthernetCounters::from_prefix(&a.output_list()[8..]);
    assert_eq!((counters.too_long_low(), counters.frames_received_low()), (3, 3));
    assert_eq!(
        (counters.frames_transmitted_low(), counters.octets_transmitted_low()),
        (3, 1522 + 4022 + 2022)
    );
}

#[test]
fn a_vf_may_write_the_ports_state_and_mtu_to_no_effect() {
    let mut a = Interface::open(1);
    assert_eq!((a.set_port(PORT_DOWN), set_port_mtu(&mut a, 1522)), (PORT_UP, 9022));
    assert_longest(&mut a, 9018);
}

#[test]
fn roce_goes_whole_to_the_ethernet_queues_until_it_is_enabled() {
    let (mut a, mut b) = (member("eth", 1, 0), Interface::open(2));
    b.remake(|qp| qp.set_st(ServiceType::UD));
    b.connect(0, Default::default());
    b.receive(0, 100);
    let vector = vector_to(2).set_dqp(b.qpn).0;
    a.post(SendOpcode::SEND, &[vector.as_chunks().0, &[a.segment(0, 8)]].concat());
    let frame = sent(&mut a).remove(0);
    let (cqe, stored) = b.deliver(&frame);
    // It has gained its invariant CRC, which IP's length counts.
    assert_eq!((&stored[..frame.len()], stored.len()), (&frame[..], 14 + usize::from(stored[17])));
    assert_eq!((cqe[28], b.completions()), (0b111, vec![]));

    enable_roce(&mut b, 2, 0);
    assert!(!b.takes(&stored) && b.takes(&frame_for(mac(2))));
    assert_eq!(b.completions(), [Ok(48)]);
}
