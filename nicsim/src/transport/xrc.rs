//! The target's side of XRC: each request names the shared receive queue that it is for.

use hwmodel::roce::XrcEth;

use super::packet::{Packet, take};
use super::qp::{QueuePair, Receives, Surroundings};
use super::responder::Refusal;
use crate::nic::{Nic, SharedContext};

impl QueuePair {
    #[cold]
    pub(super) fn take_xrc_request(&mut self, around: &mut Surroundings<'_>, mut packet: Packet<'_>) {
        around.nic.memory.iommu.serving = self.qpn;
        let srqn = take::<XrcEth>(&mut packet.body).map(|header| header.srqn());
        let fresh = packet.bth().psn() == self.responder.expected;
        // A duplicate is answered from the queue that it names, unless that would disturb a message under way.
        match self.turn_to(around.nic, srqn.unwrap_or_default()) {
            Err(why) if fresh => self.refuse(around, packet, Refusal::Invalid(why)),
            _ => self.take_request(around, packet),
        }
    }

    /// Takes on a queue's receives, completion queue and protection domain.
    fn turn_to(&mut self, nic: &Nic, srqn: u32) -> Result<(), &'static str> {
        if !self.context.no_sq() {
            return Err("only an XRC queue pair without a send queue takes requests");
        }
        let found = nic.srqs.get(srqn).and_then(|srq| match srq.context {
            SharedContext::Xrc(context, tag) if context.xrcd() == self.context.xrcd() => {
                Some((srq, context.cqn(), tag))
            }
            _ => None,
        });
        let (srq, cqn, tag) = found.ok_or("it names no shared receive queue of this XRC domain")?;
        if self.responder.held.is_some() {
            let same = matches!(self.receives, Receives::Shared(held) if held == srqn);
            return same.then_some(()).ok_or("it names another queue than the packet before it");
        }
        if self.responder.list.len() != srq.list_bytes() {
            self.responder.list = vec![0; srq.list_bytes()].into();
        }
        (self.pd, self.responder.list_pd, self.receive_cq, self.cqe_tag) = (srq.pd, srq.pd, cqn, tag);
        self.receives = Receives::Shared(srqn);
        Ok(())
    }
}
