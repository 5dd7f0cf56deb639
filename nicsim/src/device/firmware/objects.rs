//! Commands for domains, doorbell pages, keys, and event and completion queues.

use hwmodel::cmd::*;
use hwmodel::context::{
    ACCESS_MODE_KLMS, ACCESS_MODE_MEMIC, ACCESS_MODE_MTT, ACCESS_MODE_PA, ANY_QPN, CQE_STRIDE_128, Cqc,
};
use hwmodel::eqe::{Eqe, EventType};
use hwmodel::wqe::SEGMENT_BYTES;
use hwmodel::{LOG_PAGE_SIZE, Layout};

use super::caps::{LOG_MAX_CQ, LOG_MAX_EQ};
use super::error::{add, at_most, find, no_reserved_bits, queue_buffer, refuse, remove, require};
use super::umem::{Placement, Queue};
use super::{DONE, Executor, Outcome};
use crate::device::INTERRUPT_VECTORS;
use crate::device::mkey::{LOG_MAX_KLMS, MAX_LIST_BYTES, missing_pages};
use crate::device::{CompletionQueue, EventQueue, MkeyContext, Quirks};

/// A type that later firmware might have.
const UNKNOWN_EVENT: EventType = EventType(0x3d);

impl Executor<'_> {
    pub(super) fn alloc_pd(&mut self, _: AllocPdIn, _: &[u8]) -> Outcome<AllocPdOut> {
        Ok(*AllocPdOut::new().set_pd(add(&mut self.nic.memory.pds, "PD", drop)?))
    }

    pub(super) fn dealloc_pd(&mut self, command: DeallocPdIn, _: &[u8]) -> Outcome {
        remove(&mut self.nic.memory.pds, "PD", command.pd()).and(DONE)
    }

    pub(super) fn alloc_uar(&mut self, _: AllocUarIn, _: &[u8]) -> Outcome<AllocUarOut> {
        Ok(*AllocUarOut::new().set_uar(add(&mut self.firmware.uars, "UAR", drop)?))
    }

    /// Queues do not hold their UAR: when a process exits, Linux frees it before them.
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
        if let Some(eq) =
            self.nic.eqs.get_mut(eqn).filter(|_| self.nic.quirks.contains(Quirks::UNKNOWN_EVENTS))
        {
            eq.push(&self.nic.memory.iommu, &mut self.nic.signals, *Eqe::new().set_kind(UNKNOWN_EVENT));
        }
        Ok(*CreateEqOut::new().set_eq_number(eqn as u8))
    }

    pub(super) fn query_eq(&mut self, command: QueryEqIn, _: &[u8]) -> Outcome<QueryEqOut> {
        let eq = find(&mut self.nic.eqs, "EQ", command.eq_number().into())?;
        Ok(*QueryEqOut::new().set_eq_context_entry(eq.query()))
    }

    pub(super) fn destroy_eq(&mut self, command: DestroyEqIn, _: &[u8]) -> Outcome {
        remove(&mut self.nic.eqs, "EQ", command.eq_number().into()).and(DONE)
    }

    pub(super) fn create_cq(&mut self, command: CreateCqIn, pages: &[u8]) -> Outcome<CreateCqOut> {
        let context = command.cq_context();
        let len = cq_bytes(&context)?;
        find(&mut self.firmware.uars, "UAR", context.uar_page())?;
        find(&mut self.nic.eqs, "EQ", context.c_eqn_or_apu_element())?;
        let (umems, place) = (&mut self.firmware.umems, Placement::of_cq(&command, pages));
        let (ring, dbrec) = (umems.buffer(&place, len)?, umems.dbrec(&place)?);
        let cqn = add(&mut self.nic.cqs, "CQ", |_| CompletionQueue::new(ring, dbrec, &context))?;
        umems.hold(Queue::Cq(cqn), &place);
        self.nic.eqs.retain(context.c_eqn_or_apu_element());
        Ok(*CreateCqOut::new().set_cqn(cqn))
    }

    pub(super) fn query_cq(&mut self, command: QueryCqIn, _: &[u8]) -> Outcome<QueryCqOut> {
        Ok(*QueryCqOut::new().set_cq_context(find(&mut self.nic.cqs, "CQ", command.cqn())?.query()))
    }

    pub(super) fn modify_cq(&mut self, command: ModifyCqIn, pages: &[u8]) -> Outcome {
        if command.op_mod() == MODIFY_CQ_RESIZE {
            return self.resize_cq(command, pages);
        }
        require!(
            command.op_mod() == 0
                && command.field_select() & !(MODIFY_CQ_PERIOD | MODIFY_CQ_COUNT | MODIFY_CQ_PERIOD_MODE)
                    == 0,
            "a CQ can change only its size, or its moderation"
        );
        find(&mut self.nic.cqs, "CQ", command.cqn())?.moderate(&command.cq_context(), command.field_select());
        DONE
    }

    fn resize_cq(&mut self, command: ModifyCqIn, pages: &[u8]) -> Outcome {
        require!(!command.cq_umem_valid(), "resizing into a UMEM is not offered");
        let context = command.cq_context();
        let ring = queue_buffer(pages, context.log_page_size(), context.page_offset(), cq_bytes(&context)?)?;
        match find(&mut self.nic.cqs, "CQ", command.cqn())?.resize(&self.nic.memory.iommu, ring, &context) {
            Ok(true) => DONE,
            Ok(false) => refuse!(Status::BAD_SIZE_OUTS_CQES_ERR, "the unread completions leave no room"),
            Err(fault) => refuse!(Status::BAD_RES_STATE_ERR, "{fault}"),
        }
    }

    pub(super) fn destroy_cq(&mut self, command: DestroyCqIn, _: &[u8]) -> Outcome {
        let cq = remove(&mut self.nic.cqs, "CQ", command.cqn())?;
        self.firmware.umems.release(Queue::Cq(command.cqn()));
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
        require!(
            !self.has(Quirks::NO_RELAXED_ORDERING)
                || !(context.relaxed_ordering_read() || context.relaxed_ordering_write()),
            "relaxed ordering is not offered"
        );
        require!(!command.mkey_umem_valid(), "keys over a UMEM are not offered");
        find(&mut self.nic.memory.pds, "PD", context.pd())?;
        let list = key_list(&command, pages)?;
        if let Err(why) = MkeyContext::check_shape(&context) {
            refuse!(Status::BAD_PARAM_ERR, "{why}");
        }
        let memory = &mut self.nic.memory;
        let (start, len) = (context.start_addr(), MkeyContext::span(&context).1);
        require!(
            context.access_mode() != ACCESS_MODE_MEMIC
                || memory.device.with(start, len as usize, |_| ()).is_some(),
            "no allocation of device memory holds {len} bytes at {start:#x}"
        );
        if let Err(why) = memory.check_list_space(list.len()) {
            refuse!(Status::LIM_ERR, "{why}");
        }
        let index = add(memory.keys.table_mut(), "key", |_| MkeyContext::new(context, list))?;
        memory.list_bytes += list.len();
        self.nic.memory.pds.retain(context.pd());
        Ok(*CreateMkeyOut::new().set_mkey_index(index))
    }

    pub(super) fn query_key(&mut self, command: QueryMkeyIn, _: &[u8]) -> Outcome<QueryMkeyOut> {
        let key = find(self.nic.memory.keys.table_mut(), "key", command.mkey_index())?;
        Ok(*QueryMkeyOut::new().set_memory_key_mkey_entry(key.context()))
    }

    pub(super) fn destroy_key(&mut self, command: DestroyMkeyIn, _: &[u8]) -> Outcome {
        let key = remove(self.nic.memory.keys.table_mut(), "key", command.mkey_index())?;
        self.nic.memory.pds.release(key.pd);
        self.nic.memory.list_bytes -= key.list_bytes();
        DONE
    }
}

