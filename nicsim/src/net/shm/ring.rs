//! A one-way ring of frames between two functions.
//!
//! Each frame has a slot, whose first two bytes are written last and give its length and the lap. A short frame
//! lies in the slot itself, so that an 8-byte send crosses between cores as one cache line. A longer one lies in
//! the bulk area, at a place that both ends work out from the lengths. Neither end trusts what the other writes.
//!
//! A consumer that follows close behind would fight the producer for every line. So a burst goes in groups, whose
//! first tag is written after all the rest and tells the consumer how many slots it can fetch at once.

#![allow(unsafe_code, reason = "frames lie in memory that another process shares")]

use std::cell::UnsafeCell;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};

use super::cache::{LINE, Line, StreamingTrial, finish_streaming, prefetch, stream};
use crate::port::MAX_FRAME_BYTES;
use crate::sys::ipc::{Shareable, SharedMemory};

/// Changes with the layout or the protocol, so that builds which disagree refuse each other's rings.
pub(super) const VERSION: u8 = 4;

const SLOTS: u32 = 512;
const SLOT_FRAME_BYTES: usize = 126;
const BULK_BYTES: u32 = 1 << 19;
/// A bulk frame starts this far into a cache line, which aligns the payload of a message's middle packets.
const BULK_SKEW: u32 = 10;
/// Frames this long may be streamed, if they come in a burst.
const STREAM_FROM: usize = 2048;
/// How many slots ahead the producer asks for cache lines.
const WRITE_AHEAD: u32 = 12;
/// A group ends at this many frames, or bytes.
const GROUP_SLOTS: u32 = 16;
const GROUP_BYTES: u32 = 32 << 10;
/// A tag holds the length, then two bits that count the rest of a group in these units, then the lap.
const LENGTH_BITS: u32 = 7;
/// Stands in a tag for the length of a bulk frame, which is in the slot instead.
const IN_BULK: u16 = SLOT_FRAME_BYTES as u16 + 1;
const FOLLOWER_UNIT: u32 = 5;
/// Set in a slot's tag on even laps, so that a new ring reads as empty.
const LAP: u16 = 1 << 15;

#[repr(C, align(128))]
struct Slot {
    tag: AtomicU16,
    frame: UnsafeCell<[u8; SLOT_FRAME_BYTES]>,
}

impl Slot {
    #[inline(always)]
    fn bulk_len(&self) -> &AtomicU16 {
        // SAFETY: the frame follows the tag, so it is aligned, and a bulk frame leaves its bytes unused.
        unsafe { AtomicU16::from_ptr(self.frame.get().cast()) }
    }

    /// Asks for the lines that a frame of `len` bytes would take here.
    #[inline(always)]
    fn prefetch<const FOR_WRITING: bool>(&self, len: usize) {
        let first = std::ptr::from_ref(self).cast::<Line>();
        prefetch::<FOR_WRITING>(first);
        if (LINE - 1..=SLOT_FRAME_BYTES).contains(&len) {
            prefetch::<FOR_WRITING>(first.wrapping_add(1));
        }
    }
}

#[repr(C, align(128))]
struct CachePadded<T>(T);

#[repr(C)]
struct Ring {
    slots: [Slot; SLOTS as usize],
    /// The consumer's [`Cursor`].
    consumed: CachePadded<AtomicU64>,
    /// Set by either end as it leaves.
    closed: CachePadded<AtomicU8>,
    /// Set by a consumer that can make no ring back.
    one_way: CachePadded<AtomicU8>,
    bulk: UnsafeCell<[u8; BULK_BYTES as usize]>,
}

// SAFETY: it is made of atomics and cells of bytes, for which any bytes are valid.
unsafe impl Shareable for Ring {}

/// How many slots and bulk bytes one end has passed. Both wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Cursor {
    slots: u32,
    bulk: u32,
}

impl Cursor {
    #[inline(always)]
    fn lap(self) -> u16 {
        if self.slots & SLOTS == 0 { LAP } else { 0 }
    }

    /// Where the next frame lies if it has `len` bytes, and the cursor after it.
    #[inline(always)]
    fn place(self, ring: &Ring, len: usize) -> (*mut u8, Self) {
        let slots = self.slots.wrapping_add(1);
        if len <= SLOT_FRAME_BYTES {
            return (ring.slot(self.slots).frame.get().cast(), Self { slots, ..self });
        }
        let size = (BULK_SKEW + len as u32).next_multiple_of(LINE as u32);
        let to_end = BULK_BYTES - self.bulk % BULK_BYTES;
        let start = if size > to_end { self.bulk.wrapping_add(to_end) } else { self.bulk };
        let frame = ring.bulk.get().cast::<u8>().wrapping_add((start % BULK_BYTES + BULK_SKEW) as usize);
        (frame, Self { slots, bulk: start.wrapping_add(size) })
    }
}

