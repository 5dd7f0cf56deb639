//! Turns the device's entries into completions, one for each request.
//!
//! An entry for a signalled request also completes the unsignalled ones before it. It stays at the cursor, and
//! yields one of them at each poll, until its own turn comes.

#![allow(unsafe_code, reason = "empties the tables' slots")]

use std::cmp::Ordering::{Equal, Greater};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::compiler_fence;

use hwmodel::cqe::{Cqe, CqeOpcode};

use super::qp_table::QpTable;
use super::recent::Recent;
use super::{Completion, CqHandle};
use crate::bus::Progress;
use crate::error::{DeviceFailure, Operation, Status};
use crate::hca::queues::CqCursor;
use crate::sys::ForkFlag;
use crate::verbs::queue::{Side, Slot, Tag, WrTable};

/// The outcome of a poll that makes no call.
pub enum Polled<T> {
    /// What the caller made of a completion.
    Taken(T),
    /// There is none.
    Empty,
    /// It takes a whole poll to say.
    Undecided,
}

pub(super) struct Poller {
    pub(super) epoch: ForkFlag,
    cursor: CqCursor,
    /// Each of its tables is in `qp_table`.
    recent: Recent,
    pub(super) progress: Progress,
    /// Carries the slow path's result. Returning it instead would make the fast path build its own in memory.
    slow_result: Option<Completion>,
    /// Completions that a search passed over. They come before any other.
    pub(super) put_back: VecDeque<Completion>,
    qp_table: QpTable,
    handle: CqHandle,
}

// SAFETY: the pointers lead to the ring and to tables, which the poller keeps alive and uses only by `&mut self`.
unsafe impl Send for Poller {}
// SAFETY: as for `Send`.
unsafe impl Sync for Poller {}

impl Poller {
    pub(super) fn new(handle: CqHandle) -> Self {
        Self {
            epoch: ForkFlag::current(),
            // SAFETY: the handle keeps the ring alive, and a queue has one poller.
            cursor: unsafe { CqCursor::new(&handle.0.ring) },
            recent: Recent::new(),
            progress: handle.device().hca().progress(),
            slow_result: None,
            put_back: VecDeque::new(),
            qp_table: QpTable::default(),
            handle,
        }
    }

    pub(super) fn handle(&self) -> &CqHandle {
        &self.handle
    }

    pub(super) fn position(&self) -> u32 {
        self.cursor.position()
    }

    #[inline(always)]
    pub(super) fn poll<T>(&mut self, mut take: impl FnMut(Completion) -> T) -> Option<T> {
        match self.try_poll::<false, T>(&mut take) {
            Polled::Taken(taken) => Some(taken),
            Polled::Empty => {
                self.progress.progress();
                None
            }
            Polled::Undecided => {
                self.poll_slowly();
                self.slow_result.take().map(take)
            }
        }
    }

    /// Handles a success on a recent table. With `RAW`, a received buffer's length is not set, and a simulated
    /// device's queue is never found empty, since only a whole poll runs the model.
    /// Each case calls `take` for itself, so that it decodes only the fields that `take` wants of it.
    #[inline(always)]
    pub(super) fn try_poll<const RAW: bool, T>(
        &mut self,
        take: &mut impl FnMut(Completion) -> T,
    ) -> Polled<T> {
        if !self.epoch.is_current() {
            return Polled::Undecided;
        }
        let Self { cursor, recent, handle, progress, .. } = self;
        let (place, is_quiet) = (cursor.place(), || handle.0.changes.is_quiet());
        let Some(entry) = cursor.peek() else {
            return if is_quiet() && !(RAW && progress.is_needed()) {
                Polled::Empty
            } else {
                Polled::Undecided
            };
        };
        // While changes are pending, a table's number may have passed to another.
        let switch = |recent: &mut Recent, side, table: &mut &WrTable| {
            is_quiet().then(|| *table = recent.switch(entry.qpn(), side)).is_some()
        };
        let mut table = recent.last(Side::Send);
        let (taken, consumed) = if table.owns(entry, CqeOpcode::REQ) || {
            // Each comparison then loads the entry afresh, which saves the first one an instruction.
            compiler_fence(Acquire);
            entry.opcode() == CqeOpcode::REQ
                && switch(recent, Side::Send, &mut table)
                && table.owns(entry, CqeOpcode::REQ)
        } {
            let slot = table.oldest();
            let tag = slot.tag();
            if !tag.is_reported() {
                return Polled::Undecided;
            }
            let lead @ (Equal | Greater) = slot.counter().lead_of(entry) else { return Polled::Undecided };
            let completion = complete(table, slot, tag, entry, Status::Success, None).of_send();
            self.hand_over(completion, lead == Equal, take)
        } else {
            table = recent.last(Side::Receive);
            let is_send = |table: &WrTable| table.owns(entry, CqeOpcode::RESP_SEND);
            let is_write = |table: &WrTable| table.owns(entry, CqeOpcode::RESP_WR_IMM);
            let stored = if is_send(table)
                || !is_write(table) && switch(recent, Side::Receive, &mut table) && is_send(table)
            {
                entry.byte_cnt()
            } else if is_write(table) {
                0
            } else {
                return Polled::Undecided;
            };
            let Some((slot, tag)) = table.receive(entry.wqe_counter()) else { return Polled::Undecided };
            let completion = complete(table, slot, tag, entry, Status::Success, (!RAW).then_some(stored));
            self.hand_over(completion, true, take)
        };
        if consumed && self.cursor.advance_from(place) {
            self.recent.forget_last();
        }
        Polled::Taken(taken)
    }

