//! Receive queues: what a completion says, and what happens without a good buffer.

use std::time::Duration;

use hwmodel::Mkey;
use hwmodel::cmd::*;
use hwmodel::cqe::Syndrome;
use hwmodel::wqe::{DataSegment, START_PADDING};

use super::interface::*;
use super::packet::*;

const FLUSHED: Option<Syndrome> = Some(Syndrome::WR_FLUSH_ERR);

#[test]
fn a_completion_gives_the_length_the_sum_and_the_protocols() {
    let mut a = Interface::open(1);
    for (counter, packet) in [0, 101].into_iter().flat_map(|len| Packet::kinds(1, len)).enumerate() {
        // The sum covers the padding, and the checks of IP and the transport do not.
        let frame = [packet.frame(), vec![0x5a; 3]].concat();
        let (cqe, stored) = a.deliver(&frame);
        let transport = if packet.protocol == UDP { 2 } else { 3 + u8::from(!packet.payload.is_empty()) };
        let network = if packet.source.is_ipv4() { 2 } else { 1 };
        assert_eq!(stored, frame);
        assert_eq!(cqe[20..22], sum(&frame[14..]).to_be_bytes());
        assert_eq!(cqe[28..36], [0b111, transport << 4 | network << 2, 0, 0, 0, 0, 0, 0], "{packet:?}");
        assert_eq!(cqe[56..], [0, 0, 0, 0, 0, counter as u8, 0, 0x20]);
    }
}

#[test]
fn a_completion_vouches_only_for_checksums_that_are_right() {
    let (mut a, bad) = (Interface::open(1), Some(0xbad1));
    let (tcp, udp) = (Packet { flags: FIN, ..Packet::to(1, TCP, 9) }, Packet::to(1, UDP, 9));
    let changed = |at: usize, value| {
        let mut frame = udp.frame();
        frame[at] = value;
        frame
    };
    for (frame, verdict) in [
        (tcp.with_checksums(bad, None), [0b101, 0x18]),
        (tcp.with_checksums(None, bad), [0b011, 0x18]),
        (udp.with_checksums(None, bad), [0b011, 0x28]),
        // Only IPv4 lets UDP do without.
        (udp.with_checksums(None, Some(0)), [0b111, 0x28]),
        (udp.clone().between("[::1]:1", "[::2]:2").with_checksums(None, Some(0)), [0b011, 0x24]),
        // A packet that is cut short, a fragment, and ARP.
        (udp.frame()[..50].into(), [0b011, 0x08]),
        (changed(20, 0x20), [0b001, 0x0a]),
        (changed(13, 0x06), [0b001, 0x00]),
    ] {
        assert_eq!(a.deliver(&frame).0[28..30], verdict, "{frame:x?}");
    }
}

#[test]
fn a_customer_tag_is_stripped_unless_that_is_disabled() {
    let (mut a, plain) = (Interface::open(1), Packet::to(1, UDP, 40));
    let [customer, service] =
        [CUSTOMER, SERVICE].map(|kind| Packet { tag: Some((kind, 0xa123)), ..plain.clone() }.frame());
    let check = |a: &mut Interface, frame: &[u8], expected: &[u8], tag: [u8; 3]| {
        let (cqe, stored) = a.deliver(frame);
        assert_eq!((&stored[..], cqe[28], [cqe[29] & 1, cqe[30], cqe[31]]), (expected, 0b111, tag));
        assert_eq!(cqe[20..22], sum(&expected[14..]).to_be_bytes());
    };
    check(&mut a, &customer, &plain.frame(), [1, 0xa1, 0x23]);
    check(&mut a, &service, &service, [0; 3]);
    let mut modify = *ModifyRqIn::new().set_rq_state(WqState::RDY).set_modify_bitmask(MODIFY_RQ_VSD);
    a.must(|a| *modify.set_rqn(a.rqns[0]).set_ctx(*Rqc::new().set_state(WqState::RDY).set_vsd(true)));
    check(&mut a, &customer, &customer, [0; 3]);
}

#[test]
fn a_frame_that_finds_no_buffer_is_counted_and_dropped() {
    let (mut a, frame) = (Interface::open(1), Packet::to(1, UDP, 40).frame());
    (0..3).for_each(|_| a.function.receive(&frame));
    assert_eq!((a.outcomes(), a.must(|_| QueryQCounterIn::new()).out_of_buffer()), (vec![(0, None)], 2));
    assert!(a.takes(&frame));
}

#[test]
fn a_frame_that_does_not_fit_leaves_the_buffer_for_the_next() {
    let mut a = Interface::open(1);
    let list = [a.buffer(INCOMING, 100), DataSegment::new().set_lkey(Mkey::TERMINATOR).0];
    a.write(RECEIVE_RINGS, list.as_flattened());
    assert!(!a.takes(&Packet::to(1, UDP, 59).frame()));
    a.assert_explained("dropped a frame of 101 bytes; the next buffer holds 100");
    assert_eq!(a.bytes(INCOMING, 101), [0; 101]);
    a.function.receive(&Packet::to(1, UDP, 58).frame());
    assert_eq!(a.outcomes(), [(0, None)]);
}

#[test]
fn the_flag_for_start_padding_is_no_part_of_a_buffers_length() {
    let (mut a, frame) = (Interface::open(1), Packet::to(1, UDP, 100).frame());
    let list = [INCOMING, INCOMING + 200].map(|at| a.buffer(at, 100 | START_PADDING));
    a.write(RECEIVE_RINGS, list.as_flattened());
    assert!(a.takes(&frame));
    assert_eq!(a.bytes(INCOMING, 242), [&frame[..100], &[0; 100], &frame[100..]].concat());
}

#[test]
fn a_bad_buffer_fails_the_queue_which_flushes_later_ones_too_until_it_is_reset() {
    let (mut a, frame) = (Interface::open(1), Packet::to(1, UDP, 40).frame());
    let [bad, good] = [0, INCOMING].map(|at| a.buffer(at, 100));
    a.write(RECEIVE_RINGS, &bad);
    a.give_buffer(0);
    a.function.receive(&frame);
    assert_eq!(a.outcomes(), [(0, Some(Syndrome::LOCAL_PROT_ERR)), (1, FLUSHED)]);
    a.assert_explained("receive WQE 0 failed with LOCAL_PROT_ERR");
    a.give_buffer(0);
    assert!(!a.takes(&frame));
    a.function.tick(Duration::from_secs(1));
    assert_eq!(a.outcomes(), [(2, FLUSHED)]);

    a.move_rq(0, WqState::ERR, WqState::RST).unwrap();
    a.function.tick(Duration::from_secs(2));
    assert!(!a.takes(&frame) && a.function.next_deadline().is_none());
    a.write(RECEIVE_RINGS, &good);
    a.move_rq(0, WqState::RST, WqState::RDY).unwrap();
    a.function.receive(&frame);
    assert_eq!(a.outcomes(), [(0, None)]);
}

#[test]
fn a_record_that_overruns_the_ring_fails_the_queue() {
    let mut a = Interface::open(1);
    a.write(RECEIVE_RECORDS, &17u32.to_be_bytes());
    assert!(!a.takes(&Packet::to(1, UDP, 40).frame()));
    a.assert_explained("17 receives in a queue of 16");
    assert_eq!(a.states()[1], WqState::ERR);
}
