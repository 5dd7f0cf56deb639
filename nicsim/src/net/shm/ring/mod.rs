//! A one-way ring of frames between two functions.
//!
//! Each frame has a slot, whose tag is written last and gives its length and the lap. A short frame lies in the slot
//! itself, so that an 8-byte send crosses between cores as one cache line. A longer one lies in the bulk area, at a
//! place that the slot names. Neither end trusts what the other writes.
//!
//! A consumer that follows close behind would fight the producer for every line. So a burst goes in groups, whose
//! first tag is written after all the rest and tells the consumer how many slots it can fetch at once. And a
//! consumer that has caught up with a stream of lone frames lets it get ahead again.

#![allow(unsafe_code, reason = "frames lie in memory that another process shares")]

mod consumer;
mod producer;

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};

pub(super) use self::consumer::Consumer;
pub(super) use self::producer::Producer;
use crate::cache::{LINE, Line, prefetch};
use crate::port::MAX_FRAME_BYTES;
use crate::sys::ipc::Shareable;

/// Changes with the layout or the protocol, so that builds which disagree refuse each other's rings.
pub(super) const VERSION: u8 = 5;

const SLOTS: u32 = 256;
const SLOT_FRAME_BYTES: usize = 126;
/// The bulk area. A producer uses only the start of it, its window, and the rest takes no memory.
pub(super) const BULK_BYTES: u32 = 1 << 19;
const LEAST_WINDOW: u32 = 24 << 10;
const _: () = assert!(LEAST_WINDOW >= 2 * bulk_size(MAX_FRAME_BYTES), "or the producer could not wrap round");
/// A bulk frame starts this far into a cache line, which aligns the payload of a message's middle packets.
const BULK_SKEW: u32 = 10;
/// A group ends at this many frames, or bytes.
const GROUP_SLOTS: u32 = 16;
const GROUP_BYTES: u32 = 32 << 10;

/// The bits of a tag that hold the length. All are set for a bulk frame.
const IN_BULK: u16 = SLOT_FRAME_BYTES as u16 + 1;
/// The producer is sending much more than it receives.
const STREAMING: u16 = 1 << 7;
/// The same bit of the count of slots, which starts with it set, so that a new ring reads as empty.
const LAP: u16 = SLOTS as u16;
/// The top bits count the rest of a group.
const FOLLOWERS_SHIFT: u32 = 12;

#[repr(C, align(128))]
struct Slot {
    tag: AtomicU16,
    frame: UnsafeCell<[u8; SLOT_FRAME_BYTES]>,
}

impl Slot {
    /// A bulk frame's length, and above that its place in the count of bulk bytes.
    #[inline(always)]
    fn bulk(&self) -> &AtomicU64 {
        // SAFETY: this is the slot's second word, which a bulk frame leaves unused.
        unsafe { AtomicU64::from_ptr(self.frame.get().byte_add(6).cast()) }
    }

    /// Asks for the lines that a frame like the one with this tag would take here.
    #[inline(always)]
    fn prefetch<const FOR_WRITING: bool>(&self, tag: u16) {
        prefetch::<FOR_WRITING>(self.line(0));
        if takes_two_lines(tag) {
            prefetch::<FOR_WRITING>(self.line(1));
        }
    }

    #[inline(always)]
    fn line(&self, number: usize) -> *mut Line {
        std::ptr::from_ref(self).cast::<Line>().cast_mut().wrapping_add(number)
    }
}

/// Whether the frame with this tag reaches into its slot's second line.
#[inline(always)]
fn takes_two_lines(tag: u16) -> bool {
    (LINE as u16 - 1..IN_BULK).contains(&(tag & IN_BULK))
}

#[repr(C, align(128))]
struct CachePadded<T>(T);

/// What seldom changes.
#[repr(C)]
struct Flags {
    /// Set by either end as it leaves.
    closed: AtomicU8,
    /// Set by a consumer that can make no ring back.
    one_way: AtomicU8,
    /// Set while the consumer does not poll the ring: the bit to set in its presence page after a burst.
    notice: AtomicU64,
}

#[repr(C, align(4096))]
struct Bulk(UnsafeCell<[u8; BULK_BYTES as usize]>);

