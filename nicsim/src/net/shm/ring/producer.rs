//! The end of a ring that writes frames.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::{
    BULK_BYTES, BULK_SKEW, Cursor, FOLLOWERS_SHIFT, GROUP_BYTES, GROUP_SLOTS, IN_BULK, LAP, LEAST_WINDOW,
    Ring, SLOT_FRAME_BYTES, SLOTS, STREAMING, bulk_size,
};
use crate::cache::{LINE, prefetch_lines};
use crate::port::{MAX_FRAME_BYTES, TxRing};
use crate::sys::ipc::SharedMemory;

/// How many slots ahead the producer asks for cache lines, except for a lone frame: the consumer would then miss on
/// each slot that it first polls.
const WRITE_AHEAD: u32 = GROUP_SLOTS;
/// A lone bulk frame starts at a multiple of this, which the consumer's prefetchers do not cross.
const PREFETCH_REACH: u32 = 4096;
/// In a smaller window, that would leave room for too few.
const ROOMY_WINDOW: u32 = 32 * PREFETCH_REACH;

pub(in crate::net::shm) struct Producer {
    ring: SharedMemory<Ring>,
    sent: Cursor,
    /// The consumer's cursor when it was last read.
    consumed: Cursor,
    /// The length of the reserved frame.
    reserved: usize,
    /// Where the open group starts, the tag of its first frame, and the slot at which it must end.
    group: u32,
    held: u32,
    group_end: u32,
    /// [`STREAMING`] or zero.
    streaming: u32,
    /// The next frame is the first of its burst, and no stream follows it.
    lone: bool,
    bulk: Window,
}

/// The part of the bulk area that is in use.
struct Window {
    /// Where the reserved frame starts in the count of bulk bytes.
    start: u32,
    /// Bytes since a bulk frame last started a group.
    grouped: u32,
    len: u32,
    /// How far into the area pages may have been written.
    touched: u32,
    /// Frames before this count may lie beyond the window.
    narrowed_at: u32,
}

impl Producer {
    /// A new ring, and the file by which the consumer maps it.
    pub(in crate::net::shm) fn create() -> io::Result<(Self, File)> {
        let (ring, file) = SharedMemory::<Ring>::anonymous()?;
        ring.set_consumed(Cursor::START);
        let bulk = Window { start: 0, grouped: 0, len: LEAST_WINDOW, touched: 0, narrowed_at: 0 };
        let (start, group_end) = (Cursor::START, Cursor::START.slots + 1);
        let producer = Self {
            ring,
            sent: start,
            consumed: start,
            reserved: 0,
            group: start.slots,
            held: 0,
            group_end,
            streaming: 0,
            lone: true,
            bulk,
        };
        Ok((producer, file))
    }

    /// Reads the consumer's cursor.
    #[inline]
    pub(in crate::net::shm) fn refresh(&mut self) {
        self.consumed = self.ring.consumed();
    }

    /// How many frames the consumer had taken when its cursor was last read. It wraps.
    pub(in crate::net::shm) fn taken(&self) -> u32 {
        self.consumed.slots
    }

    /// A count that changes with each bulk frame.
    pub(in crate::net::shm) fn bulk_sent(&self) -> u32 {
        self.sent.bulk
    }

    /// Whether the consumer had taken everything when its cursor was last read.
    pub(in crate::net::shm) fn is_drained(&self) -> bool {
        self.consumed.slots == self.sent.slots
    }

    pub(in crate::net::shm) fn is_closed(&self) -> bool {
        self.ring.is_closed()
    }

    pub(in crate::net::shm) fn is_one_way(&self) -> bool {
        self.ring.flags.0.one_way.load(Relaxed) != 0
    }

    /// Zero while the consumer polls the ring. A fence must lie between a burst and this.
    #[inline(always)]
    pub(in crate::net::shm) fn notice(&self) -> u64 {
        self.ring.flags.0.notice.load(Relaxed)
    }

    /// Uses so many bytes of the bulk area from now on. The first call that finds the rest read frees its pages.
    pub(in crate::net::shm) fn set_window(&mut self, bytes: u32) {
        let (bulk, window) =
            (&mut self.bulk, bytes.clamp(LEAST_WINDOW, BULK_BYTES) & !(align_of::<Ring>() as u32 - 1));
        if window < std::mem::replace(&mut bulk.len, window) {
            bulk.narrowed_at = self.sent.bulk;
        }
        if bulk.touched <= window {
            return;
        }
        self.consumed = self.ring.consumed();
        if self.sent.bulk.wrapping_sub(self.consumed.bulk) <= self.sent.bulk.wrapping_sub(bulk.narrowed_at) {
            self.ring.discard_from(offset_of!(Ring, bulk) + window as usize);
            bulk.touched = window;
        }
    }

