//! Send queues: their offloads, their errors, and their share of the port.

use hwmodel::cmd::{DestroySqIn, WqState};
use hwmodel::context::ServiceType;
use hwmodel::cqe::Syndrome;
use hwmodel::wqe::{ControlSegment, DataSegment, INLINE_SEG, SendOpcode};
use hwmodel::{Mac, Mkey};
use nicsim::{FrameQueue, Port, Presence};

use super::interface::*;
use super::packet::*;
use crate::dialogues::sent;
use crate::multicast::vector_to;

const BOTH: u8 = IP_CHECKSUM | TRANSPORT_CHECKSUM;
const JUNK: Option<u16> = Some(0xbad1);
const FLUSHED: Option<Syndrome> = Some(Syndrome::WR_FLUSH_ERR);

#[test]
fn each_checksum_is_filled_in_only_if_asked_for_and_a_short_frame_is_padded() {
    let mut a = Interface::open(1);
    for packet in [0, 1, 700, 701].into_iter().flat_map(|len| Packet::kinds(2, len)) {
        for (flags, ip, transport) in
            [(BOTH, None, None), (IP_CHECKSUM, None, JUNK), (TRANSPORT_CHECKSUM, JUNK, None), (0, JUNK, JUNK)]
        {
            a.post_bytes(
                SendOpcode::SEND,
                ethernet_segment(flags, 0, &[]),
                &packet.with_checksums(JUNK, JUNK),
            );
            assert_eq!(sent(&mut a), [padded(packet.with_checksums(ip, transport))], "{flags:#x} {packet:?}");
            assert_eq!(a.outcomes(), [(a.posted - 1, None)]);
        }
    }
}

#[test]
fn a_udp_checksum_of_zero_is_sent_as_ones() {
    let (mut a, mut packet) = (Interface::open(1), Packet { payload: vec![0; 30], ..Packet::to(2, UDP, 0) });
    let check = packet.frame()[40..42].to_vec();
    packet.payload[..2].copy_from_slice(&check);
    assert_eq!(packet.frame()[40..42], [0, 0]);
    a.post_bytes(SendOpcode::SEND, ethernet_segment(BOTH, 0, &[]), &packet.with_checksums(JUNK, JUNK));
    assert_eq!(sent(&mut a), [packet.with_checksums(None, Some(0xffff))]);
}

#[test]
fn segments_count_up_and_only_the_first_and_the_last_keep_their_flags() {
    let mut a = Interface::open(1);
    for (len, mss, tag) in [(1001, 333, None), (999, 333, Some((CUSTOMER, 5))), (7, 1400, None)] {
        for packet in Packet::kinds(2, len) {
            let whole = Packet { flags: ACK | CWR | PSH | FIN, tag, ..packet };
            let (bytes, count) = (whole.with_checksums(JUNK, JUNK), len.div_ceil(mss));
            let (headers, payload) = bytes.split_at(bytes.len() - len);
            let index = a.posted;
            a.post_bytes(SendOpcode::LSO, ethernet_segment(BOTH, mss as u16, headers), payload);
            let segment = |(at, payload): (usize, &[u8])| Packet {
                id: [0xfffe, 0xffff, 0, 1][at],
                sequence: [0xffff_ff00, 77, 410, 743][at],
                flags: ACK | if at == 0 { CWR } else { 0 } | if at == count - 1 { PSH | FIN } else { 0 },
                payload: payload.into(),
                ..whole.clone()
            };
            let expected = payload.chunks(mss).enumerate().map(segment).map(|packet| padded(packet.frame()));
            assert_eq!(sent(&mut a), expected.collect::<Vec<_>>(), "{whole:?}");
            assert_eq!(a.outcomes(), [(index, None)]);
        }
    }
}

#[test]
fn a_tag_of_either_kind_goes_after_the_addresses() {
    let (mut a, packet) = (Interface::open(1), Packet::to(2, TCP, 33));
    for (kind, service) in [(CUSTOMER, 0), (SERVICE, 1)] {
        let segment = [&ethernet_segment(BOTH, 0, &[])[..12], &[0x80, service, 0xa1, 0x23]].concat();
        a.post_bytes(SendOpcode::SEND, segment, &packet.with_checksums(JUNK, JUNK));
        assert_eq!(sent(&mut a), [Packet { tag: Some((kind, 0xa123)), ..packet.clone() }.frame()]);
    }
}

#[test]
fn headers_inline_data_and_buffers_join_in_order_and_only_a_signalled_wqe_completes() {
    let (mut a, frame) = (Interface::open(1), Packet::to(2, UDP, 50).frame());
    let inline = [&(INLINE_SEG | 13).to_be_bytes(), &frame[18..31], &[0xee; 15]].concat();
    let segments = [ethernet_segment(0, 0, &frame[..18]), inline, a.data(&frame[31..])].concat();
    a.submit(&segments, |control| control.set_fm_ce_se(0));
    a.submit(&[], |control| control.set_opcode(SendOpcode::NOP));
    assert_eq!(sent(&mut a), [frame]);
    let [cqe] = a.poll()[..] else { panic!("only the NOP is signalled") };
    assert_eq!((cqe.wqe_counter(), cqe.srqn_uidx(), cqe.qpn().0), (2, SQ_USER_INDEX, a.sqn));
}

