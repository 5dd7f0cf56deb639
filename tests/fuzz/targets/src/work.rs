//! Posts work of every kind to a [`Card`], and takes its completions.

use hwmodel::context::ServiceType;
use hwmodel::cqe::{Cqe, CqeOpcode};
use hwmodel::wqe::*;
use hwmodel::{Layout, Mac, Mkey, PAGE_SIZE, uar};

use crate::card::*;
use crate::input::Input;

const OPCODES: [SendOpcode; 8] = [
    SendOpcode::SEND,
    SendOpcode::SEND_IMM,
    SendOpcode::RDMA_WRITE,
    SendOpcode::RDMA_WRITE_IMM,
    SendOpcode::RDMA_READ,
    SendOpcode::ATOMIC_CS,
    SendOpcode::ATOMIC_FA,
    SendOpcode::NOP,
];

/// Whether a WQE is damaged before it is posted.
#[derive(Clone, Copy, PartialEq)]
pub enum Quality {
    Sound,
    Damaged,
}

impl<B: Bus> Card<B> {
    /// `len` bytes at an end of a key, or across its pages.
    fn place(&self, input: &mut Input, len: u32) -> (Mkey, u64) {
        match input.below(16) {
            0..5 => (self.data_key, DATA.start),
            5..10 => (self.data_key, DATA.end - u64::from(len)),
            10..15 => (self.data_key, DATA.start.next_multiple_of(PAGE_SIZE as u64) - 8),
            _ => (self.read_only_key, iova(READ_ONLY.start).0),
        }
    }

    fn segment(&self, input: &mut Input, len: u32) -> [u8; SEGMENT_BYTES] {
        let (key, address) = self.place(input, len);
        DataSegment::new().set_byte_count(len).set_lkey(key).set_addr(address).0
    }

    fn address_vector(&self, queue: usize) -> AddressVector {
        let mut vector = *AddressVector::new().set_qkey(QKEY).set_dqp(self.queues[queue].qpn);
        vector.set_rmac(Mac::from_ipv4(self.peer)).set_rlid(self.peer.to_bits() as u16);
        *vector.set_rgid(self.network.gid(self.peer))
    }

    /// What follows a send WQE's control segment.
    fn segments(&self, input: &mut Input, queue: usize, opcode: SendOpcode) -> Vec<u8> {
        let atomic = matches!(opcode, SendOpcode::ATOMIC_CS | SendOpcode::ATOMIC_FA);
        let datagram = SERVICES[queue] == ServiceType::UD;
        let len =
            if atomic { 8 } else { input.pick(&[8, 1, 100, 256, 257, 1000][..if datagram { 4 } else { 6 }]) };
        let mut wqe = Vec::new();
        if datagram {
            wqe.extend(self.address_vector(queue).0);
        } else if !matches!(opcode, SendOpcode::SEND | SendOpcode::SEND_IMM | SendOpcode::NOP) {
            let (key, address) = self.place(input, len);
            wqe.extend(RemoteSegment::new().set_rkey(key).set_raddr(address).0);
        }
        if atomic {
            wqe.extend(AtomicSegment::new().set_swap_add(1).0);
        }
        match input.below(3) {
            1 if len > 1 => wqe.extend([self.segment(input, 1), self.segment(input, len - 1)].as_flattened()),
            2 if len < 300 && !atomic && opcode != SendOpcode::RDMA_READ => {
                wqe.extend((len | INLINE_SEG).to_be_bytes());
                wqe.resize((wqe.len() + len as usize).next_multiple_of(SEGMENT_BYTES), 0x22);
            }
            _ => wqe.extend(self.segment(input, len)),
        }
        wqe
    }

    /// Posts a request, and mostly the receive that it needs.
    pub fn post(&mut self, input: &mut Input, quality: Quality) {
        let queue = input.below(SHARED);
        let opcode = input.pick(&OPCODES[..[8, 8, 4, 2][queue]]);
        let consumes = matches!(opcode, SendOpcode::SEND | SendOpcode::SEND_IMM | SendOpcode::RDMA_WRITE_IMM);
        if consumes && !input.one_in(8) {
            self.post_receive(input, queue, Quality::Sound);
        }
        let (Queue { qpn, sent, .. }, segments) = (self.queues[queue], self.segments(input, queue, opcode));
        let mut control = *ControlSegment::new().set_opcode(opcode).set_qpn(qpn).set_wqe_index(sent);
        control.set_fm_ce_se(input.pick(&[CTRL_CQ_UPDATE, 0, CTRL_CQ_UPDATE | CTRL_SOLICITED, CTRL_FENCE]));
        let mut wqe = [&control.set_ds((1 + segments.len() / SEGMENT_BYTES) as u8).0, &segments[..]].concat();
        if quality == Quality::Damaged {
            input.damage(&mut wqe);
        }
        let ring = RINGS + queue * PAGE_SIZE + if queue == 1 { 0 } else { RECEIVES * RECEIVE_BYTES };
        let sent = &mut self.queues[queue].sent;
        for block in wqe.chunks(BLOCK_BYTES) {
            self.memory.write(ring + usize::from(*sent) % SEND_BLOCKS * BLOCK_BYTES, block);
            *sent = sent.wrapping_add(1);
        }
        self.memory.write(RECORDS + queue * RECORD_BYTES + uar::RECORD_SEND, &u32::from(*sent).to_be_bytes());
        self.ring(uar::SEND_DOORBELL, &control.0[..8]);
    }

    pub fn post_receive(&mut self, input: &mut Input, queue: usize, quality: Quality) {
        let queue = if queue == 1 { SHARED } else { queue };
        let slot = usize::from(self.queues[queue].received) % RECEIVES;
        let link = NextSegment::new().set_next_wqe_index(slot as u16 + 1).0;
        let first = input.pick(&[1040, 7]);
        let (head, tail) = (self.segment(input, first), self.segment(input, 1040));
        let end = DataSegment::new().set_lkey(Mkey::TERMINATOR).0;
        let mut wqe = if queue == SHARED { [link, head, tail, end] } else { [head, tail, end, end] };
        if quality == Quality::Damaged {
            input.damage(wqe.as_flattened_mut());
        }
        self.memory.write(RINGS + queue * PAGE_SIZE + slot * RECEIVE_BYTES, wqe.as_flattened());
        let received = &mut self.queues[queue].received;
        *received = received.wrapping_add(1);
        self.memory.write(RECORDS + queue * RECORD_BYTES, &u32::from(*received).to_be_bytes());
    }

    /// Writes a register of the doorbell page.
    pub fn ring(&mut self, register: u64, value: &[u8]) {
        self.bus.bar_write(u64::from(self.uar) * PAGE_SIZE as u64 + register, value);
    }

    pub fn poll(&mut self) {
        for _ in 0..CQ_ENTRIES {
            let cqe =
                Cqe::from_prefix(&self.memory.read(CQ + self.polled % CQ_ENTRIES * Cqe::SIZE, Cqe::SIZE));
            if cqe.opcode() == CqeOpcode::INVALID || cqe.owner() != (self.polled & CQ_ENTRIES != 0) {
                break;
            }
            self.successes += usize::from(cqe.opcode().0 <= CqeOpcode::RESP_SEND_IMM.0);
            self.polled += 1;
        }
        self.memory.write(CQ_RECORD, &(self.polled as u32).to_be_bytes());
    }

    /// Damages the bytes at `at`, under the function's feet.
    pub fn scribble(&mut self, input: &mut Input, at: usize, len: usize) {
        let mut bytes = self.memory.read(at, len);
        input.damage(&mut bytes);
        self.memory.write(at, &bytes);
    }
}
