//! Commands for Ethernet's queues, and for the domains, interfaces and tables that join them to the port.

use hwmodel::cmd::*;
use hwmodel::context::Wq;
use hwmodel::wqe::BLOCK_BYTES;

use super::caps::{LOG_MAX_QUEUE, LOG_MAX_RECEIVE_WQE, LOG_MAX_RQT_SIZE};
use super::error::{add, at_most, find, no_reserved_bits, refuse, remove, require};
use super::qp::LOG_STRIDE_UNIT;
use super::umem::{Placement, Queue};
use super::{DONE, Executor, Outcome};
use crate::device::ReceiveRing;
use crate::device::dma::DmaRegion;
use crate::device::ethernet::{Ethernet, QueueTable, ReceiveQueue, SendQueue};
use crate::device::queues::SendRing;

const DOMAIN: &str = "transport domain";
/// Linux gives this, which no domain has, to a receive queue that will never have a buffer.
const NO_PD: u32 = 0;

impl Executor<'_> {
    /// For a command that makes an object. Those that name one need no check, since InfiniBand has none.
    pub(super) fn ethernet(&mut self) -> Outcome<&mut Ethernet> {
        self.ethernet_port()?;
        Ok(&mut self.engine.ethernet)
    }

    pub(super) fn alloc_transport_domain(
        &mut self,
        _: AllocTransportDomainIn,
        _: &[u8],
    ) -> Outcome<AllocTransportDomainOut> {
        let domain = add(&mut self.ethernet()?.domains, DOMAIN, drop)?;
        Ok(*AllocTransportDomainOut::new().set_transport_domain(domain))
    }

    pub(super) fn dealloc_transport_domain(
        &mut self,
        command: DeallocTransportDomainIn,
        _: &[u8],
    ) -> Outcome {
        remove(&mut self.engine.ethernet.domains, DOMAIN, command.transport_domain()).and(DONE)
    }

    pub(super) fn create_tis(&mut self, command: CreateTisIn, _: &[u8]) -> Outcome<CreateTisOut> {
        let (context, Ethernet { domains, tises, .. }) = (command.ctx(), self.ethernet()?);
        no_reserved_bits(&context, 0)?;
        find(domains, DOMAIN, context.transport_domain())?;
        let tisn = add(tises, "TIS", |_| context)?;
        domains.retain(context.transport_domain());
        Ok(*CreateTisOut::new().set_tisn(tisn))
    }

    pub(super) fn modify_tis(&mut self, command: ModifyTisIn, _: &[u8]) -> Outcome {
        let tis = find(&mut self.engine.ethernet.tises, "TIS", command.tisn())?;
        if command.prio() {
            tis.set_prio(command.ctx().prio());
        }
        DONE
    }

    pub(super) fn destroy_tis(&mut self, command: DestroyTisIn, _: &[u8]) -> Outcome {
        let Ethernet { domains, tises, .. } = &mut self.engine.ethernet;
        domains.release(remove(tises, "TIS", command.tisn())?.transport_domain());
        DONE
    }

    pub(super) fn create_tir(&mut self, command: CreateTirIn, _: &[u8]) -> Outcome<CreateTirOut> {
        let (context, Ethernet { domains, rqs, rqts, tirs, .. }) = (command.ctx(), self.ethernet()?);
        check_tir(&context)?;
        find(domains, DOMAIN, context.transport_domain())?;
        match context.disp_type() {
            Dispatch::DIRECT => find(rqs, "RQ", context.inline_rqn()).map(drop)?,
            Dispatch::INDIRECT => find(rqts, "RQT", context.indirect_table()).map(drop)?,
            other => refuse!(Status::BAD_PARAM_ERR, "there is no disp_type {other}"),
        }
        let tirn = add(tirs, "TIR", |_| context)?;
        domains.retain(context.transport_domain());
        match context.disp_type() {
            Dispatch::DIRECT => rqs.retain(context.inline_rqn()),
            _ => rqts.retain(context.indirect_table()),
        }
        Ok(*CreateTirOut::new().set_tirn(tirn))
    }

    pub(super) fn modify_tir(&mut self, command: ModifyTirIn, _: &[u8]) -> Outcome {
        let (given, tir) = (command.ctx(), find(&mut self.engine.ethernet.tirs, "TIR", command.tirn())?);
        check_tir(&given)?;
        if command.self_lb_en() {
            tir.set_self_lb_block(given.self_lb_block());
        }
        if command.hash() {
            tir.set_rx_hash_fn(given.rx_hash_fn()).set_rx_hash_symmetric(given.rx_hash_symmetric());
            tir.set_rx_hash_toeplitz_key(given.rx_hash_toeplitz_key());
            tir.set_rx_hash_field_selector_outer(given.rx_hash_field_selector_outer());
        }
        DONE
    }

    pub(super) fn destroy_tir(&mut self, command: DestroyTirIn, _: &[u8]) -> Outcome {
        let Ethernet { domains, rqs, rqts, tirs, .. } = &mut self.engine.ethernet;
        let context = remove(tirs, "TIR", command.tirn())?;
        domains.release(context.transport_domain());
        match context.disp_type() {
            Dispatch::DIRECT => rqs.release(context.inline_rqn()),
            _ => rqts.release(context.indirect_table()),
        }
        DONE
    }

    /// The queues that follow an RQT's context.
    fn listed_rqs(&mut self, context: &Rqtc, max_size: u16, list: &[u8]) -> Outcome<Vec<u32>> {
        no_reserved_bits(context, 0)?;
        let size = context.rqt_actual_size();
        require!(
            size.is_power_of_two() && size <= max_size,
            "rqt_actual_size is {size}, and must be a power of two up to {max_size}"
        );
        let Some(entries) = list.as_chunks().0.get(..size.into()) else {
            refuse!(Status::BAD_INP_LEN_ERR, "rqt_actual_size is {size}, and {} bytes follow", list.len());
        };
        let rqs = &mut self.ethernet()?.rqs;
        entries
            .iter()
            .map(|&entry| u32::from_be_bytes(entry))
            .map(|rqn| find(rqs, "RQ", rqn).and(Ok(rqn)))
            .collect()
    }

    pub(super) fn create_rqt(&mut self, command: CreateRqtIn, list: &[u8]) -> Outcome<CreateRqtOut> {
        let max_size = command.rqt_context().rqt_max_size();
        require!(max_size <= 1 << LOG_MAX_RQT_SIZE, "an RQT can have {} entries", 1 << LOG_MAX_RQT_SIZE);
        let rqns = self.listed_rqs(&command.rqt_context(), max_size, list)?;
        let Ethernet { rqs, rqts, .. } = &mut self.engine.ethernet;
        let rqtn = add(rqts, "RQT", |_| QueueTable { rqns: rqns.clone(), max_size })?;
        rqns.into_iter().for_each(|rqn| rqs.retain(rqn));
        Ok(*CreateRqtOut::new().set_rqtn(rqtn))
    }

    pub(super) fn modify_rqt(&mut self, command: ModifyRqtIn, list: &[u8]) -> Outcome {
        let max_size = find(&mut self.engine.ethernet.rqts, "RQT", command.rqtn())?.max_size;
        if command.rqn_list() {
            let rqns = self.listed_rqs(&command.ctx(), max_size, list)?;
            let Ethernet { rqs, rqts, .. } = &mut self.engine.ethernet;
            rqns.iter().for_each(|&rqn| rqs.retain(rqn));
            let before = std::mem::replace(&mut find(rqts, "RQT", command.rqtn())?.rqns, rqns);
            before.into_iter().for_each(|rqn| rqs.release(rqn));
        }
        DONE
    }

    pub(super) fn destroy_rqt(&mut self, command: DestroyRqtIn, _: &[u8]) -> Outcome {
        let Ethernet { rqs, rqts, .. } = &mut self.engine.ethernet;
        remove(rqts, "RQT", command.rqtn())?.rqns.into_iter().for_each(|rqn| rqs.release(rqn));
        DONE
    }

    /// Checks what both kinds of queue have, and gives the ring and the doorbell record.
    fn check_wq(
        &mut self,
        wq: &Wq,
        state: WqState,
        cqn: u32,
        pages: &[u8],
    ) -> Outcome<(DmaRegion, DmaRegion)> {
        self.ethernet_port()?;
        no_reserved_bits(wq, 0)?;
        require!(state == WqState::RST, "a new queue must be in state RST");
        require!(wq.wq_type() == WQ_TYPE_CYCLIC, "only cyclic queues are offered");
        require!(!wq.wq_signature(), "WQE signatures are not offered");
        require!(
            !wq.shampo_enable()
                && !wq.two_byte_shift_en()
                && wq.log_wqe_num_of_strides() | wq.log_hairpin_data_sz() == 0,
            "strides, header splitting and hairpins are not offered"
        );
        at_most("log_wq_sz", wq.log_wq_sz(), LOG_MAX_QUEUE)?;
        find(&mut self.nic.cqs, "CQ", cqn)?;
        if wq.pd() != NO_PD {
            find(&mut self.nic.memory.pds, "PD", wq.pd())?;
        }
        let (umems, place) = (&self.firmware.umems, Placement::of_wq(wq, pages));
        Ok((umems.buffer(&place, 1 << (wq.log_wq_sz() + wq.log_wq_stride()))?, umems.dbrec(&place)?))
    }

    fn hold_for_wq(&mut self, number: u32, wq: &Wq, cqn: u32) {
        self.firmware.umems.hold(Queue::Wq(number), &Placement::of_wq(wq, &[]));
        self.nic.memory.pds.retain(wq.pd());
        self.nic.cqs.retain(cqn);
    }

    fn release_for_wq(&mut self, number: u32, wq: &Wq, cqn: u32) -> Outcome {
        self.firmware.umems.release(Queue::Wq(number));
        self.nic.memory.pds.release(wq.pd());
        self.nic.cqs.release(cqn);
        DONE
    }

    pub(super) fn create_sq(&mut self, command: CreateSqIn, pages: &[u8]) -> Outcome<CreateSqOut> {
        let (context, wq) = (command.ctx(), command.ctx().wq());
        no_reserved_bits(&context, 0)?;
        require!(1 << wq.log_wq_stride() == BLOCK_BYTES, "a send queue's stride is {BLOCK_BYTES} bytes");
        self.check_timestamp_format(context.ts_format())?;
        require!(!context.reg_umr(), "UMRs on an SQ are not offered");
        let (ring, dbrec) = self.check_wq(&wq, context.state(), context.cqn(), pages)?;
        find(&mut self.firmware.uars, "UAR", wq.uar_page())?;
        let Ethernet { tises, sqs, .. } = &mut self.engine.ethernet;
        let domain = match context.tis_lst_sz() {
            0 => None,
            1 => Some(find(tises, "TIS", context.tis_num_0())?.transport_domain()),
            _ => refuse!(Status::BAD_PARAM_ERR, "an SQ can have one TIS"),
        };
        let ring = SendRing::new(ring, dbrec, 0, 1 << wq.log_wq_sz());
        let sqn = add(sqs, "SQ", |sqn| SendQueue::new(sqn, context, domain, ring))?;
        if domain.is_some() {
            tises.retain(context.tis_num_0());
        }
        self.hold_for_wq(sqn, &wq, context.cqn());
        Ok(*CreateSqOut::new().set_sqn(sqn))
    }

    pub(super) fn modify_sq(&mut self, command: ModifySqIn, _: &[u8]) -> Outcome {
        let (sq, to) = (find(&mut self.engine.ethernet.sqs, "SQ", command.sqn())?, command.ctx().state());
        require!(command.modify_bitmask() == 0, "only an SQ's state can change");
        check_change("SQ", sq.context.state(), command.sq_state(), to)?;
        sq.set_state(self.nic, to);
        DONE
    }

    pub(super) fn query_sq(&mut self, command: QuerySqIn, _: &[u8]) -> Outcome<QuerySqOut> {
        Ok(*QuerySqOut::new()
            .set_sq_context(find(&mut self.engine.ethernet.sqs, "SQ", command.sqn())?.query()))
    }

    pub(super) fn destroy_sq(&mut self, command: DestroySqIn, _: &[u8]) -> Outcome {
        let context = remove(&mut self.engine.ethernet.sqs, "SQ", command.sqn())?.context;
        if context.tis_lst_sz() > 0 {
            self.engine.ethernet.tises.release(context.tis_num_0());
        }
        self.release_for_wq(command.sqn(), &context.wq(), context.cqn())
    }

    pub(super) fn create_rq(&mut self, command: CreateRqIn, pages: &[u8]) -> Outcome<CreateRqOut> {
        let (context, wq) = (command.ctx(), command.ctx().wq());
        no_reserved_bits(&context, 0)?;
        self.check_timestamp_format(context.ts_format())?;
        require!(wq.log_wq_stride() >= LOG_STRIDE_UNIT, "a WQE needs room for a data segment");
        at_most("log_wq_stride", wq.log_wq_stride(), LOG_MAX_RECEIVE_WQE)?;
        self.firmware.check_counter_set(context.counter_set_id())?;
        let (ring, dbrec) = self.check_wq(&wq, context.state(), context.cqn(), pages)?;
        let ring = ReceiveRing::new(ring, dbrec, wq.log_wq_sz(), wq.log_wq_stride());
        let rqn = add(&mut self.engine.ethernet.rqs, "RQ", |rqn| ReceiveQueue::new(rqn, context, ring))?;
        self.hold_for_wq(rqn, &wq, context.cqn());
        Ok(*CreateRqOut::new().set_rqn(rqn))
    }

    pub(super) fn modify_rq(&mut self, command: ModifyRqIn, _: &[u8]) -> Outcome {
        let (given, mask) = (command.ctx(), command.modify_bitmask());
        let rq = find(&mut self.engine.ethernet.rqs, "RQ", command.rqn())?;
        require!(
            mask & !(MODIFY_RQ_VSD | MODIFY_RQ_COUNTER_SET) == 0,
            "only an RQ's state, VLAN stripping and counter set can change"
        );
        check_change("RQ", rq.context.state(), command.rq_state(), given.state())?;
        if mask & MODIFY_RQ_COUNTER_SET != 0 {
            self.firmware.check_counter_set(given.counter_set_id())?;
            rq.context.set_counter_set_id(given.counter_set_id());
        }
        if mask & MODIFY_RQ_VSD != 0 {
            rq.context.set_vsd(given.vsd());
        }
        rq.set_state(self.nic, given.state());
        DONE
    }

    pub(super) fn query_rq(&mut self, command: QueryRqIn, _: &[u8]) -> Outcome<QueryRqOut> {
        Ok(*QueryRqOut::new()
            .set_rq_context(find(&mut self.engine.ethernet.rqs, "RQ", command.rqn())?.query()))
    }

    pub(super) fn destroy_rq(&mut self, command: DestroyRqIn, _: &[u8]) -> Outcome {
        let context = remove(&mut self.engine.ethernet.rqs, "RQ", command.rqn())?.context;
        self.release_for_wq(command.rqn(), &context.wq(), context.cqn())
    }
}

fn check_tir(context: &Tirc) -> Outcome<()> {
    require!(context.rx_hash_fn().name().is_some(), "there is no rx_hash_fn {}", context.rx_hash_fn());
    no_reserved_bits(context, 0)
}

fn check_change(kind: &str, actual: WqState, claimed: WqState, to: WqState) -> Outcome<()> {
    require!(to.name().is_some(), "there is no state {to}");
    // A driver cannot know that a queue has just failed, and may stop it all the same.
    if claimed != actual && (actual, claimed) != (WqState::ERR, WqState::RDY) {
        refuse!(Status::BAD_RES_STATE_ERR, "the {kind} is in state {actual}, not {claimed}");
    }
    if (actual, to) == (WqState::ERR, WqState::RDY) {
        refuse!(
            Status::BAD_RES_STATE_ERR,
            "the {kind} has failed, and must be reset before it is made ready"
        );
    }
    Ok(())
}