#[test]
fn a_bad_wqe_fails_its_queue_and_flushes_the_next() {
    type Change = fn(&mut ControlSegment) -> &mut ControlSegment;
    let (same, lso): (Change, Change) = (|control| control, |control| control.set_opcode(SendOpcode::LSO));
    let frame = Packet::to(2, TCP, 8).frame();
    let (whole, empty) = (ethernet_segment(0, 0, &frame), ethernet_segment(0, 0, &[]));
    let data =
        |count, key| [&empty[..], &DataSegment::new().set_byte_count(count).set_lkey(Mkey(key)).0].concat();
    let (operation, length) = (Syndrome::LOCAL_QP_OP_ERR, Syndrome::LOCAL_LENGTH_ERR);
    let cases: [(Change, Vec<u8>, Syndrome, &str); 12] = [
        (|control| control.set_wqe_index(5), whole.clone(), operation, "another index"),
        (
            |control| control.set_opcode(SendOpcode::RDMA_WRITE),
            whole.clone(),
            operation,
            "only NOP, SEND and LSO",
        ),
        (|control| control.set_opmod(1), whole.clone(), operation, "no modifier"),
        (same, Vec::new(), operation, "longer than the WQE"),
        (same, whole[..48].into(), operation, "inline headers are longer than the WQE"),
        (same, data(INLINE_SEG | 13, 0), operation, "inline data is longer than the WQE"),
        (same, ethernet_segment(0, 0, &frame[..13]), length, "13 bytes do not hold an Ethernet header"),
        (same, data((1 << 18) + 1, 7), length, "more than the limit of 262144"),
        (same, data(60, 7), Syndrome::LOCAL_PROT_ERR, "key"),
        (lso, ethernet_segment(0, 100, &frame[..55]), operation, "exactly its headers"),
        (lso, ethernet_segment(0, 100, &frame[..53]), operation, "exactly its headers"),
        (lso, ethernet_segment(0, 0, &frame[..54]), operation, "needs an MSS"),
    ];
    for (change, segments, syndrome, words) in cases {
        let mut a = Interface::open(1);
        a.submit(&segments, change);
        let next = a.posted;
        assert!(a.send(&frame).is_empty(), "{words}");
        assert_eq!(a.outcomes(), [(0, Some(syndrome)), (next, FLUSHED)], "{words}");
        a.assert_explained(words);
        assert_eq!(a.states()[0], WqState::ERR);
    }
}

#[test]
fn a_queue_with_no_tis_takes_only_nops() {
    let mut a = Interface::open(1);
    a.open_sq(*a.sq_context().set_tis_lst_sz(0));
    a.submit(&[], |control| control.set_opcode(SendOpcode::NOP));
    assert!(a.send(&Packet::to(2, UDP, 50).frame()).is_empty());
    assert_eq!(a.outcomes(), [(0, None), (1, Some(Syndrome::LOCAL_QP_OP_ERR))]);
    a.assert_explained("no TIS to send through");
}

#[test]
fn a_record_that_overruns_the_ring_or_cuts_a_wqe_fails_the_queue() {
    let mut a = Interface::open(1);
    a.posted = 17;
    a.ring_sq();
    a.assert_explained("17 send blocks in a queue of 16");
    assert_eq!((a.states()[0], a.outcomes()), (WqState::ERR, vec![]));

    let mut a = Interface::open(1);
    a.submit(&[], |control| control.set_ds(5));
    assert_eq!((sent(&mut a), a.outcomes()), (vec![], vec![(0, Some(Syndrome::LOCAL_QP_OP_ERR))]));
    a.assert_explained("past the doorbell record");
}

#[test]
fn a_queue_that_is_stopped_flushes_and_one_that_is_reset_starts_again() {
    let (mut a, frame) = (Interface::open(1), Packet::to(2, UDP, 50).frame());
    a.submit(&ethernet_segment(0, 0, &frame), |control| control.set_fm_ce_se(0));
    a.move_sq(WqState::RDY, WqState::ERR).unwrap();
    assert_eq!((a.send(&frame), a.outcomes()), (vec![], vec![(0, FLUSHED), (2, FLUSHED)]));
    a.move_sq(WqState::ERR, WqState::RST).unwrap();
    a.ring_sq();
    a.assert_explained("a doorbell in state RST is ignored");
    a.move_sq(WqState::RST, WqState::RDY).unwrap();
    a.posted = 0;
    assert_eq!((a.send(&frame), a.outcomes()), (vec![frame], vec![(0, None)]));
}

#[test]
fn a_completion_queue_that_overruns_fails_its_queues() {
    let mut a = Interface::open(1);
    for _ in 0..65 {
        a.submit(&[], |control| control.set_opcode(SendOpcode::NOP));
        sent(&mut a);
    }
    sent(&mut a);
    a.assert_explained("has failed");
    assert_eq!(a.states(), [WqState::ERR; 2]);
}