#[repr(C)]
struct Ring {
    slots: [Slot; SLOTS as usize],
    /// The consumer's [`Cursor`].
    consumed: CachePadded<AtomicU64>,
    flags: CachePadded<Flags>,
    bulk: Bulk,
}

// SAFETY: it is made of atomics and cells of bytes, for which any bytes are valid.
unsafe impl Shareable for Ring {}

/// How many slots and bulk bytes one end has passed. Both wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Cursor {
    slots: u32,
    bulk: u32,
}

impl Cursor {
    const START: Self = Self { slots: SLOTS, bulk: 0 };
}

/// The bytes that a frame takes up in the bulk area.
#[inline(always)]
const fn bulk_size(len: usize) -> u32 {
    (BULK_SKEW + len as u32).next_multiple_of(LINE as u32)
}

impl Ring {
    #[inline(always)]
    fn slot(&self, index: u32) -> &Slot {
        &self.slots[(index % SLOTS) as usize]
    }

    /// [`Slot::prefetch`] for several, short of the ring's end.
    #[inline(always)]
    fn prefetch_slots<const FOR_WRITING: bool>(&self, first: u32, count: u32, tag: u16) {
        let slots = self.slots[(first % SLOTS) as usize..].iter().take(count as usize);
        slots.for_each(|slot| slot.prefetch::<FOR_WRITING>(tag));
    }

    #[inline(always)]
    fn bulk_line(&self, offset: u32) -> *mut Line {
        self.bulk.0.get().wrapping_byte_add(offset as usize).cast()
    }

    #[inline(always)]
    fn consumed(&self) -> Cursor {
        let word = self.consumed.0.load(Ordering::Acquire);
        Cursor { slots: word as u32, bulk: (word >> 32) as u32 }
    }

    #[inline(always)]
    fn set_consumed(&self, Cursor { slots, bulk }: Cursor) {
        self.consumed.0.store(u64::from(bulk) << 32 | u64::from(slots), Ordering::Release);
    }

    fn close(&self) {
        self.flags.0.closed.store(1, Ordering::Release);
    }

    fn is_closed(&self) -> bool {
        self.flags.0.closed.load(Ordering::Acquire) != 0
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::port::{RxBurst, TxRing};

    fn take(consumer: &mut Consumer, budget: usize, expected: &mut VecDeque<Vec<u8>>) -> usize {
        consumer.receive(budget, |run| {
            while let Some(frame) = run.next() {
                assert_eq!(Some(frame), expected.pop_front().as_deref());
                if let Some(next) = expected.front().cloned()
                    && let Some(frame) = run.peek(next.len())
                {
                    assert_eq!(Some(frame), expected.pop_front().as_deref());
                    run.skip(next.len());
                }
            }
        })
    }

    #[test]
    fn frames_of_any_length_arrive_whole_and_in_order_through_a_full_ring_whose_window_changes() {
        let (mut producer, file) = Producer::create().unwrap();
        let mut consumer = Consumer::map(&file).unwrap();
        let mut random = fastrand::Rng::with_seed(7);
        let (mut expected, mut refusals, mut window) = (VecDeque::new(), 0, LEAST_WINDOW);
        for number in 0..40_000 {
            if random.u8(..) == 0 {
                window = random.choice([LEAST_WINDOW, 200_000, BULK_BYTES]).unwrap();
            }
            producer.set_window(window);
            consumer.claims = number / 1500 % 2 == 0;
            let longest = if number / 2000 % 2 == 0 { 140 } else { MAX_FRAME_BYTES };
            let frame = vec![number as u8 | 1; random.usize(..=longest)];
            while producer.reserve(frame.len()).map(|room| room.copy_from_slice(&frame)).is_none() {
                refusals += 1;
                producer.publish(random.bool());
                assert!(take(&mut consumer, random.usize(1..200), &mut expected) > 0);
            }
            producer.send();
            expected.push_back(frame);
        }
        producer.publish(false);
        take(&mut consumer, usize::MAX, &mut expected);
        assert!(expected.is_empty() && refusals > 50);

        let held = || file.metadata().unwrap().blocks() * 512;
        let least = u64::from(size_of::<Ring>() as u32 - BULK_BYTES + LEAST_WINDOW);
        producer.set_window(LEAST_WINDOW);
        assert!(held() <= least.next_multiple_of(rustix::param::page_size() as u64), "{} bytes", held());
    }
}
