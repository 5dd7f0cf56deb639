//! Commands for shared receive queues: receive memory pools (RMPs), and those of XRC with their domains.

use hwmodel::cmd::*;
use hwmodel::context::{RmpState, Rmpc};

use super::caps::{LOG_MAX_QUEUE, LOG_MAX_RECEIVE_WQE};
use super::error::{add, at_most, find, no_reserved_bits, refuse, remove, require};
use super::qp::LOG_STRIDE_UNIT;
use super::umem::{Placement, Queue};
use super::{DONE, Executor, Outcome};
use crate::device::{ReceiveRing, SharedContext, SharedReceiveQueue};

/// A shared receive WQE holds its link and at least one data segment.
const LOG_MIN_SHARED_WQE: u8 = 5;

impl Executor<'_> {
    /// Makes a queue of either kind. `context` builds its context from its number.
    fn add_srq(
        &mut self,
        place: &Placement,
        (pd, log_size, log_stride): (u32, u8, u8),
        context: impl FnOnce(u32) -> SharedContext,
    ) -> Outcome<u32> {
        require!(log_stride >= LOG_MIN_SHARED_WQE, "a WQE needs room for its link and a data segment");
        at_most("log_wq_stride", log_stride, LOG_MAX_RECEIVE_WQE)?;
        at_most("log_wq_sz", log_size, LOG_MAX_QUEUE)?;
        find(&mut self.nic.memory.pds, "PD", pd)?;
        let umems = &mut self.firmware.umems;
        let ring = umems.buffer(place, 1 << (log_size + log_stride))?;
        let ring = ReceiveRing::new(ring, umems.dbrec(place)?, log_size, log_stride);
        let srqn = add(&mut self.nic.srqs, "SRQ", |srqn| SharedReceiveQueue::new(ring, context(srqn)))?;
        umems.hold(Queue::Srq(srqn), place);
        self.nic.memory.pds.retain(pd);
        Ok(srqn)
    }

    fn remove_srq(&mut self, srqn: u32) -> Outcome {
        let srq = remove(&mut self.nic.srqs, "SRQ", srqn)?;
        self.firmware.umems.release(Queue::Srq(srqn));
        self.nic.memory.pds.release(srq.pd);
        DONE
    }

    /// An RMP's context, and its limit.
    pub(super) fn rmp(&mut self, rmpn: u32) -> Outcome<(Rmpc, &mut u16)> {
        match self.nic.srqs.get_mut(rmpn) {
            Some(SharedReceiveQueue { context: SharedContext::Rmp(context), limit, .. }) => {
                Ok((*context, limit))
            }
            _ => refuse!(Status::BAD_RES_ERR, "RMP {rmpn:#x} does not exist"),
        }
    }

    pub(super) fn create_rmp(&mut self, command: CreateRmpIn, pages: &[u8]) -> Outcome<CreateRmpOut> {
        let (context, wq) = (command.ctx(), command.ctx().wq());
        no_reserved_bits(&context, 0)?;
        no_reserved_bits(&wq, 0)?;
        require!(context.state() == RmpState::RDY, "a new RMP must be ready");
        require!(wq.wq_type() == 0, "only linked lists are offered");
        let (place, shape) = (Placement::of_wq(&wq, pages), (wq.pd(), wq.log_wq_sz(), wq.log_wq_stride()));
        Ok(*CreateRmpOut::new().set_rmpn(self.add_srq(&place, shape, |_| SharedContext::Rmp(context))?))
    }

    pub(super) fn modify_rmp(&mut self, command: ModifyRmpIn, _: &[u8]) -> Outcome {
        let (_, limit) = self.rmp(command.rmpn())?;
        require!(
            [command.rmp_state(), command.ctx().state()] == [RmpState::RDY; 2],
            "an RMP must stay ready"
        );
        if command.bitmask() & MODIFY_RMP_LWM != 0 {
            *limit = command.ctx().wq().lwm();
        }
        DONE
    }

    pub(super) fn query_rmp(&mut self, command: QueryRmpIn, _: &[u8]) -> Outcome<QueryRmpOut> {
        let (mut context, &mut limit) = self.rmp(command.rmpn())?;
        context.set_wq(*context.wq().set_lwm(limit));
        Ok(*QueryRmpOut::new().set_rmp_context(context))
    }

    pub(super) fn destroy_rmp(&mut self, command: DestroyRmpIn, _: &[u8]) -> Outcome {
        self.rmp(command.rmpn())?;
        self.remove_srq(command.rmpn())
    }

    pub(super) fn alloc_xrcd(&mut self, _: AllocXrcdIn, _: &[u8]) -> Outcome<AllocXrcdOut> {
        Ok(*AllocXrcdOut::new().set_xrcd(add(&mut self.firmware.xrcds, "XRC domain", drop)?))
    }

    pub(super) fn dealloc_xrcd(&mut self, command: DeallocXrcdIn, _: &[u8]) -> Outcome {
        remove(&mut self.firmware.xrcds, "XRC domain", command.xrcd()).and(DONE)
    }

    /// An XRC queue's context, and its limit.
    fn xrc_srq(&mut self, srqn: u32) -> Outcome<(XrcSrqc, &mut u16)> {
        match self.nic.srqs.get_mut(srqn) {
            Some(SharedReceiveQueue { context: SharedContext::Xrc(context, _), limit, .. }) => {
                Ok((*context, limit))
            }
            _ => refuse!(Status::BAD_RES_ERR, "XRC SRQ {srqn:#x} does not exist"),
        }
    }

    pub(super) fn create_xrc_srq(
        &mut self,
        command: CreateXrcSrqIn,
        pages: &[u8],
    ) -> Outcome<CreateXrcSrqOut> {
        let context = command.xrc_srq_context_entry();
        no_reserved_bits(&context, 0)?;
        require!(
            !command.xrc_srq_umem_valid() && !context.dbr_umem_valid(),
            "XRC queues in UMEMs are not offered"
        );
        find(&mut self.firmware.xrcds, "XRC domain", context.xrcd())?;
        find(&mut self.nic.cqs, "CQ", context.cqn())?;
        let indexed = self.firmware.caps.cqe_version() == 1 && !context.user_index_equal_xrc_srqn();
        let shape = (context.pd(), context.log_xrc_srq_size(), context.log_rq_stride() + LOG_STRIDE_UNIT);
        let srqn = self.add_srq(&Placement::of_xrc_srq(&context, pages), shape, |srqn| {
            SharedContext::Xrc(context, if indexed { context.user_index() } else { srqn })
        })?;
        self.firmware.xrcds.retain(context.xrcd());
        self.nic.cqs.retain(context.cqn());
        Ok(*CreateXrcSrqOut::new().set_xrc_srqn(srqn))
    }

    pub(super) fn arm_xrc_srq(&mut self, command: ArmXrcSrqIn, _: &[u8]) -> Outcome {
        *self.xrc_srq(command.xrc_srqn())?.1 = command.lwm();
        DONE
    }

    pub(super) fn query_xrc_srq(&mut self, command: QueryXrcSrqIn, _: &[u8]) -> Outcome<QueryXrcSrqOut> {
        let (mut context, &mut limit) = self.xrc_srq(command.xrc_srqn())?;
        Ok(*QueryXrcSrqOut::new().set_xrc_srq_context_entry(*context.set_lwm(limit)))
    }

    pub(super) fn destroy_xrc_srq(&mut self, command: DestroyXrcSrqIn, _: &[u8]) -> Outcome {
        let (context, _) = self.xrc_srq(command.xrc_srqn())?;
        self.remove_srq(command.xrc_srqn())?;
        self.firmware.xrcds.release(context.xrcd());
        self.nic.cqs.release(context.cqn());
        DONE
    }
}
