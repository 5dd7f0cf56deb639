//! Ethernet's commands, WQEs, doorbell records and frames, and multicast datagrams. What is sent comes back.

mod objects;

use hwmodel::cmd::WqState;
use hwmodel::roce::{MULTICAST_LIDS, MULTICAST_QPN, PROTOCOL_TCP, PROTOCOL_UDP};
use hwmodel::wqe::{
    AddressVector, BLOCK_BYTES, CTRL_CQ_UPDATE, ControlSegment, DataSegment, EthernetSegment,
    INLINE_HEADERS_AT, INLINE_SEG, SEGMENT_BYTES, SendOpcode,
};
use hwmodel::{Gid, Mac, PAGE_SIZE, uar};
use nicsim::{FrameQueue, Function};

use crate::Reached;
use crate::card::{ADDRESS, Card, DATA, ETHERNET, Network, PLAIN, QKEY, Queue, RECORD_BYTES, WHOLE_PAGE};
use crate::input::Input;
use crate::memory::LeakDetector;
use crate::mirror::PEER;
use crate::work::{Quality, Request};

/// Of each ring.
const DEPTH: usize = PAGE_SIZE / BLOCK_BYTES;
const RECEIVE_BYTES: usize = 2 * SEGMENT_BYTES;
/// The datagram queue pair's place.
const UD: usize = 3;
const GROUP: Gid = Gid((0xffff_ef01_0203_u128).to_be_bytes());
const GROUP_MAC: [u8; 6] = [0x01, 0x00, 0x5e, 1, 2, 3];

fn record(queue: usize) -> usize {
    ETHERNET + queue * RECORD_BYTES
}

fn ring(queue: usize) -> usize {
    ETHERNET + (1 + queue) * PAGE_SIZE
}

struct Interface {
    card: Card<Function>,
    leaks: LeakDetector,
    /// The send queue, then two receive queues.
    queues: [Queue; 3],
    /// Those that made it, and some that change it.
    commands: Vec<Vec<u8>>,
    undoings: Vec<Vec<u8>>,
}

/// The headers and the payload of a TCP or UDP packet, whose lengths are right and whose checksums are not.
fn packet(input: &mut Input, near: Mac, far: Mac) -> [Vec<u8>; 2] {
    let mut headers = [input.pick(&[near.0, near.0, GROUP_MAC, far.0]), far.0].concat();
    for _ in 0..input.pick(&[0, 0, 1, 2, 3]) {
        headers.extend(input.pick(&[[0x81, 0x00, 0, 5], [0x88, 0xa8, 0, 6]]));
    }
    let (payload, options) = (vec![0x33; input.pick(&[100, 0, 1, 1401, 3000])], input.pick(&[0, 1, 5]));
    let protocol = input.pick(&[PROTOCOL_TCP, PROTOCOL_UDP]);
    let mut transport = vec![0, 9, 0, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0x50, 0x99, 0, 0, 0, 0, 0, 0];
    transport.truncate(if protocol == PROTOCOL_UDP { 8 } else { 20 });
    let rest = 8 * options + transport.len() + payload.len();
    if input.any() {
        let [high, low] = (rest as u16).to_be_bytes();
        headers.extend([0x86, 0xdd, 0x60, 0, 0, 0, high, low, if options > 0 { 0 } else { protocol }, 64]);
        headers.extend(1..=32);
        for left in (0..options).rev() {
            headers.extend([if left > 0 { 60 } else { protocol }, 0, 0, 0, 0, 0, 0, 0]);
        }
    } else {
        let [high, low] = (20 + rest as u16).to_be_bytes();
        headers.extend([
            0x08,
            0x00,
            0x45 + 2 * options as u8,
            0,
            high,
            low,
            0,
            1,
            0x40,
            0,
            64,
            protocol,
            0,
            0,
        ]);
        headers.extend(1..=8 + 8 * options as u8);
    }
    [[headers, transport].concat(), payload]
}

impl Interface {
    fn segment(&self, address: u64, len: usize) -> [u8; SEGMENT_BYTES] {
        DataSegment::new().set_lkey(self.card.data_key).set_addr(address).set_byte_count(len as u32).0
    }

    fn send(&mut self, input: &mut Input, quality: Quality) {
        let [mut headers, payload] = packet(input, Mac::from_ipv4(PEER), Mac::from_ipv4(ADDRESS));
        if quality == Quality::Damaged && input.any() {
            input.damage(&mut headers[12..]);
        }
        let opcode = input.pick(&[SendOpcode::SEND, SendOpcode::LSO, SendOpcode::SEND, SendOpcode::NOP]);
        let (mss, lso) = (input.pick(&[1400, 99, 536]), opcode == SendOpcode::LSO);
        let inline = if lso { headers.len() } else { input.pick(&[0, 18, headers.len()]) };
        let mut options = *EthernetSegment::new().set_l3_checksum(true).set_l4_checksum(true).set_mss(mss);
        options.set_inline_len(inline as u16).set_insert_vlan(inline == 0 && input.any());
        let mut segments = [&options.0[..INLINE_HEADERS_AT], &headers[..inline]].concat();
        let pad = |segments: &mut Vec<u8>| segments.resize(segments.len().next_multiple_of(SEGMENT_BYTES), 0);
        pad(&mut segments);
        let rest = [&headers[inline..], &payload].concat();
        if rest.is_empty() || rest.len() < 200 && input.any() {
            segments.extend([&(rest.len() as u32 | INLINE_SEG).to_be_bytes(), &rest[..]].concat());
            pad(&mut segments);
        } else {
            self.card.memory.write(WHOLE_PAGE, &rest);
            segments.extend(self.segment(DATA.start.next_multiple_of(PAGE_SIZE as u64), rest.len()));
        }

        let Queue { qpn, sent, .. } = &mut self.queues[0];
        if lso && quality == Quality::Sound && payload.len() > mss.into() {
            self.card.aims.insert((*qpn, *sent), Reached::SEGMENTATION);
        }
        let mut control = *ControlSegment::new().set_opcode(opcode).set_qpn(*qpn).set_wqe_index(*sent);
        control.set_ds((1 + segments.len() / SEGMENT_BYTES) as u8).set_fm_ce_se(CTRL_CQ_UPDATE);
        let mut wqe = [&control.0, &segments[..]].concat();
        if quality == Quality::Damaged && input.any() {
            input.damage(&mut wqe);
        }
        for block in wqe.chunks(BLOCK_BYTES) {
            self.card.memory.write(ring(0) + usize::from(*sent) % DEPTH * BLOCK_BYTES, block);
            *sent = sent.wrapping_add(1);
        }
        self.card.memory.write(record(0) + uar::RECORD_SEND, &u32::from(*sent).to_be_bytes());
        self.card.ring(uar::SEND_DOORBELL, &control.0[..8]);
    }