/// The bytes in a completion queue's ring.
fn cq_bytes(context: &Cqc) -> Outcome<u64> {
    no_reserved_bits(context, 0)?;
    at_most("log_cq_size", context.log_cq_size(), LOG_MAX_CQ)?;
    require!(
        context.cqe_sz() <= CQE_STRIDE_128 && !context.cqe_comp_en() && !context.cc(),
        "only plain CQEs of 64 or 128 bytes are offered"
    );
    Ok(CompletionQueue::stride(context) << context.log_cq_size())
}

/// The pages or ranges that a key starts with.
fn key_list<'a>(command: &CreateMkeyIn, input: &'a [u8]) -> Outcome<&'a [u8]> {
    let context = command.memory_key_mkey_entry();
    let (room, given) = (context.translations_octword_size(), command.translations_octword_actual_size());
    let (mode, log_page_size) = (context.access_mode(), context.log_page_size());
    let most = match mode {
        ACCESS_MODE_PA | ACCESS_MODE_MEMIC if !context.free() => return Ok(&[]),
        ACCESS_MODE_MTT => (MAX_LIST_BYTES / SEGMENT_BYTES) as u32,
        ACCESS_MODE_KLMS => 1 << LOG_MAX_KLMS,
        _ => refuse!(
            Status::BAD_PARAM_ERR,
            "only keys with pages or KLMs, and keys of physical or device memory that are not free, are offered"
        ),
    };
    if room > most {
        refuse!(Status::LIM_ERR, "translations_octword_size is {room}, and the limit is {most}");
    }
    require!(given <= room, "the input has more translations than the key has room for");
    let list = &input[..input.len().min(given as usize * SEGMENT_BYTES)];
    if mode == ACCESS_MODE_MTT {
        require!(log_page_size >= LOG_PAGE_SIZE, "log_page_size is {log_page_size}; in a key it is absolute");
        let missing = missing_pages(&context, MkeyContext::span(&context).1, list.len() as u64);
        if let Some((needed, held)) = missing.filter(|_| !context.free()) {
            refuse!(Status::BAD_INP_LEN_ERR, "the key needs {needed} pages, and the input has {held}");
        }
    }
    Ok(list)
}
