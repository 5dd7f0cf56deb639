//! The end of a ring that reads frames.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use super::{
    BULK_BYTES, BULK_SKEW, Cursor, FOLLOWERS_SHIFT, GROUP_BYTES, IN_BULK, LAP, Ring, SLOT_FRAME_BYTES,
    STREAMING, bulk_size, takes_two_lines,
};
use crate::cache::{LINE, Line, claiming_pays, prefetch_lines};
use crate::port::{MAX_FRAME_BYTES, RxBurst};
use crate::sys::ipc::SharedMemory;

/// How long a consumer that has caught up with a stream leaves the producer's next slot alone.
const SLIP: Duration = Duration::from_micros(2);
/// After so many runs of one frame the stream is a slow one, and only one run in [`SLOW_SLIPS`] is followed by a slip.
const SLOW_AFTER: u32 = 4;
const SLOW_SLIPS: u32 = 32;

pub(in crate::net::shm) struct Consumer {
    ring: SharedMemory<Ring>,
    taken: Cursor,
    /// When it caught up with a stream, during a slip.
    caught_up: Option<Instant>,
    /// How many of a stream's runs in a row have had one frame.
    lone_runs: u32,
    /// See [`claiming_pays`].
    pub(super) claims: bool,
}

/// Frames that follow each other in a ring.
pub(in crate::net::shm) struct Run<'a> {
    ring: &'a Ring,
    /// Past the frame that was given out last.
    taken: Cursor,
    /// The count of slots at which the budget is spent.
    end: u32,
    /// The count of bulk bytes that the producer has been told of.
    released: u32,
    /// The bits of all its tags.
    tags: u16,
    claims: bool,
    /// The lines of the last frame that are to be claimed once it has been read, besides that of its tag.
    spent: (*mut Line, usize),
}

/// The tag of the frame that `slots` others come before, if it has been sent. Its lap is taken off.
#[inline(always)]
fn peek(ring: &Ring, slots: u32) -> Option<u16> {
    let tag = ring.slot(slots).tag.load(Acquire) ^ slots as u16 & LAP;
    (tag & LAP == 0).then_some(tag)
}

impl Consumer {
    pub(in crate::net::shm) fn map(file: &File) -> io::Result<Self> {
        Ok(Self {
            ring: SharedMemory::map_sealed(file)?,
            taken: Cursor::START,
            caught_up: None,
            lone_runs: 0,
            claims: claiming_pays(),
        })
    }

    pub(in crate::net::shm) fn declare_one_way(&self) {
        self.ring.flags.0.one_way.store(1, Relaxed);
    }

    /// Asks the producer to set this bit of the presence page after each burst, or with zero not to. A frame that
    /// came too early for that shows in [`has_frame`](Self::has_frame) afterwards.
    pub(in crate::net::shm) fn set_notice(&self, bit: u64) {
        self.ring.flags.0.notice.store(bit, Relaxed);
        fence(SeqCst);
    }

    /// How many frames it has taken. It wraps.
    pub(in crate::net::shm) fn taken(&self) -> u32 {
        self.taken.slots
    }

    #[inline(always)]
    pub(in crate::net::shm) fn has_frame(&self) -> bool {
        peek(&self.ring, self.taken.slots).is_some()
    }

    /// Like [`has_frame`](Self::has_frame), for a caller that asks again and again. It says no during a slip.
    #[inline(always)]
    pub(in crate::net::shm) fn poll(&mut self) -> bool {
        !(self.caught_up.is_some() && self.is_slipping()) && self.has_frame()
    }

    #[cold]
    fn is_slipping(&mut self) -> bool {
        self.caught_up.take_if(|then| then.elapsed() >= SLIP).is_none()
    }

    #[inline(never)]
    fn catch_up(&mut self, frames: usize) {
        self.lone_runs = if frames == 1 { self.lone_runs.wrapping_add(1) } else { 0 };
        self.caught_up =
            (self.lone_runs < SLOW_AFTER || self.lone_runs.is_multiple_of(SLOW_SLIPS)).then(Instant::now);
    }