impl Ring {
    #[inline(always)]
    fn slot(&self, index: u32) -> &Slot {
        &self.slots[(index % SLOTS) as usize]
    }

    fn close(&self) {
        self.closed.0.store(1, Ordering::Release);
    }

    fn is_closed(&self) -> bool {
        self.closed.0.load(Ordering::Acquire) != 0
    }
}

pub(super) struct Producer {
    ring: SharedMemory<Ring>,
    sent: Cursor,
    /// The consumer's cursor when it was last read.
    consumed: Cursor,
    reserved: Reservation,
    /// The first frame of the open group, and its tag.
    held: Option<(Cursor, u16)>,
    trial: StreamingTrial,
    /// Where a frame is built before it is streamed.
    stage: Box<[Line]>,
}

#[derive(Clone, Copy, Default)]
struct Reservation {
    len: u16,
    after: Cursor,
    mode: WriteMode,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum WriteMode {
    /// The first frame of a step, which may be all that a waiting peer gets.
    #[default]
    Alone,
    InBurst,
    /// Long and in a burst, so it counts in the streaming trial.
    Long,
    Streamed,
}

impl Producer {
    /// A new ring, and the file by which the consumer maps it.
    pub(super) fn create() -> io::Result<(Self, File)> {
        let (ring, file) = SharedMemory::anonymous()?;
        let stage = vec![Line([0; LINE]); (BULK_SKEW as usize + MAX_FRAME_BYTES).div_ceil(LINE)].into();
        Ok((
            Self {
                ring,
                sent: Cursor::default(),
                consumed: Cursor::default(),
                reserved: Reservation::default(),
                held: None,
                trial: StreamingTrial::default(),
                stage,
            },
            file,
        ))
    }

    #[inline(always)]
    fn has_room(&self, after: Cursor) -> bool {
        after.slots.wrapping_sub(self.consumed.slots) <= SLOTS
            && after.bulk.wrapping_sub(self.consumed.bulk) <= BULK_BYTES
    }

    /// Reads the consumer's cursor, and says whether it has moved.
    #[inline]
    pub(super) fn refresh(&mut self) -> bool {
        let word = self.ring.consumed.0.load(Ordering::Acquire);
        let consumed = Cursor { slots: word as u32, bulk: (word >> 32) as u32 };
        std::mem::replace(&mut self.consumed, consumed) != consumed
    }

    /// How many frames the consumer had taken when its cursor was last read. It wraps.
    pub(super) fn taken(&self) -> u32 {
        self.consumed.slots
    }

    /// Whether the consumer had taken everything when its cursor was last read.
    pub(super) fn is_drained(&self) -> bool {
        self.consumed.slots == self.sent.slots
    }

    pub(super) fn is_closed(&self) -> bool {
        self.ring.is_closed()
    }

    pub(super) fn is_one_way(&self) -> bool {
        self.ring.one_way.0.load(Ordering::Relaxed) != 0
    }

    #[inline(always)]
    pub(super) fn reserve(&mut self, len: usize, in_burst: bool) -> Option<&mut [u8]> {
        assert!(len <= MAX_FRAME_BYTES);
        let (frame, after) = self.sent.place(&self.ring, len);
        if !(self.has_room(after) || self.refresh() && self.has_room(after)) {
            return None;
        }
        let mode = match in_burst {
            false => WriteMode::Alone,
            true if len < STREAM_FROM => WriteMode::InBurst,
            true if self.trial.begin() => WriteMode::Streamed,
            true => WriteMode::Long,
        };
        self.reserved = Reservation { len: len as u16, after, mode };
        let frame = if mode == WriteMode::Streamed {
            self.stage.as_mut_ptr().cast::<u8>().wrapping_add(BULK_SKEW as usize)
        } else {
            frame
        };
        // SAFETY: the stage holds any frame. `place` stays inside the ring, and the consumer is done with those
        // bytes until they are sent.
        Some(unsafe { std::slice::from_raw_parts_mut(frame, len) })
    }

    /// A frame in a burst may be held back until [`publish`](Self::publish).
    #[inline(always)]
    pub(super) fn send(&mut self) {
        let Reservation { len, after, mode } = self.reserved;
        let tag = self.sent.lap() | len.min(IN_BULK);
        if len >= IN_BULK {
            self.ring.slot(self.sent.slots).bulk_len().store(len, Ordering::Relaxed);
        }
        if mode == WriteMode::Alone {
            self.ring.slot(self.sent.slots).tag.store(tag, Ordering::Release);
            self.sent = after;
            return;
        }
        if mode != WriteMode::InBurst {
            self.finish_long_frame();
        }
        let (first, _) = *self.held.get_or_insert((self.sent, tag));
        if first != self.sent {
            self.ring.slot(self.sent.slots).tag.store(tag, Ordering::Relaxed);
        }
        self.sent = after;
        // Not for a lone frame: the consumer would then miss on each slot that it first polls.
        self.ring.slot(after.slots.wrapping_add(WRITE_AHEAD)).prefetch::<true>(len.into());
        if after.slots.wrapping_sub(first.slots) == GROUP_SLOTS
            || after.bulk.wrapping_sub(first.bulk) >= GROUP_BYTES
        {
            self.publish();
        }
    }

