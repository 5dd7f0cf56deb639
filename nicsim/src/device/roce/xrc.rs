//! The target's side of XRC: each request names the shared receive queue that it is for.

use hwmodel::roce::XrcEth;

use super::packet::{Packet, take};
use super::qp::{QueuePair, Receives};
use super::responder::invalid;
use crate::device::{Nic, SharedContext, SharedReceiveQueue};

/// No protection domain has this number, so no key answers to it.
const NO_DOMAIN: u32 = 0;

impl QueuePair {
    /// Acts on the header that a request starts with, and returns the rest unless that refuses it.
    #[cold]
    pub(super) fn take_xrc_header<'a>(&mut self, nic: &mut Nic, packet: Packet<'a>) -> Option<&'a [u8]> {
        let mut body = packet.body();
        let srqn = take::<XrcEth>(&mut body).map_or(0, |header| header.srqn());
        if packet.bth().psn() != self.responder.expected {
            // A repeated read gets the keys of the queue that it names, and leaves a message under way alone.
            self.pd = self.find_srq(nic, srqn).map_or(NO_DOMAIN, |(srq, ..)| srq.pd);
        } else if let Err(why) = self.select_srq(nic, srqn) {
            self.refuse(nic, packet, invalid(why));
            return None;
        }
        Some(body)
    }

    /// A queue that this target may use, with its completion queue and what its completions carry.
    fn find_srq<'a>(
        &self,
        nic: &'a Nic,
        srqn: u32,
    ) -> Result<(&'a SharedReceiveQueue, u32, u32), &'static str> {
        if !self.context.no_sq() {
            return Err("only an XRC queue pair without a send queue takes requests");
        }
        let found = nic.srqs.get(srqn).and_then(|srq| match srq.context {
            SharedContext::Xrc(context, tag) if context.xrcd() == self.context.xrcd() => {
                Some((srq, context.cqn(), tag))
            }
            _ => None,
        });
        found.ok_or("it names no shared receive queue of this XRC domain")
    }

    /// Takes on a queue's receives, completion queue and protection domain.
    fn select_srq(&mut self, nic: &Nic, srqn: u32) -> Result<(), &'static str> {
        let (srq, cqn, tag) = self.find_srq(nic, srqn)?;
        self.pd = srq.pd;
        if self.responder.held {
            let same = matches!(self.receives, Receives::Shared(held) if held == srqn);
            return same.then_some(()).ok_or("it names another queue than the packet before it");
        }
        (self.responder.list_pd, self.receive_cq) = (srq.pd, nic.cqs.handle(cqn));
        self.identity.tag = tag;
        self.receives = Receives::Shared(srqn);
        Ok(())
    }
}
