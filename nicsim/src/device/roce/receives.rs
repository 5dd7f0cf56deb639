//! A queue pair's receive WQEs: taking, filling, completing and flushing them.

use hwmodel::cqe::{Cqe, CqeOpcode, Syndrome};

use super::packet::Packet;
use super::qp::{QueuePair, Receives};
use super::responder::{RequestError, Responder};
use crate::device::{Nic, ReceiveError};

impl QueuePair {
    /// Takes a receive WQE, unless one is held already.
    #[inline(always)]
    pub(super) fn hold_receive(&mut self, nic: &mut Nic) -> Result<(), RequestError> {
        let Responder { held, list, .. } = &mut self.responder;
        if held.is_none() {
            let taken = match &mut self.receives {
                Receives::Own(ring) => ring.take(&nic.memory.iommu, list),
                Receives::Shared(srqn) => nic.take_shared_receive(*srqn, list),
                Receives::None => Err(ReceiveError::Empty),
            };
            *held = Some(taken.map_err(RequestError::Queue)?);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn fill_receive(&self, nic: &Nic, skip: u32, data: &[u8]) -> Result<(), RequestError> {
        nic.memory
            .scatter(self.responder.list_pd, &self.responder.list, skip.into(), data)
            .map_err(RequestError::Buffer)
    }

    /// Completes the held WQE with `cqe`, which describes the message.
    #[inline(always)]
    pub(super) fn complete_receive(&mut self, nic: &mut Nic, packet: Packet<'_>, mut cqe: Cqe) {
        if let Some(counter) = self.responder.held.take() {
            nic.complete(
                self.receive_cq,
                self.stamp(nic, *cqe.set_solicited(packet.bth().solicited()), counter),
            );
        }
    }

    pub(super) fn fail_held_receive(&mut self, nic: &mut Nic, syndrome: Syndrome) {
        if let Some(counter) = self.responder.held.take() {
            nic.complete(self.receive_cq, self.error_cqe(nic, CqeOpcode::RESP_ERR, counter, syndrome));
        }
    }

    /// Completes every receive that belongs to this queue pair with a flush error.
    pub(super) fn flush_receives(&mut self, nic: &mut Nic) {
        loop {
            self.fail_held_receive(nic, Syndrome::WR_FLUSH_ERR);
            let Receives::Own(ring) = &mut self.receives else { return };
            let Ok(counter) = ring.skip(&nic.memory.iommu) else { return };
            self.responder.held = Some(counter);
        }
    }
}
