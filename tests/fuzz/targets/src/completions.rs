//! A [`Card`]'s completion queue: taking from it, and resizing it.

use hwmodel::cmd::{CommandOut, MODIFY_CQ_RESIZE, ModifyCqIn, Status};
use hwmodel::cmdq::INLINE_BYTES;
use hwmodel::context::{CQE_STRIDE_128, Cqc};
use hwmodel::cqe::{Cqe, CqeOpcode, FrameCqe};
use hwmodel::{Layout, PAGE_SIZE};

use crate::Reached;
use crate::card::{Bus, CQ, CQ_ENTRIES, CQ_RECORD, Card, RESIZED_CQS, encode};
use crate::input::Input;

#[derive(Clone, Copy)]
pub struct Ring {
    start: usize,
    entries: usize,
    stride: usize,
}

pub struct Completions {
    ring: Ring,
    /// Where they go on after the entry that marks a resize.
    next: Option<Ring>,
    polled: usize,
    /// Receives without an error.
    pub received: usize,
}

impl Default for Completions {
    fn default() -> Self {
        let ring = Ring { start: CQ, entries: CQ_ENTRIES, stride: Cqe::SIZE };
        Self { ring, next: None, polled: 0, received: 0 }
    }
}

impl<B: Bus> Card<B> {
    pub fn poll(&mut self) {
        for _ in 0..self.completions.ring.entries {
            let Completions { ring, next, polled, received } = &mut self.completions;
            let end = ring.start + (*polled % ring.entries + 1) * ring.stride;
            let cqe = Cqe::from_prefix(&self.memory.read(end - Cqe::SIZE, Cqe::SIZE));
            if cqe.opcode() == CqeOpcode::INVALID || cqe.owner() != (*polled & ring.entries != 0) {
                break;
            }
            *polled += 1;
            if cqe.opcode() == CqeOpcode::RESIZE_CQ {
                *ring = next.take().unwrap_or(*ring);
            } else if cqe.opcode().0 <= CqeOpcode::RESP_SEND_INV.0 {
                self.reached |=
                    if ring.start == CQ { Reached::WORK } else { Reached::WORK | Reached::RESIZE };
                if cqe.opcode() == CqeOpcode::REQ {
                    self.reached.extend(self.aims.remove(&(cqe.qpn(), cqe.wqe_counter())));
                } else {
                    *received += 1;
                    self.reached.extend((FrameCqe(cqe.0).rss_hash() != 0).then_some(Reached::RSS));
                }
            }
        }
        self.memory.write(CQ_RECORD, &(self.completions.polled as u32).to_be_bytes());
    }

    /// The command that moves the queue to the ring that is not in use.
    pub fn resizing(&self, input: &mut Input) -> (Vec<u8>, Ring) {
        let place = RESIZED_CQS[usize::from(self.completions.ring.start == RESIZED_CQS[0].start)].clone();
        let (entries, wide): (usize, bool) = (input.pick(&[128, 64, 32, 2]), input.any());
        let ring = Ring { start: place.start, entries, stride: Cqe::SIZE << u8::from(wide) };
        let mut context = *Cqc::new().set_log_cq_size(entries.ilog2() as u8);
        if wide {
            context.set_cqe_sz(CQE_STRIDE_128);
        }
        let command =
            *ModifyCqIn::new().set_op_mod(MODIFY_CQ_RESIZE).set_cqn(self.cqn).set_cq_context(context);
        let pages: Vec<_> = (ring.start..ring.start + entries * ring.stride).step_by(PAGE_SIZE).collect();
        (encode(&command, &pages), ring)
    }

    /// Resizes the queue, with whatever is unread in it.
    pub fn resize(&mut self, input: &mut Input) {
        if self.completions.next.is_some() {
            self.poll();
        }
        let (command, ring) = self.resizing(input);
        self.memory.fill(ring.start..ring.start + ring.entries * ring.stride, 0xff);
        if CommandOut(self.execute(&command, INLINE_BYTES, |_| ()).output_inline()).status() == Status::OK {
            self.completions.next = Some(ring);
        }
    }
}
