//! Commands for queue pairs and their counters.

use hwmodel::Qpn;
use hwmodel::cmd::*;
use hwmodel::context::{OptParam, PM_STATE_MIGRATED, QpState, Qpc, RqType, ServiceType};
use hwmodel::wqe::BLOCK_BYTES;

use super::caps::{LOG_MAX_QUEUE, LOG_MAX_RECEIVE_WQE};
use super::refusal::{add, at_most, find, no_reserved_bits, refuse, remove, require};
use super::umem::{Placement, Queue};
use super::{DONE, Executor, Outcome};
use crate::nic::{QueueCounters, ReceiveRing};
use crate::transport::{LOG_MAX_FETCHES, LOG_MAX_MESSAGE, QueuePair, Receives, SendRing};

/// `log_rq_stride` counts from 16 bytes.
const LOG_STRIDE_UNIT: u8 = 4;
/// The counter set that exists without being allocated.
const DEFAULT_COUNTERS: u8 = 0;

impl Executor<'_> {
    pub(super) fn create_qp(&mut self, command: CreateQpIn, pages: &[u8]) -> Outcome<CreateQpOut> {
        let context = command.qpc();
        self.check_new_qp(&context)?;
        let log_stride = context.log_rq_stride() + LOG_STRIDE_UNIT;
        let receive_bytes =
            if context.rq_type() == RqType::OWN { 1 << (context.log_rq_size() + log_stride) } else { 0 };
        let send_blocks = if context.no_sq() { 0 } else { 1 << context.log_sq_size() };
        let len = receive_bytes + u64::from(send_blocks) * BLOCK_BYTES as u64;
        let (umems, place) = (&self.firmware.umems, Placement::of_qp(&command, pages));
        let (buffer, record) = (|| umems.buffer(&place, len), || umems.record(&place));

        let sends = SendRing::new(buffer()?, record()?, receive_bytes, send_blocks);
        let (receives, srqn) = match context.rq_type() {
            RqType::OWN => {
                (Receives::Own(ReceiveRing::new(buffer()?, record()?, context.log_rq_size(), log_stride)), 0)
            }
            RqType::SHARED => {
                let srqn = context.srqn_rmpn_xrqn();
                find(&mut self.nic.srqs, "RMP", srqn)?;
                (Receives::Shared(srqn), srqn)
            }
            RqType::NONE => (Receives::None, 0),
            other => refuse!(Status::BAD_PARAM_ERR, "there is no rq_type {other}"),
        };
        self.reserve_pages_for_qp()?;
        let tag = if self.firmware.caps.cqe_version() == 1 { context.user_index() } else { srqn };
        let qpn = add(&mut self.engine.qps, "QP", |qpn| {
            QueuePair::new(self.nic, Qpn(qpn), context, tag, sends, receives)
        })?;

        self.firmware.umems.hold(Queue::Qp(qpn), &place);
        self.firmware.pds.retain(context.pd());
        self.firmware.uars.retain(context.uar_page());
        self.nic.cqs.retain(context.cqn_snd());
        self.nic.cqs.retain(context.cqn_rcv());
        self.nic.srqs.retain(srqn);
        Ok(*CreateQpOut::new().set_qpn(Qpn(qpn)))
    }

    fn check_new_qp(&mut self, context: &Qpc) -> Outcome<()> {
        no_reserved_bits(context, 0)?;
        let service = context.st();
        require!(
            matches!(service, ServiceType::RC | ServiceType::UC | ServiceType::UD),
            "transport {service} is not offered"
        );
        require!(context.pm_state() == PM_STATE_MIGRATED, "pm_state must be {PM_STATE_MIGRATED}");
        require!(context.cs_req() == 0 && context.cs_res() == 0, "scatter to CQE is not offered");
        at_most("log_sq_size", context.log_sq_size(), LOG_MAX_QUEUE)?;
        at_most("log_rq_stride", context.log_rq_stride(), LOG_MAX_RECEIVE_WQE - LOG_STRIDE_UNIT)?;
        find(&mut self.firmware.pds, "PD", context.pd())?;
        find(&mut self.firmware.uars, "UAR", context.uar_page())?;
        find(&mut self.nic.cqs, "CQ", context.cqn_snd())?;
        find(&mut self.nic.cqs, "CQ", context.cqn_rcv()).map(drop)
    }

    pub(super) fn destroy_qp(&mut self, command: DestroyQpIn, _: &[u8]) -> Outcome {
        self.engine.stop(self.nic, command.qpn(), QpState::RST);
        let context = remove(&mut self.engine.qps, "QP", command.qpn().0)?.context;
        self.firmware.umems.release(Queue::Qp(command.qpn().0));
        self.firmware.pds.release(context.pd());
        self.firmware.uars.release(context.uar_page());
        self.nic.cqs.release(context.cqn_snd());
        self.nic.cqs.release(context.cqn_rcv());
        if context.rq_type() == RqType::SHARED {
            self.nic.srqs.release(context.srqn_rmpn_xrqn());
        }
        DONE
    }

    /// Every command that moves a queue pair forward has the layout of the first.
    pub(super) fn modify_qp(&mut self, command: Rst2initQpIn, from: QpState, to: QpState) -> Outcome {
        let (given, qpn) = (command.qpc(), command.qpn());
        no_reserved_bits(&given, 0)?;
        no_reserved_bits(&given.primary_address_path(), 0)?;
        let qp = find(&mut self.engine.qps, "QP", qpn.0)?;
        if qp.state() != from {
            refuse!(Status::BAD_QP_STATE_ERR, "QP {qpn} is in state {}, not {from}", qp.state());
        }
        let mut context = qp.context;
        take_required(&mut context, &given, from)?;
        // The first change sets all that later ones may leave alone.
        take_optional(
            &mut context,
            &given,
            if from == QpState::RST { u32::MAX } else { command.opt_param_mask() },
        );
        let counters = context.counter_set_id();
        if counters != DEFAULT_COUNTERS {
            find(&mut self.firmware.counter_sets, "counter set", counters.into())?;
        }
        if from == QpState::INIT && to == QpState::RTR {
            take_peer(&mut context, &given)?;
        }
        match qp.advance(self.nic, to, context) {
            Ok(()) => DONE,
            Err(why) => refuse!(Status::BAD_PARAM_ERR, "QP {qpn}: {why}"),
        }
    }

    /// 2RST has the layout of 2ERR.
    pub(super) fn stop_qp(&mut self, command: QpToErrIn, state: QpState) -> Outcome {
        find(&mut self.engine.qps, "QP", command.qpn().0)?;
        self.engine.stop(self.nic, command.qpn(), state);
        DONE
    }

    pub(super) fn query_qp(&mut self, command: QueryQpIn, _: &[u8]) -> Outcome<QueryQpOut> {
        Ok(*QueryQpOut::new().set_qpc(find(&mut self.engine.qps, "QP", command.qpn().0)?.query()))
    }

    pub(super) fn alloc_counters(&mut self, _: AllocQCounterIn, _: &[u8]) -> Outcome<AllocQCounterOut> {
        let id = add(&mut self.firmware.counter_sets, "counter set", drop)?;
        self.nic.counters[id as usize] = QueueCounters::default();
        Ok(*AllocQCounterOut::new().set_counter_set_id(id as u8))
    }

    pub(super) fn dealloc_counters(&mut self, command: DeallocQCounterIn, _: &[u8]) -> Outcome {
        remove(&mut self.firmware.counter_sets, "counter set", command.counter_set_id().into()).and(DONE)
    }

    pub(super) fn query_counters(&mut self, command: QueryQCounterIn, _: &[u8]) -> Outcome<QueryQCounterOut> {
        let id = command.counter_set_id();
        if id != DEFAULT_COUNTERS {
            find(&mut self.firmware.counter_sets, "counter set", id.into())?;
        }
        let counters = &mut self.nic.counters[usize::from(id)];
        Ok(if command.clear() { std::mem::take(counters) } else { *counters }.report())
    }
}

