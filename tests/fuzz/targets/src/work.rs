//! Posts work of every kind to a [`Card`].

use hwmodel::context::ServiceType;
use hwmodel::wqe::*;
use hwmodel::{Mac, Mkey, PAGE_SIZE, uar};

use crate::Reached;
use crate::card::*;
use crate::input::Input;

pub const OPCODES: [SendOpcode; 8] = [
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

/// A send WQE, but for where it goes.
pub struct Request {
    pub opcode: SendOpcode,
    pub immediate: u32,
    /// What follows the control segment.
    pub segments: Vec<u8>,
    pub aim: Reached,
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

    /// As [`place`](Self::place), or through a key that changes.
    fn remote_place(&self, input: &mut Input, len: u32) -> (Mkey, u64) {
        if let Some(paged) = self.paged.as_ref().filter(|_| input.any()) {
            return (self.paged_key, input.pick(&[paged.start, paged.end - u64::from(len)]));
        }
        match (input.below(8), &self.shown) {
            (2..7, Some(shown)) => (self.window, input.pick(&[shown.start, shown.end - u64::from(len)])),
            (7, _) => (self.changing_key, DATA.end - u64::from(len)),
            _ => self.place(input, len),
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

    pub fn transfer(&self, input: &mut Input, queue: usize, opcode: SendOpcode) -> Request {
        let atomic = matches!(opcode, SendOpcode::ATOMIC_CS | SendOpcode::ATOMIC_FA);
        let datagram = self.services[queue] == ServiceType::UD;
        let len =
            if atomic { 8 } else { input.pick(&[8, 1, 100, 256, 257, 1000][..if datagram { 4 } else { 6 }]) };
        let (mut wqe, mut aim) = (Vec::new(), Reached::empty());
        if self.services[queue] == ServiceType::XRC && opcode != SendOpcode::NOP {
            wqe.extend(XrcSegment::new().set_xrc_srqn(self.srqn).0);
            aim |= Reached::XRC;
        }
        if datagram {
            wqe.extend(self.address_vector(queue).0);
        } else if !matches!(
            opcode,
            SendOpcode::SEND | SendOpcode::SEND_IMM | SendOpcode::SEND_INVAL | SendOpcode::NOP
        ) {
            let (key, address) = self.remote_place(input, len);
            // Only a reliable request's success says that the responder let it through.
            aim.set(Reached::WINDOW_ACCESS, key == self.window && queue < 2);
            aim.set(Reached::PAGE_ACCESS, key == self.paged_key && queue < 2);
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
        Request { opcode, immediate: 0, segments: wqe, aim }
    }

    /// Posts any request that some queue pair can take.
    pub fn post(&mut self, input: &mut Input, quality: Quality) {
        // An XRC target sends nothing.
        let queue = input.below(SHARED).max(usize::from(self.services == XRC));
        if self.services[queue] == ServiceType::REG_UMR && input.any() {
            return self.register_pages(input, queue, quality);
        }
        let request = if self.services[queue] == ServiceType::REG_UMR || queue < 3 && input.one_in(3) {
            self.key_change(input, queue)
        } else {
            let opcode = input.pick(&OPCODES[..[8, 8, 4, 2][queue]]);
            self.transfer(input, queue, opcode)
        };
        let binds = request.aim.contains(Reached::WINDOW_BIND);
        self.submit(input, queue, request, quality);
        if binds && queue < 2 {
            let opcode = input.pick(&OPCODES[2..7]);
            let access = self.transfer(input, queue, opcode);
            self.submit(input, queue, access, Quality::Sound);
            if input.any() {
                let change = self.key_change(input, queue);
                self.submit(input, queue, change, Quality::Sound);
            }
        }
    }

    /// Posts a request, and mostly the receive that it needs.
    pub fn submit(&mut self, input: &mut Input, queue: usize, request: Request, quality: Quality) {
        let Request { opcode, immediate, segments, aim } = request;
        let consumers =
            [SendOpcode::SEND, SendOpcode::SEND_IMM, SendOpcode::SEND_INVAL, SendOpcode::RDMA_WRITE_IMM];
        if consumers.contains(&opcode) && !input.one_in(8) {
            self.post_receive(input, queue, Quality::Sound);
        }
        let Queue { qpn, sent, .. } = self.queues[queue];
        self.aims.insert((qpn, sent), if quality == Quality::Sound { aim } else { Reached::empty() });
        let mut control = *ControlSegment::new().set_opcode(opcode).set_qpn(qpn).set_wqe_index(sent);
        control.set_imm(immediate);
        control.set_fm_ce_se(input.pick(&[CTRL_CQ_UPDATE, 0, CTRL_CQ_UPDATE | CTRL_SOLICITED, CTRL_FENCE]));
        let mut wqe = [&control.set_ds((1 + segments.len() / SEGMENT_BYTES) as u8).0, &segments[..]].concat();
        if quality == Quality::Damaged {
            self.distrust(queue);
            input.damage(&mut wqe);
        }
        let ring = RINGS
            + queue * PAGE_SIZE
            + if self.has_own_receives(queue) { RECEIVES * RECEIVE_BYTES } else { 0 };
        let sent = &mut self.queues[queue].sent;
        for block in wqe.chunks(BLOCK_BYTES) {
            self.memory.write(ring + usize::from(*sent) % SEND_BLOCKS * BLOCK_BYTES, block);
            *sent = sent.wrapping_add(1);
        }
        self.memory.write(RECORDS + queue * RECORD_BYTES + uar::RECORD_SEND, &u32::from(*sent).to_be_bytes());
        self.ring(uar::SEND_DOORBELL, &control.0[..8]);
    }

    pub fn post_receive(&mut self, input: &mut Input, queue: usize, quality: Quality) {
        let queue = if self.has_own_receives(queue) { queue } else { SHARED };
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

    /// Damages the bytes at `at`, under the function's feet.
    pub fn scribble(&mut self, input: &mut Input, at: usize, len: usize) {
        let mut bytes = self.memory.read(at, len);
        input.damage(&mut bytes);
        self.memory.write(at, &bytes);
    }
}