    /// Gives each receive queue a buffer at each end of the key.
    fn give_buffers(&mut self, input: &mut Input, quality: Quality) {
        for queue in 1..self.queues.len() {
            let tail = input.pick(&[3500, 100]);
            let mut wqe = [self.segment(DATA.start, 15), self.segment(DATA.end - tail as u64, tail)];
            if quality == Quality::Damaged {
                input.damage(wqe.as_flattened_mut());
            }
            let received = &mut self.queues[queue].received;
            self.card
                .memory
                .write(ring(queue) + usize::from(*received) % DEPTH * RECEIVE_BYTES, wqe.as_flattened());
            *received = received.wrapping_add(1);
            self.card.memory.write(record(queue), &u32::from(*received).to_be_bytes());
        }
    }

    fn receive(&mut self, input: &mut Input) {
        let [mut headers, payload] = packet(input, Mac::from_ipv4(ADDRESS), Mac::from_ipv4(PEER));
        if input.any() {
            input.damage(&mut headers[12..]);
        }
        let (cut, mut frame) = (input.below(4 * headers.len()), [&headers[..], &payload].concat());
        if cut < headers.len() {
            frame.truncate(cut);
        }
        self.card.bus.receive(&frame);
    }

    fn send_to_group(&mut self, input: &mut Input, quality: Quality) {
        let mut vector = *AddressVector::new().set_qkey(QKEY).set_dqp(MULTICAST_QPN).set_rgid(GROUP);
        vector.set_rmac(Mac(GROUP_MAC)).set_rlid(MULTICAST_LIDS).set_grh(true);
        let segments = [&vector.0[..], &self.segment(DATA.start, 8)].concat();
        let request = Request { opcode: SendOpcode::SEND, immediate: 0, segments, aim: Reached::empty() };
        self.card.submit(input, UD, request, quality);
    }

    fn converse(&mut self) {
        let mut wire = FrameQueue::default();
        self.card.bus.transmit(&mut wire);
        while let Some(mut frame) = wire.pop() {
            self.leaks.check(&frame);
            if frame[0] & 1 == 0 {
                frame[..12].rotate_left(6);
            }
            self.card.poll();
            self.card.bus.receive(&frame);
        }
        self.card.poll();
    }

    fn restart(&mut self, queue: usize) {
        self.attempt(&self.moving(queue, WqState::RDY, WqState::RST));
        self.queues[queue] = Queue { qpn: self.queues[queue].qpn, ..Queue::default() };
        self.card.memory.write(record(queue), &[0; RECORD_BYTES]);
        self.attempt(&self.moving(queue, WqState::RST, WqState::RDY));
    }
}

pub fn run(input: &mut Input) -> Reached {
    let leaks = LeakDetector::new(input);
    let network = if input.one_in(16) { Network::InfiniBand } else { Network::Ipv4 };
    let card = Card::on(network, PLAIN);
    let objects = card.bus.resource_counts().objects;
    let mut this = Interface { card, leaks, queues: Default::default(), commands: vec![], undoings: vec![] };
    this.join_group();
    if network != Network::InfiniBand {
        this.create(input);
    }
    while let Some(step) = input.step(20) {
        let quality = if input.one_in(3) { Quality::Damaged } else { Quality::Sound };
        match step {
            0..4 => this.send(input, quality),
            4..8 => this.receive(input),
            8..12 => this.issue(input),
            12..15 => this.give_buffers(input, quality),
            15 => this.send_to_group(input, quality),
            16 => {
                let (queue, block) = (input.below(3), input.below(8) * BLOCK_BYTES);
                let (at, len) =
                    input.pick(&[(ring(queue) + block, BLOCK_BYTES), (record(queue), RECORD_BYTES)]);
                this.card.scribble(input, at, len);
            }
            17 => this.card.wait(),
            18 => this.restart(input.below(3)),
            _ => this.card.reconnect(UD),
        }
        if !input.one_in(4) {
            this.converse();
        }
    }
    this.converse();
    // Every datagram that is sent here is for the group.
    this.card.reached.set(Reached::MULTICAST, this.card.bus.stats().counter("received_frames") > Some(0));
    this.card.check_guards();
    this.destroy();
    assert_eq!(this.card.bus.resource_counts().objects, objects, "an object cannot be destroyed");
    this.card.reached
}