    /// Calls `take`. The caller advances afterwards if the entry is `consumed`, since `take` may still be reading it.
    /// If `take` panics, this does, or the entry would complete a second request.
    #[inline(always)]
    fn hand_over<T>(
        &mut self,
        completion: Completion,
        consumed: bool,
        take: &mut impl FnMut(Completion) -> T,
    ) -> (T, bool) {
        struct Unwinding<'a>(&'a mut Poller, bool);
        impl Drop for Unwinding<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                if self.1 {
                    self.0.advance();
                }
            }
        }
        let unwinding = Unwinding(self, consumed);
        let taken = take(completion);
        std::mem::forget(unwinding);
        (taken, consumed)
    }

    /// Has the next polls give `completions`. They take the slow path until none is left.
    pub(super) fn put_back(&mut self, completions: VecDeque<Completion>) {
        self.put_back = completions;
        if !self.put_back.is_empty() {
            self.recent.forget_last();
            self.handle.0.changes.raise();
        }
    }

    /// Once a lap, forces a look at the pending changes, which a queue that never runs empty would otherwise not get.
    #[inline(always)]
    fn advance(&mut self) {
        if self.cursor.advance() {
            self.recent.forget_last();
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_slowly(&mut self) {
        self.epoch.assert_current("completion queue");
        while self.slow_result.is_none() {
            // In this order: whoever posted the entry's request sent its table first.
            let entry = self.cursor.peek().copied();
            if !self.handle.0.changes.is_quiet() {
                self.slow_result = self.next_leftover();
                if self.slow_result.is_some() {
                    return;
                }
            }
            let Some(entry) = entry else { return self.progress.progress() };
            match self.interpret(&entry) {
                Ok(completion) => self.slow_result = completion,
                Err(problem) => {
                    let detail = format!("{problem}: {entry:?}");
                    self.handle.device().hca().fail(DeviceFailure::BadCompletion { detail });
                    return self.advance();
                }
            }
        }
    }

    /// Hands back the next completion that was put back, or else request that a reset left without an entry.
    #[cold]
    #[inline(never)]
    fn next_leftover(&mut self) -> Option<Completion> {
        if let Some(completion) = self.put_back.pop_front() {
            return Some(completion);
        }
        self.qp_table.refresh(&self.handle.0.changes);
        self.recent.reserve(self.qp_table.len());
        while let Some(table) = self.qp_table.finished(self.cursor.position()) {
            let Some(slot) = table.leftover() else {
                self.recent.forget(table);
                self.qp_table.remove_finished();
                continue;
            };
            let (tag, entry) = (slot.tag(), *Cqe::new().set_qpn(table.number));
            let completion = complete(
                table,
                slot,
                tag,
                &entry,
                Status::Flushed,
                (table.side == Side::Receive).then_some(0),
            );
            if !tag.is_raw() {
                return Some(completion);
            }
        }
        None
    }

    /// Takes one step with the entry at the cursor, which may yield nothing to report.
    #[inline(always)]
    fn interpret(&mut self, entry: &Cqe) -> Result<Option<Completion>, &'static str> {
        let (side, failed) = match entry.opcode() {
            CqeOpcode::REQ => (Side::Send, false),
            CqeOpcode::REQ_ERR => (Side::Send, true),
            CqeOpcode::RESP_WR_IMM
            | CqeOpcode::RESP_SEND
            | CqeOpcode::RESP_SEND_IMM
            | CqeOpcode::RESP_SEND_INV => (Side::Receive, false),
            CqeOpcode::RESP_ERR => (Side::Receive, true),
            _ => return Err("unknown opcode"),
        };
        let mut status = if failed { Status::of_failure(entry) } else { Status::Success };
        let table = self.qp_table.find(entry.qpn(), side).ok_or("no such queue pair")?;
        // SAFETY: `next_leftover` forgets each table that it removes.
        unsafe { self.recent.remember(table) };
        if side == Side::Send && !failed {
            pass_silent(table, entry);
        }
        // Nothing says that a card numbers the receives that it flushes.
        let in_order = side == Side::Send || (status == Status::Flushed && table.shared.is_none());
        let request = if in_order { table.oldest().filled() } else { table.receive(entry.wqe_counter()) };
        let lead = |slot: &Slot| if side == Side::Send { slot.counter().lead_of(entry) } else { Equal };
        let Some((slot, tag, lead @ (Equal | Greater))) = request.map(|(slot, tag)| (slot, tag, lead(slot)))
        else {
            if side == Side::Receive || !table.pinging.load(Acquire) {
                return Err("no such request");
            }
            table.pinging.store(false, Release);
            self.cursor.advance();
            let ping = Completion::new(Tag::new(Operation::Ping), 0, None, entry, status);
            return Ok(Some(ping).filter(|_| failed && !table.is_retired()));
        };
        // The device fails every request from the first bad one on, so one that it passed over had succeeded.
        // After a flush that cannot be known, and only the raw layer, which must stay silent, assumes it.
        if lead == Greater && (status != Status::Flushed || tag.is_raw()) {
            status = Status::Success;
        }
        let stored = if failed || entry.opcode() == CqeOpcode::RESP_WR_IMM { 0 } else { entry.byte_cnt() };
        let completion = complete(table, slot, tag, entry, status, (side == Side::Receive).then_some(stored));
        if lead == Equal {
            self.cursor.advance();
        }
        let discarded = tag.is_raw() && table.is_retired();
        Ok(Some(completion).filter(|_| !discarded && (tag.is_reported() || status != Status::Success)))
    }
}

