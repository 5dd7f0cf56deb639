//! The tables that a poller has used lately, so that most entries need no search for theirs.

#![allow(unsafe_code, reason = "remembers tables by address")]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::compiler_fence;

use hwmodel::cqe::{Cqe, CqeOpcode};

use crate::hca::queues::Ending;
use crate::verbs::queue::{Side, WrTable};

type Sides = [NonNull<WrTable>; 2];

pub(super) struct Recent {
    /// Those of the last entries.
    last: Sides,
    /// By the low bits of the queue pair's number, which devices hand out in turn.
    by_number: Box<[Sides]>,
    /// One less than its length, which is a power of two.
    mask: u32,
    /// It stands in every empty place, and matches no entry.
    blank: Arc<WrTable>,
}

impl Recent {
    pub(super) fn new() -> Self {
        let blank = WrTable::blank();
        let last = [NonNull::from(&*blank); 2];
        Self { last, by_number: Box::new([last]), mask: 0, blank }
    }

    /// The table that was last found on this side.
    #[inline(always)]
    pub(super) fn last<'a>(&self, side: Side) -> &'a WrTable {
        // SAFETY: a table is forgotten before it is dropped, and no caller keeps one across that.
        unsafe { self.last[side as usize].as_ref() }
    }

    /// The table for `entry` on this side, if it is a recent one.
    #[inline(always)]
    pub(super) fn find<'a>(&mut self, entry: &Cqe, ending: Ending, side: Side) -> Option<&'a WrTable> {
        if self.last(side).is_named_by(entry) {
            return Some(self.last(side));
        }
        if side == Side::Send && ending.opcode() != CqeOpcode::REQ {
            return None;
        }
        // The entry is loaded afresh, which saves the first comparison a copy.
        compiler_fence(Acquire);
        // SAFETY: the mask keeps the index within the length.
        self.last[side as usize] =
            unsafe { self.by_number.get_unchecked((entry.qpn().0 & self.mask) as usize) }[side as usize];
        Some(self.last(side)).filter(|table| table.is_named_by(entry))
    }

    /// # Safety
    ///
    /// The table is [forgotten](Self::forget) before it is dropped.
    pub(super) unsafe fn remember(&mut self, table: &WrTable) {
        self.last[table.side as usize] = table.into();
        *self.place(table) = table.into();
    }

    pub(super) fn forget(&mut self, table: &WrTable) {
        self.last = [NonNull::from(&*self.blank); 2];
        *self.place(table) = self.last[0];
    }

    fn place(&mut self, table: &WrTable) -> &mut NonNull<WrTable> {
        &mut self.by_number[(table.number.0 & self.mask) as usize][table.side as usize]
    }

    /// Makes room for `tables`, and for the numbers between theirs that other completion queues have.
    pub(super) fn reserve(&mut self, tables: usize) {
        let len = (4 * tables).next_power_of_two();
        if len > self.by_number.len() {
            (self.by_number, self.mask) =
                (vec![[NonNull::from(&*self.blank); 2]; len].into(), len as u32 - 1);
        }
    }
}
