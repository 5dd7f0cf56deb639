//! Commands for domains, doorbell pages, keys, and event, completion and shared receive queues.

use hwmodel::cmd::*;
use hwmodel::context::{ACCESS_MODE_MTT, ACCESS_MODE_PA, ANY_QPN, Mkc, RmpState};
use hwmodel::cqe::Cqe;
use hwmodel::eqe::Eqe;
use hwmodel::{Iova, LOG_PAGE_SIZE, Layout};

use super::caps::{LOG_MAX_CQ, LOG_MAX_EQ, LOG_MAX_QUEUE, LOG_MAX_RECEIVE_WQE};
use super::refusal::{add, at_most, find, no_reserved_bits, paged, queue_buffer, refuse, remove, require};
use super::umem::{Placement, Queue};
use super::{DONE, Executor, Outcome};
use crate::INTERRUPT_VECTORS;
use crate::dma::Area;
use crate::nic::{CompletionQueue, EventQueue, Key, ReceiveRing, Rights, SharedReceiveQueue};

/// A shared receive WQE holds its link and at least one data segment.
const LOG_MIN_SHARED_WQE: u8 = 5;

impl Executor<'_> {
    pub(super) fn alloc_pd(&mut self, _: AllocPdIn, _: &[u8]) -> Outcome<AllocPdOut> {
        Ok(*AllocPdOut::new().set_pd(add(&mut self.firmware.pds, "PD", drop)?))
    }

    pub(super) fn dealloc_pd(&mut self, command: DeallocPdIn, _: &[u8]) -> Outcome {
        remove(&mut self.firmware.pds, "PD", command.pd()).and(DONE)
    }

    pub(super) fn alloc_uar(&mut self, _: AllocUarIn, _: &[u8]) -> Outcome<AllocUarOut> {
        Ok(*AllocUarOut::new().set_uar(add(&mut self.firmware.uars, "UAR", drop)?))
    }

    pub(super) fn dealloc_uar(&mut self, command: DeallocUarIn, _: &[u8]) -> Outcome {
        remove(&mut self.firmware.uars, "UAR", command.uar()).and(DONE)
    }

    pub(super) fn create_eq(&mut self, command: CreateEqIn, pages: &[u8]) -> Outcome<CreateEqOut> {
        let context = command.eq_context_entry();
        no_reserved_bits(&context, 0)?;
        at_most("log_eq_size", context.log_eq_size(), LOG_MAX_EQ)?;
        require!(context.intr() < INTERRUPT_VECTORS, "there is no interrupt vector {}", context.intr());
        find(&mut self.firmware.uars, "UAR", context.uar_page())?;
        let len = (Eqe::SIZE as u64) << context.log_eq_size();
        let ring = queue_buffer(pages, context.log_page_size(), context.page_offset(), len)?;
        let subscriptions = u64::from_be_bytes(command.event_bitmask().as_chunks().0[0]);
        let eqn = add(&mut self.nic.eqs, "EQ", |_| EventQueue::new(ring, &context, subscriptions))?;
        self.firmware.uars.retain(context.uar_page());
        Ok(*CreateEqOut::new().set_eq_number(eqn as u8))
    }

    pub(super) fn destroy_eq(&mut self, command: DestroyEqIn, _: &[u8]) -> Outcome {
        let eq = remove(&mut self.nic.eqs, "EQ", command.eq_number().into())?;
        self.firmware.uars.release(eq.uar);
        DONE
    }

    pub(super) fn create_cq(&mut self, command: CreateCqIn, pages: &[u8]) -> Outcome<CreateCqOut> {
        let context = command.cq_context();
        no_reserved_bits(&context, 0)?;
        at_most("log_cq_size", context.log_cq_size(), LOG_MAX_CQ)?;
        require!(
            context.cqe_sz() == 0 && !context.cqe_comp_en() && !context.cc(),
            "only plain 64-byte CQEs are offered"
        );
        find(&mut self.firmware.uars, "UAR", context.uar_page())?;
        find(&mut self.nic.eqs, "EQ", context.c_eqn_or_apu_element())?;
        let len = (Cqe::SIZE as u64) << context.log_cq_size();
        let (umems, place) = (&mut self.firmware.umems, Placement::of_cq(&command, pages));
        let (ring, record) = (umems.buffer(&place, len)?, umems.record(&place)?);
        let cqn = add(&mut self.nic.cqs, "CQ", |_| CompletionQueue::new(ring, record, &context))?;
        umems.hold(Queue::Cq(cqn), &place);
        self.firmware.uars.retain(context.uar_page());
        self.nic.eqs.retain(context.c_eqn_or_apu_element());
        Ok(*CreateCqOut::new().set_cqn(cqn))
    }

    pub(super) fn destroy_cq(&mut self, command: DestroyCqIn, _: &[u8]) -> Outcome {
        let cq = remove(&mut self.nic.cqs, "CQ", command.cqn())?;
        self.firmware.umems.release(Queue::Cq(command.cqn()));
        self.firmware.uars.release(cq.uar);
        self.nic.eqs.release(cq.eqn);
        DONE
    }

    pub(super) fn create_key(&mut self, command: CreateMkeyIn, pages: &[u8]) -> Outcome<CreateMkeyOut> {
        let context = command.memory_key_mkey_entry();
        no_reserved_bits(&context, 0)?;
        require!(context.qpn() == ANY_QPN, "a key's qpn must be {ANY_QPN}");
        require!(context.lr(), "a key must grant local reads");
        require!(
            context.lw() || !(context.rw() || context.a()),
            "remote writes and atomics need local writes"
        );
        require!(!command.mkey_umem_valid(), "keys over a UMEM are not offered");
        require!(!context.free(), "free keys, which UMR fills in, are not offered");
        find(&mut self.firmware.pds, "PD", context.pd())?;
        let (start, len) =
            if context.length64() { (0, u64::MAX) } else { (context.start_addr(), context.length()) };
        require!(start.checked_add(len.saturating_sub(1)).is_some(), "{len} bytes at {start:#x} wrap round");
        let area = match (context.access_mode_4_2(), context.access_mode_1_0()) {
            (0, ACCESS_MODE_PA) => Area::contiguous(Iova(start), len),
            (0, ACCESS_MODE_MTT) => translated(&command, pages, len)?,
            _ => refuse!(Status::BAD_PARAM_ERR, "only physical and page-list keys are offered"),
        };
        let key =
            Key { variant: context.mkey_7_0(), rights: rights(&context), pd: context.pd(), start, len, area };
        let index = add(&mut self.nic.memory.keys, "key", |_| key)?;
        self.firmware.pds.retain(context.pd());
        Ok(*CreateMkeyOut::new().set_mkey_index(index))
    }

    pub(super) fn destroy_key(&mut self, command: DestroyMkeyIn, _: &[u8]) -> Outcome {
        let key = remove(&mut self.nic.memory.keys, "key", command.mkey_index())?;
        self.firmware.pds.release(key.pd);
        DONE
    }

    pub(super) fn create_srq(&mut self, command: CreateRmpIn, pages: &[u8]) -> Outcome<CreateRmpOut> {
        let (context, wq) = (command.ctx(), command.ctx().wq());
        no_reserved_bits(&context, 0)?;
        no_reserved_bits(&wq, 0)?;
        require!(context.state() == RmpState::RDY, "a new RMP must be ready");
        require!(wq.wq_type() == 0, "only linked lists are offered");
        require!(
            wq.log_wq_stride() >= LOG_MIN_SHARED_WQE,
            "a WQE needs room for its link and a data segment"
        );
        at_most("log_wq_stride", wq.log_wq_stride(), LOG_MAX_RECEIVE_WQE)?;
        at_most("log_wq_sz", wq.log_wq_sz(), LOG_MAX_QUEUE)?;
        find(&mut self.firmware.pds, "PD", wq.pd())?;
        let (umems, place) = (&mut self.firmware.umems, Placement::of_srq(&wq, pages));
        let ring = umems.buffer(&place, 1 << (wq.log_wq_sz() + wq.log_wq_stride()))?;
        let ring = ReceiveRing::new(ring, umems.record(&place)?, wq.log_wq_sz(), wq.log_wq_stride());
        let srqn = add(&mut self.nic.srqs, "RMP", |_| SharedReceiveQueue::new(ring, context))?;
        umems.hold(Queue::Srq(srqn), &place);
        self.firmware.pds.retain(wq.pd());
        Ok(*CreateRmpOut::new().set_rmpn(srqn))
    }

    pub(super) fn modify_srq(&mut self, command: ModifyRmpIn, _: &[u8]) -> Outcome {
        let srq = find(&mut self.nic.srqs, "RMP", command.rmpn())?;
        require!(
            [command.rmp_state(), command.ctx().state()] == [RmpState::RDY; 2],
            "an RMP must stay ready"
        );
        if command.bitmask() & MODIFY_RMP_LWM != 0 {
            srq.limit = command.ctx().wq().lwm();
        }
        DONE
    }

    pub(super) fn query_srq(&mut self, command: QueryRmpIn, _: &[u8]) -> Outcome<QueryRmpOut> {
        let srq = find(&mut self.nic.srqs, "RMP", command.rmpn())?;
        let mut context = srq.context;
        context.set_wq(*srq.context.wq().set_lwm(srq.limit));
        Ok(*QueryRmpOut::new().set_rmp_context(context))
    }

    pub(super) fn destroy_srq(&mut self, command: DestroyRmpIn, _: &[u8]) -> Outcome {
        let srq = remove(&mut self.nic.srqs, "RMP", command.rmpn())?;
        self.firmware.umems.release(Queue::Srq(command.rmpn()));
        self.firmware.pds.release(srq.context.wq().pd());
        DONE
    }
}

fn rights(context: &Mkc) -> Rights {
    let mut rights = Rights::LOCAL_READ;
    rights.set(Rights::LOCAL_WRITE, context.lw());
    rights.set(Rights::REMOTE_READ, context.rr());
    rights.set(Rights::REMOTE_WRITE, context.rw());
    rights.set(Rights::ATOMIC, context.a());
    rights
}

/// The memory of a page-list key. Its start address gives the offset into the first page.
fn translated(command: &CreateMkeyIn, pages: &[u8], len: u64) -> Outcome<Area> {
    let context = command.memory_key_mkey_entry();
    let (log_page_size, pairs) = (context.log_page_size(), command.translations_octword_actual_size());
    require!(log_page_size >= LOG_PAGE_SIZE, "log_page_size is {log_page_size}; in a key it is absolute");
    require!(
        pairs <= context.translations_octword_size(),
        "the input has more translations than the key has room for"
    );
    let listed = &pages[..pages.len().min(pairs as usize * 16)];
    paged(listed, log_page_size, context.start_addr() & ((1 << log_page_size) - 1), len)
}