/// Empties the slots of the unsignalled raw requests that come first and that the success in `entry` completes.
#[inline(always)]
fn pass_silent(table: &WrTable, entry: &Cqe) {
    loop {
        let slot = table.oldest();
        let tag = slot.tag();
        if tag.is_vacant() || tag.is_reported() || slot.counter().lead_of(entry) != Greater {
            return;
        }
        drop(complete(table, slot, tag, entry, Status::Success, None));
    }
}

/// Empties `slot`, which holds `tag`, and whose request `entry` or a reset has ended. A receive has `stored` bytes.
#[inline(always)]
fn complete(
    table: &WrTable,
    slot: &Slot,
    tag: Tag,
    entry: &Cqe,
    status: Status,
    stored: Option<u32>,
) -> Completion {
    table.pass(slot);
    // SAFETY: only the poller calls this, for a slot that it saw filled and that the device is done with.
    let (id, mut buffer) = unsafe { slot.empty() };
    if let (Some(stored), Some(buffer)) = (stored, &mut buffer) {
        buffer.set_received(stored);
    }
    Completion::new(tag, id, buffer, entry, status)
}

impl Drop for Poller {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            self.handle.0.changes.close();
        }
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use hwmodel::Qpn;

    use super::*;
    use crate::error::Error;
    use crate::testing::Fabric;
    use crate::verbs::QpOptions;

    #[test]
    fn a_send_with_invalidate_completes_a_receive() {
        let domain = Fabric::virtual_time().domain().unwrap();
        let mut cq = domain.device().completion_queue(8).unwrap();
        let mut pair = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
        pair.receive(domain.buffer(8).unwrap()).unwrap();
        let mut entry = *Cqe::new().set_opcode(CqeOpcode::RESP_SEND_INV).set_qpn(Qpn(pair.number()));
        cq.as_ref().0.ring.forge(0, *entry.set_byte_cnt(5).set_immediate(0x1234));
        let received = cq.poll().unwrap();
        assert_eq!(
            (received.status(), received.data().len(), received.immediate()),
            (Status::Success, 5, None)
        );
    }

    #[test]
    fn an_entry_for_any_receive_but_the_oldest_fails_the_device() {
        for counters in [&[1][..], &[0, 0], &[0, 2]] {
            let domain = Fabric::virtual_time().domain().unwrap();
            let mut cq = domain.device().completion_queue(8).unwrap();
            let mut pair = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
            domain.buffers(3, 8).unwrap().into_iter().for_each(|buffer| pair.receive(buffer).unwrap());
            let mut entry = *Cqe::new().set_opcode(CqeOpcode::RESP_SEND).set_qpn(Qpn(pair.number()));
            for (position, &counter) in (0..).zip(counters) {
                cq.as_ref().0.ring.forge(position, *entry.set_wqe_counter(counter));
                assert_eq!(cq.poll().is_some(), position == u32::from(counter), "{counters:?}");
            }
            let failure = domain.device().check();
            assert!(matches!(failure, Err(Error::DeviceFailed(DeviceFailure::BadCompletion { .. }))));
        }
    }
}
