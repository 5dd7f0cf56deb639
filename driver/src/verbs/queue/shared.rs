//! A receive queue that many queue pairs draw on. Its receives complete in any order, so its ring is a linked list.

#![allow(unsafe_code, reason = "writes to a ring that the device reads")]

use std::fmt;
use std::sync::Arc;

use hwmodel::wqe::NextSegment;

use super::wr_table::Slots;
use super::{ReceiveShape, Scatter, Slot};
use crate::error::{Refusal, Result};
use crate::hca::queues::{RqDbrec, Srq};
use crate::sys::ForkFlag;
use crate::verbs::memory::Segment;
use crate::verbs::{Buffer, NoProbe, Posted, Probe, ProtectionDomain, Refused, at_least_one, within};

/// What the poster shares with queue pairs and their completion queues.
pub(in crate::verbs) struct SharedReceives {
    /// It is destroyed before the slots drop their buffers.
    pub(in crate::verbs) srq: Srq,
    /// One for each WQE in use, by index.
    slots: Slots,
    pub(in crate::verbs) domain: ProtectionDomain,
}

impl SharedReceives {
    pub(in crate::verbs) fn depth(&self) -> u32 {
        self.slots.all().len() as u32 - 1
    }

    #[inline(always)]
    pub(super) fn slot(&self, index: u16) -> Option<&Slot> {
        self.slots.all().get(usize::from(index))
    }
}

impl fmt::Debug for SharedReceives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedReceiveQueue({:#x})", self.srq.number)
    }
}

/// Receives for any number of queue pairs; see [`QpOptions::shared_receives`](crate::QpOptions::shared_receives).
///
/// Each completes on the completion queue of the queue pair that consumed it. Those that nobody consumed are
/// dropped, and so return to their pool, once this and all its queue pairs are gone.
pub struct SharedReceiveQueue<P = NoProbe> {
    list: SrqPoster,
    probe: P,
}

struct SrqPoster {
    epoch: ForkFlag,
    /// The WQE that the next receive goes in; the previous one already links to it.
    end: u16,
    /// Every other WQE. From `oldest` round, they are in nearly the order in which they will come free.
    others: Box<[u16]>,
    /// Below the length of `others`.
    oldest: usize,
    /// Both are `shared`'s, and have a place for each index in `end` and `others`.
    ring: *mut u8,
    slots: *const Slot,
    dbrec: RqDbrec,
    shape: ReceiveShape,
    shared: Arc<SharedReceives>,
}

// SAFETY: the ring and the record belong to `shared`, and are written only through `&mut self`.
unsafe impl Send for SrqPoster {}
// SAFETY: as for `Send`.
unsafe impl Sync for SrqPoster {}

impl SrqPoster {
    #[inline(always)]
    fn slot<'a>(&self, index: u16) -> &'a Slot {
        // SAFETY: every index here has a slot, which `shared` keeps for as long as any caller does.
        unsafe { &*self.slots.add(index.into()) }
    }

    #[inline(always)]
    fn oldest(&mut self) -> &mut u16 {
        // SAFETY: it is below the length.
        unsafe { self.others.get_unchecked_mut(self.oldest) }
    }

    /// Swaps the nearest free WQE with the oldest.
    #[cold]
    fn bring_forward(&mut self) -> Result<u16, Refusal> {
        if !self.epoch.is_current() {
            return Err(Refusal::Inherited);
        }
        let mut places = (self.oldest..self.others.len()).chain(0..self.oldest);
        let free = places.find(|&place| self.slot(self.others[place]).tag().is_vacant());
        self.others.swap(self.oldest, free.ok_or(Refusal::QueueFull { depth: self.shape.depth })?);
        Ok(*self.oldest())
    }