/// Takes the attributes that must come with a change out of reset, or into ready-to-send.
fn take_required(context: &mut Qpc, given: &Qpc, from: QpState) -> Outcome<()> {
    let path = given.primary_address_path();
    match from {
        QpState::RST => {
            require!(path.vhca_port_num() == 1, "vhca_port_num must be 1");
            require!(path.pkey_index() == 0, "only the default partition, at index 0, exists");
            context.set_primary_address_path(path);
        }
        QpState::RTR => {
            at_most("log_sra_max", given.log_sra_max(), LOG_MAX_FETCHES)?;
            context.set_next_send_psn(given.next_send_psn()).set_log_sra_max(given.log_sra_max());
            context.set_retry_count(given.retry_count()).set_rnr_retry(given.rnr_retry());
            context.set_primary_address_path(
                *context.primary_address_path().set_ack_timeout(path.ack_timeout()),
            );
        }
        _ => {}
    }
    Ok(())
}

/// Takes the attributes that must come with the change into ready-to-receive.
fn take_peer(context: &mut Qpc, given: &Qpc) -> Outcome<()> {
    require!(given.log_msg_max() != 0, "log_msg_max must be set");
    at_most("log_msg_max", given.log_msg_max(), LOG_MAX_MESSAGE)?;
    at_most("log_rra_max", given.log_rra_max(), LOG_MAX_FETCHES)?;
    context.set_mtu(given.mtu()).set_log_msg_max(given.log_msg_max());
    if context.st() != ServiceType::UD {
        context.set_remote_qpn(given.remote_qpn()).set_next_rcv_psn(given.next_rcv_psn());
        context.set_log_rra_max(given.log_rra_max()).set_min_rnr_nak(given.min_rnr_nak());
        context.set_primary_address_path(*given.primary_address_path().set_vhca_port_num(1));
    }
    Ok(())
}

/// Takes the attributes that `mask` names.
fn take_optional(context: &mut Qpc, given: &Qpc, mask: u32) {
    let pick = |bit: OptParam| if mask & bit.0 != 0 { *given } else { *context };
    let mut merged = *context;
    merged.set_rre(pick(OptParam::RRE).rre()).set_rwe(pick(OptParam::RWE).rwe());
    merged.set_rae(pick(OptParam::RAE).rae()).set_atomic_mode(pick(OptParam::RAE).atomic_mode());
    merged
        .set_q_key(pick(OptParam::Q_KEY).q_key())
        .set_min_rnr_nak(pick(OptParam::RNR_TIMEOUT).min_rnr_nak());
    *context = *merged.set_counter_set_id(pick(OptParam::COUNTER_SET_ID).counter_set_id());
}
