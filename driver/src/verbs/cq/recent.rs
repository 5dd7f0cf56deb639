//! The tables that a poller has used lately, so that most entries need no search for theirs.
//!
//! What it gives is a guess, which the caller checks against the entry.

#![allow(unsafe_code, reason = "remembers tables by address")]

use std::ptr::NonNull;
use std::sync::Arc;

use hwmodel::Qpn;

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

    #[inline(always)]
    pub(super) fn last<'a>(&self, side: Side) -> &'a WrTable {
        // SAFETY: a table is forgotten before it is dropped, and no caller keeps this across that.
        unsafe { self.last[side as usize].as_ref() }
    }

    /// Makes the guess for `number` the last table.
    #[inline(always)]
    pub(super) fn switch<'a>(&mut self, number: Qpn, side: Side) -> &'a WrTable {
        // SAFETY: the mask keeps the index within the length.
        self.last[side as usize] =
            unsafe { self.by_number.get_unchecked((number.0 & self.mask) as usize) }[side as usize];
        self.last(side)
    }

    /// # Safety
    ///
    /// The table is [forgotten](Self::forget) before it is dropped.
    pub(super) unsafe fn remember(&mut self, table: &WrTable) {
        self.last[table.side as usize] = table.into();
        *self.place(table) = table.into();
    }

    pub(super) fn forget(&mut self, table: &WrTable) {
        self.forget_last();
        *self.place(table) = self.last[0];
    }

    #[inline(always)]
    pub(super) fn forget_last(&mut self) {
        self.last = [NonNull::from(&*self.blank); 2];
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