    /// Ends a burst, and lets the consumer see the frames that were held back. `streaming` says that the next
    /// is expected before an answer is. Returns whether the burst had any.
    #[inline(always)]
    pub(in crate::net::shm) fn publish(&mut self, streaming: bool) -> bool {
        if self.sent.slots != self.group {
            self.end_group();
        } else if self.group_end == self.sent.slots.wrapping_add(1) {
            // Only a burst's first group is so short.
            return false;
        }
        self.group_end = self.sent.slots.wrapping_add(1);
        (self.streaming, self.lone) = (if streaming { STREAMING.into() } else { 0 }, !streaming);
        true
    }

    #[inline(always)]
    fn end_group(&mut self) {
        let (first, count) = (self.group, self.sent.slots.wrapping_sub(self.group));
        let tag = (self.held | self.streaming | count.wrapping_sub(1) << FOLLOWERS_SHIFT) as u16;
        self.ring.slot(first).tag.store(tag, Release);
        if !std::mem::take(&mut self.lone) && count == 1 {
            self.ring.slot(first.wrapping_add(WRITE_AHEAD)).prefetch::<true>(tag);
        } else if count > 1 {
            self.ring.prefetch_slots::<true>(first.wrapping_add(WRITE_AHEAD), count, tag);
        }
        (self.group, self.group_end) = (self.sent.slots, self.sent.slots.wrapping_add(GROUP_SLOTS));
    }

    /// Where the next bulk frame starts, if it takes up `size` bytes.
    #[inline(always)]
    fn place(&self, size: u32, lone: bool) -> u32 {
        let (lap, offset) = (self.sent.bulk - self.sent.bulk % BULK_BYTES, self.sent.bulk % BULK_BYTES);
        let offset = if lone && self.bulk.len >= ROOMY_WINDOW {
            offset.next_multiple_of(PREFETCH_REACH)
        } else {
            offset
        };
        lap.wrapping_add(if offset + size > self.bulk.len { BULK_BYTES } else { offset })
    }

    #[inline(always)]
    fn has_room(&self, start: u32, size: u32) -> bool {
        start.wrapping_add(size).wrapping_sub(self.consumed.bulk) <= BULK_BYTES
    }

    /// Null if there is no room.
    #[inline(never)]
    fn reserve_bulk(&mut self, len: usize) -> *mut u8 {
        assert!(len <= MAX_FRAME_BYTES);
        let size = bulk_size(len);
        let start = self.place(size, self.lone);
        if !self.has_room(start, size) {
            self.refresh();
            if !self.has_room(start, size) {
                return std::ptr::null_mut();
            }
        }
        (self.bulk.start, self.bulk.touched) = (start, self.bulk.touched.max(start % BULK_BYTES + size));
        self.ring.bulk_line(start % BULK_BYTES).cast::<u8>().wrapping_add(BULK_SKEW as usize)
    }

    #[inline(never)]
    fn send_bulk(&mut self) {
        let (start, size, lone) = (self.bulk.start, bulk_size(self.reserved), self.lone);
        self.ring.slot(self.sent.slots).bulk().store(u64::from(start) << 32 | self.reserved as u64, Relaxed);
        self.sent.bulk = start.wrapping_add(size);
        self.bulk.grouped = size + if self.sent.slots == self.group { 0 } else { self.bulk.grouped };
        if self.bulk.grouped >= GROUP_BYTES {
            (self.group_end, self.bulk.grouped) = (self.sent.slots.wrapping_add(1), 0);
        }
        self.tag_slot(IN_BULK.into());
        // The next is likely to be as long, and then need not wait to take its lines from the consumer.
        let next = self.place(size, lone);
        if self.has_room(next, size) {
            prefetch_lines::<true>(self.ring.bulk_line(next % BULK_BYTES), size as usize / LINE);
        }
    }

    #[inline(always)]
    fn tag_slot(&mut self, len: usize) {
        let slot = self.sent.slots;
        let tag = slot as u16 & LAP | len as u16;
        if slot == self.group {
            self.held = tag.into();
        } else {
            self.ring.slot(slot).tag.store(tag, Relaxed);
        }
        self.sent.slots = slot.wrapping_add(1);
        if self.sent.slots == self.group_end {
            self.end_group();
        }
    }
}

impl TxRing for Producer {
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        if self.sent.slots.wrapping_sub(self.consumed.slots) >= SLOTS {
            std::hint::cold_path();
            self.refresh();
            if self.sent.slots.wrapping_sub(self.consumed.slots) >= SLOTS {
                return None;
            }
        }
        self.reserved = len;
        let frame = match len {
            ..=SLOT_FRAME_BYTES => self.ring.slot(self.sent.slots).frame.get().cast(),
            _ => std::ptr::NonNull::new(self.reserve_bulk(len))?.as_ptr(),
        };
        // SAFETY: the slot and the window each hold their frames, and the consumer is done with those
        // bytes until they are sent.
        Some(unsafe { std::slice::from_raw_parts_mut(frame, len) })
    }

    /// The first frame of a burst may be all that a waiting peer gets, and goes at once. Others may be held back until
    /// [`publish`](Self::publish).
    #[inline(always)]
    fn send(&mut self) {
        match self.reserved {
            len @ ..=SLOT_FRAME_BYTES => self.tag_slot(len),
            _ => self.send_bulk(),
        }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.ring.close();
    }
}