#[test]
fn one_call_does_a_bounded_amount_of_work_and_nops_count() {
    let mut a = Interface::open(1);
    (0..5).for_each(|_| a.submit(&[], |control| control.set_opcode(SendOpcode::NOP)));
    let bytes = Packet::to(2, UDP, 1000).frame();
    a.post_bytes(SendOpcode::LSO, ethernet_segment(0, 1, &bytes[..42]), &bytes[42..]);
    assert_eq!(sent(&mut a).len(), 64 - 5);
}

/// A port that has room for so many frames for function 2, and any number for the others.
struct Narrow {
    room: usize,
    peer: Presence,
    wire: FrameQueue,
}

impl Narrow {
    fn full(peer: Presence) -> Self {
        Self { room: 0, peer, wire: FrameQueue::default() }
    }

    /// The lengths of the frames that a function sends when there is this much room.
    fn pass(&mut self, interface: &mut Interface, room: usize) -> Vec<usize> {
        self.room = room;
        interface.function.transmit(self);
        std::iter::from_fn(|| self.wire.pop()).map(|frame| frame.len()).collect()
    }
}

impl Port for Narrow {
    fn reserve(&mut self, to: Mac, len: usize) -> Option<&mut [u8]> {
        self.room = self.room.checked_sub((to.0 == mac(2)).into())?;
        self.wire.reserve(to, len)
    }

    fn send(&mut self) {
        self.wire.send();
    }

    fn enqueue(&mut self, frame: &[u8]) {
        self.wire.enqueue(frame);
    }

    fn receive(&mut self, _: usize, _: &mut dyn FnMut(&[u8])) -> usize {
        0
    }

    fn presence(&mut self, _: Mac) -> Presence {
        self.peer
    }
}

const DATAGRAM: usize = 70;
const SEGMENT: usize = 142;

/// Its queue pair has four datagrams for function 2, and after that its send queue has four segments.
fn blocked(port: &mut Narrow) -> Interface {
    let mut a = Interface::open(1);
    enable_roce(&mut a, 1, 0);
    a.remake(|qp| qp.set_st(ServiceType::UD));
    a.connect(0, Default::default());
    let wqe = [vector_to(2).0.as_chunks().0, &[a.segment(0, 8)]].concat();
    (0..4).for_each(|_| a.enqueue(SendOpcode::SEND, &wqe, |control| control));
    let bytes = Packet::to(2, UDP, 400).frame();
    a.post_bytes(SendOpcode::LSO, ethernet_segment(BOTH, 100, &bytes[..42]), &bytes[42..]);
    assert_eq!((port.pass(&mut a, 0), a.outcomes()), (vec![], vec![]));
    a
}

#[test]
fn a_send_queue_and_a_queue_pair_take_turns_at_a_full_port_and_lose_nothing() {
    let mut port = Narrow::full(Presence::Running);
    let mut a = blocked(&mut port);
    let lengths: Vec<_> = (0..7).flat_map(|_| port.pass(&mut a, 1)).collect();
    assert_eq!((&lengths[..], a.outcomes()), (&[DATAGRAM, SEGMENT].repeat(4)[..7], vec![]));
    assert_eq!((port.pass(&mut a, 9), a.outcomes()), (vec![SEGMENT], vec![(0, None)]));
    assert!(!a.function.has_output());
}

#[test]
fn a_send_queue_does_not_wait_for_a_peer_that_is_stopped() {
    let mut port = Narrow::full(Presence::Stopped);
    let mut a = blocked(&mut port);
    let segments = port.pass(&mut a, 0).into_iter().filter(|&len| len == SEGMENT);
    assert_eq!((segments.count(), a.outcomes()), (4, vec![(0, None)]));
}

#[test]
fn a_blocked_queue_that_is_reset_does_not_stay_in_line() {
    let mut port = Narrow::full(Presence::Running);
    let mut a = blocked(&mut port);
    a.move_sq(WqState::RDY, WqState::RST).unwrap();
    a.move_sq(WqState::RST, WqState::RDY).unwrap();
    a.posted = 0;
    a.post_bytes(SendOpcode::SEND, ethernet_segment(0, 0, &[]), &Packet::to(3, UDP, 58).frame());
    assert_eq!(port.pass(&mut a, 0), [100]);
    assert_eq!(port.pass(&mut a, 9), [DATAGRAM; 4]);
    assert!(!a.function.has_output());
}

#[test]
fn a_blocked_queue_can_be_destroyed() {
    let mut port = Narrow::full(Presence::Running);
    let mut a = blocked(&mut port);
    a.must(|a| *DestroySqIn::new().set_sqn(a.sqn));
    assert_eq!((port.pass(&mut a, 9), a.outcomes()), (vec![DATAGRAM; 4], vec![]));
    assert!(!a.function.has_output());
    a.ring_sq();
    a.assert_explained("nor such an SQ");
}