    /// Lets `deliver` take up to `budget` frames, and returns how many it took.
    #[inline(always)]
    pub(in crate::net::shm) fn receive(
        &mut self,
        budget: usize,
        deliver: impl FnOnce(&mut Run<'_>),
    ) -> usize {
        let (ring, start) = (&*self.ring, self.taken);
        let end = start.slots.wrapping_add(budget.min(u32::MAX as usize) as u32);
        let mut run = Run {
            ring,
            taken: start,
            end,
            released: start.bulk,
            tags: 0,
            claims: self.claims,
            spent: (std::ptr::null_mut(), 0),
        };
        deliver(&mut run);
        run.claim_spent();
        self.taken = run.taken;
        ring.set_consumed(run.taken);
        let count = run.taken.slots.wrapping_sub(start.slots) as usize;
        if run.tags & STREAMING != 0 && count < budget {
            self.catch_up(count);
        }
        count
    }

    pub(in crate::net::shm) fn is_closed(&self) -> bool {
        self.ring.is_closed()
    }
}

impl Run<'_> {
    #[inline(always)]
    fn claim_spent(&mut self) {
        if self.spent.1 != 0 {
            for line in 0..std::mem::take(&mut self.spent.1) {
                // SAFETY: they lie inside the ring, the frame is no longer lent, and the cursor has yet to pass them.
                unsafe { self.spent.0.add(line).cast::<u8>().write_volatile(0) };
            }
        }
    }

    /// `tag` is the next frame's.
    #[cold]
    #[inline(never)]
    fn prefetch_group(&self, tag: u16) {
        self.ring.prefetch_slots::<false>(
            self.taken.slots.wrapping_add(1),
            (tag >> FOLLOWERS_SHIFT).into(),
            tag,
        );
    }

    /// For a frame that starts a group, or that does not lie in the first line of its slot.
    #[inline(never)]
    fn locate(&mut self, tag: u16) -> (*const u8, usize) {
        let slot = self.ring.slot(self.taken.slots);
        if tag >> FOLLOWERS_SHIFT != 0 {
            self.prefetch_group(tag);
        }
        if tag & IN_BULK == IN_BULK {
            return self.next_bulk();
        }
        self.spent = (slot.line(1), usize::from(self.claims && takes_two_lines(tag)));
        (slot.frame.get().cast_const().cast(), (tag & IN_BULK).into())
    }

    #[inline(always)]
    fn next_bulk(&mut self) -> (*const u8, usize) {
        if self.taken.bulk.wrapping_sub(self.released) >= GROUP_BYTES {
            self.released = self.taken.bulk;
            self.ring.set_consumed(self.taken);
        }
        let word = self.ring.slot(self.taken.slots).bulk().load(Relaxed);
        let (start, len) = ((word >> 32) as u32, usize::from(word as u16).min(MAX_FRAME_BYTES));
        let size = bulk_size(len);
        let first = self.ring.bulk_line((start % BULK_BYTES).min(BULK_BYTES - size));
        prefetch_lines::<false>(first, size as usize / LINE);
        self.spent = (first, if self.claims { size as usize / LINE } else { 0 });
        self.taken.bulk = start.wrapping_add(size);
        (first.cast::<u8>().wrapping_add(BULK_SKEW as usize), len)
    }
}

impl RxBurst for Run<'_> {
    #[inline(always)]
    fn next(&mut self) -> Option<&[u8]> {
        self.claim_spent();
        let slots = self.taken.slots;
        if slots == self.end {
            return None;
        }
        let (slot, tag) = (self.ring.slot(slots), peek(self.ring, slots)?);
        if self.claims {
            slot.tag.store(slots as u16 & LAP, Relaxed);
        }
        self.tags |= tag;
        let (frame, len) = match usize::from(tag & !STREAMING) {
            len if len <= LINE - size_of_val(&tag) => (slot.frame.get().cast_const().cast(), len),
            _ => self.locate(tag),
        };
        self.taken.slots = slots.wrapping_add(1);
        // SAFETY: the frame lies inside the ring, and the producer leaves these bytes alone until the cursor has
        // passed them. One that does not can garble the frame, but no length is read twice.
        Some(unsafe { std::slice::from_raw_parts(frame, len) })
    }

    #[inline(always)]
    fn peek(&self, len: usize) -> Option<&[u8]> {
        let slots = self.taken.slots;
        let slot = self.ring.slot(slots);
        if len > SLOT_FRAME_BYTES || slots == self.end {
            return None;
        }
        let tag = slot.tag.load(Acquire);
        let found = tag & (LAP | IN_BULK) == slots as u16 & LAP | len as u16;
        if found && tag >> FOLLOWERS_SHIFT != 0 {
            self.prefetch_group(tag);
        }
        // SAFETY: as in `next`.
        found.then(|| unsafe { std::slice::from_raw_parts(slot.frame.get().cast_const().cast(), len) })
    }

    #[inline(always)]
    fn skip(&mut self, len: usize) {
        let (slots, slot) = (self.taken.slots, self.ring.slot(self.taken.slots));
        if self.claims {
            slot.tag.store(slots as u16 & LAP, Relaxed);
            if takes_two_lines(len as u16) {
                // SAFETY: as in `claim_spent`.
                unsafe { slot.line(1).cast::<u8>().write_volatile(0) };
            }
        }
        self.taken.slots = slots.wrapping_add(1);
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.ring.close();
    }
}