    /// Lets the consumer see the frames that were held back.
    #[inline]
    pub(super) fn publish(&mut self) {
        if let Some((first, tag)) = self.held.take() {
            let followers = (self.sent.slots.wrapping_sub(first.slots) - 1) / FOLLOWER_UNIT;
            finish_streaming();
            self.ring.slot(first.slots).tag.store(tag | (followers as u16) << LENGTH_BITS, Ordering::Release);
        }
    }

    #[inline(never)]
    fn finish_long_frame(&mut self) {
        if self.reserved.mode == WriteMode::Streamed {
            let len = usize::from(self.reserved.len);
            let first = self.sent.place(&self.ring, len).0.wrapping_sub(BULK_SKEW as usize).cast::<Line>();
            let lines = (BULK_SKEW as usize + len).div_ceil(LINE);
            // SAFETY: `reserve` found room for the frame, which takes up these whole lines of the bulk area.
            stream(&self.stage[..lines], unsafe { std::slice::from_raw_parts_mut(first, lines) });
        }
        self.trial.end();
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.ring.close();
    }
}

pub(super) struct Consumer {
    ring: SharedMemory<Ring>,
    taken: Cursor,
}

impl Consumer {
    pub(super) fn map(file: &File) -> io::Result<Self> {
        Ok(Self { ring: SharedMemory::map_sealed(file)?, taken: Cursor::default() })
    }

    pub(super) fn declare_one_way(&self) {
        self.ring.one_way.0.store(1, Ordering::Relaxed);
    }

    /// The next frame's tag without its lap, if there is a frame.
    #[inline(always)]
    fn peek(&self) -> Option<u16> {
        let tag = self.ring.slot(self.taken.slots).tag.load(Ordering::Acquire);
        (tag & LAP == self.taken.lap()).then_some(tag & !LAP)
    }

    #[inline(always)]
    pub(super) fn has_frame(&self) -> bool {
        self.peek().is_some()
    }

    /// Hands over up to `budget` frames, and returns how many.
    #[inline(always)]
    pub(super) fn receive(&mut self, budget: usize, deliver: &mut impl FnMut(&[u8])) -> usize {
        let mut count = 0;
        while count < budget
            && let Some(tag) = self.peek()
        {
            let len = match tag % (1 << LENGTH_BITS) {
                IN_BULK => MAX_FRAME_BYTES
                    .min(self.ring.slot(self.taken.slots).bulk_len().load(Ordering::Relaxed).into()),
                len => len.into(),
            };
            let (frame, after) = self.taken.place(&self.ring, len);
            for follower in 0..u32::from(tag >> LENGTH_BITS & 3) * FOLLOWER_UNIT {
                self.ring.slot(after.slots.wrapping_add(follower)).prefetch::<false>(len);
            }
            // SAFETY: `place` stays inside the ring, and the producer leaves these bytes alone until the cursor has
            // passed them. One that does not can garble the frame, but no length is read twice.
            deliver(unsafe { std::slice::from_raw_parts(frame, len) });
            self.taken = after;
            self.ring
                .consumed
                .0
                .store(u64::from(after.bulk) << 32 | u64::from(after.slots), Ordering::Release);
            count += 1;
        }
        count
    }

    pub(super) fn is_closed(&self) -> bool {
        self.ring.is_closed()
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.ring.close();
    }
}

#[cfg(test)]
mod tests {
    use quickcheck::{Arbitrary, Gen};

    use super::*;

    #[test]
    fn frames_of_any_length_arrive_whole_and_in_order_through_a_full_ring() {
        let (mut producer, file) = Producer::create().unwrap();
        let mut consumer = Consumer::map(&file).unwrap();
        let random = &mut Gen::from_size_and_seed(100, 7);
        let (mut expected, mut refusals) = (std::collections::VecDeque::new(), 0);
        for number in 0..20_000 {
            let longest = if number / 2000 % 2 == 0 { 140 } else { MAX_FRAME_BYTES };
            let frame = vec![number as u8; usize::from(u16::arbitrary(random)) % (longest + 1)];
            while producer.reserve(frame.len(), true).map(|room| room.copy_from_slice(&frame)).is_none() {
                refusals += 1;
                producer.publish();
                let budget = 1 + usize::from(u8::arbitrary(random));
                assert!(
                    consumer.receive(budget, &mut |got| assert_eq!(Some(got.to_vec()), expected.pop_front()))
                        > 0
                );
            }
            producer.send();
            expected.push_back(frame);
        }
        producer.publish();
        assert_eq!(consumer.receive(usize::MAX, &mut |_| ()), expected.len());
        assert!(refusals > 50);
    }
}