    #[inline(always)]
    fn post(&mut self, scatter: Scatter<'_>, id: u64) -> Result<(), Refused> {
        let mut next = *self.oldest();
        if !self.slot(next).is_open(self.epoch) {
            match self.bring_forward() {
                Ok(free) => next = free,
                Err(reason) => return Err(scatter.refuse(reason)),
            }
        }
        let end = self.end;
        // SAFETY: `end` is a WQE of the ring whose slot was seen vacant, and the record has not reached it.
        unsafe {
            let wqe = self.ring.add((u32::from(end) * self.shape.stride) as usize).cast::<NextSegment>();
            wqe.write(*NextSegment::new().set_next_wqe_index(next));
            scatter.enter(&self.shape, wqe.add(1).cast(), self.slot(end), None, id)?;
        }
        (self.end, *self.oldest()) = (next, end);
        self.oldest = if self.oldest + 1 == self.others.len() { 0 } else { self.oldest + 1 };
        self.dbrec.advance();
        Ok(())
    }
}

impl ProtectionDomain {
    /// Makes a shared receive queue for `depth` receives, each a chain of up to `max_scatter` buffers.
    pub fn shared_receive_queue(&self, depth: u32, max_scatter: u32) -> Result<SharedReceiveQueue> {
        at_least_one("receive depth", depth as usize)?;
        let shape = ReceiveShape::new(depth, max_scatter, true, self.device().info())?;
        let srq = Srq::create(self.hca(), self.number(), shape.entries, shape.stride)?;
        // SAFETY: the list keeps `shared`, and so the record, alive.
        let dbrec = unsafe { RqDbrec::new(srq.dbrec()) };
        let slots = Slots::new(depth as usize + 1);
        let shared = Arc::new(SharedReceives { srq, slots, domain: self.clone() });
        let others = (1..=depth as u16).collect();
        let (ring, slots) = (shared.srq.memory.as_ptr(), shared.slots.all().as_ptr());
        let list = SrqPoster {
            epoch: ForkFlag::current(),
            end: 0,
            others,
            oldest: 0,
            ring,
            slots,
            dbrec,
            shape,
            shared,
        };
        Ok(SharedReceiveQueue { list, probe: NoProbe })
    }
}

impl<P: Probe> SharedReceiveQueue<P> {
    /// Offers the whole of `buffer` for one message.
    #[inline(always)]
    pub fn receive(&mut self, buffer: Buffer) -> Result<(), Refused> {
        self.receive_with_id(buffer, 0)
    }

    /// As [`receive`](Self::receive), with a value for [`Completion::id`](crate::Completion::id).
    #[inline(always)]
    pub fn receive_with_id(&mut self, buffer: Buffer, id: u64) -> Result<(), Refused> {
        self.post(Scatter::Buffer(buffer), id)
    }

    /// Posts a receive into memory that the caller manages.
    ///
    /// # Safety
    ///
    /// See the [raw layer](crate::raw).
    #[inline]
    pub unsafe fn receive_raw(&mut self, id: u64, list: &[Segment]) -> Result<(), Refusal> {
        self.post(Scatter::Raw(list), id).map_err(|refused| refused.reason)
    }

    #[inline(always)]
    fn post(&mut self, scatter: Scatter<'_>, id: u64) -> Result<(), Refused> {
        self.probe.offering();
        self.list.post(scatter, id)?;
        self.probe.posted(Posted::receive(id));
        Ok(())
    }
}

impl<P> SharedReceiveQueue<P> {
    /// The number that [events](crate::Event) carry.
    pub fn number(&self) -> u32 {
        self.list.shared.srq.number
    }

    /// Asks for one [`Event::SharedQueueLow`](crate::Event::SharedQueueLow) when fewer than `limit` receives remain.
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        within("shared receive queue limit", limit, self.list.shape.depth)?;
        self.list.shared.srq.arm_limit(limit as u16)
    }

    /// The armed limit, or 0 once its event has fired.
    pub fn limit(&self) -> Result<u32> {
        self.list.shared.srq.limit().map(u32::from)
    }

    /// Hands the queue to `probe` to watch.
    pub fn with_probe<Q: Probe>(self, probe: Q) -> SharedReceiveQueue<Q> {
        SharedReceiveQueue { list: self.list, probe }
    }

    /// The queue's probe.
    pub fn probe(&mut self) -> &mut P {
        &mut self.probe
    }

    pub(in crate::verbs) fn shared(&self) -> Arc<SharedReceives> {
        self.list.shared.clone()
    }
}

impl<P> fmt::Debug for SharedReceiveQueue<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.list.shared.fmt(f)
    }
}
