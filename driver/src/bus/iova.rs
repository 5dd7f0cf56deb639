//! Hands out ranges of the device's address space.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use hwmodel::Iova;

/// Low addresses stay unmapped, so that a null pointer in a descriptor faults.
const LOWEST: u64 = 1 << 20;
/// Below this lie most bridges' windows, and what firmware has set aside. It is used only by a narrow IOMMU.
const PREFERRED: u64 = 1 << 32;
/// The room above [`PREFERRED`] that makes the rest unnecessary.
const PLENTY: u64 = 16 << 30;
/// Keeps the arithmetic clear of overflow.
const END: u64 = 1 << 63;

/// What is left of `ranges` outside `holes`.
pub(super) fn without(
    ranges: Vec<RangeInclusive<u64>>,
    holes: &[RangeInclusive<u64>],
) -> Vec<RangeInclusive<u64>> {
    holes.iter().fold(ranges, |ranges, hole| {
        let parts = |range: RangeInclusive<u64>| {
            let below = hole.start().checked_sub(1).map(|last| *range.start()..=last.min(*range.end()));
            let above = hole.end().checked_add(1).map(|first| first.max(*range.start())..=*range.end());
            below.into_iter().chain(above)
        };
        ranges.into_iter().flat_map(parts).filter(|part| !part.is_empty()).collect()
    })
}

/// A best-fit allocator. Each call takes time logarithmic in the number of free ranges.
pub(crate) struct IovaAllocator {
    /// The length of each free range, by its start.
    by_start: BTreeMap<u64, u64>,
    /// The same ranges, as length and start.
    by_len: BTreeSet<(u64, u64)>,
}

impl IovaAllocator {
    /// An allocator that keeps to `ranges`, which must not overlap.
    pub(crate) fn new(ranges: impl IntoIterator<Item = RangeInclusive<u64>>) -> Self {
        let mut allocator = Self { by_start: BTreeMap::new(), by_len: BTreeSet::new() };
        let ranges: Vec<Range<u64>> =
            ranges.into_iter().map(|range| *range.start()..END.min(range.end().saturating_add(1))).collect();
        let room: u64 = ranges.iter().map(|range| range.end.saturating_sub(range.start.max(PREFERRED))).sum();
        let lowest = if room >= PLENTY { PREFERRED } else { LOWEST };
        ranges.into_iter().for_each(|range| allocator.insert(lowest.max(range.start), range.end));
        allocator
    }

    /// Takes `len` bytes at a multiple of `align`.
    pub(crate) fn allocate(&mut self, len: u64, align: u64) -> Option<Iova> {
        let smallest = |len| self.by_len.range((len, 0)..).next().copied();
        let fits = |&(room, start): &(u64, u64)| start.next_multiple_of(align) - start <= room - len;
        // The tightest range may be misaligned. One with `align` to spare cannot be.
        let (room, free) = smallest(len).filter(fits).or_else(|| smallest(len.checked_add(align - 1)?))?;
        let start = free.next_multiple_of(align);
        self.remove(free, room);
        self.insert(free, start);
        self.insert(start + len, free + room);
        Some(Iova(start))
    }

    /// Gives back what `allocate` gave.
    pub(crate) fn release(&mut self, iova: Iova, len: u64) {
        let (mut start, mut end) = (iova.0, iova.0 + len);
        if let Some((&before, &room)) = self.by_start.range(..start).next_back()
            && before + room == start
        {
            self.remove(before, room);
            start = before;
        }
        if let Some(&room) = self.by_start.get(&end) {
            self.remove(end, room);
            end += room;
        }
        self.insert(start, end);
    }

    fn insert(&mut self, start: u64, end: u64) {
        if start < end {
            self.by_start.insert(start, end - start);
            self.by_len.insert((end - start, start));
        }
    }

    fn remove(&mut self, start: u64, len: u64) {
        self.by_start.remove(&start);
        self.by_len.remove(&(len, start));
    }
}

#[cfg(test)]
mod tests {
    use quickcheck::{Arbitrary, Gen};

    use super::*;

    const MIB: u64 = 1 << 20;
    const WITH_HOLE: [RangeInclusive<u64>; 2] = [0..=5 * MIB - 1, 6 * MIB..=16 * MIB - 1];

    #[test]
    fn ranges_are_aligned_disjoint_and_inside_the_window() {
        for seed in 0..20 {
            let mut random = Gen::from_size_and_seed(100, seed);
            let mut pick = |below: u64| u64::from(u32::arbitrary(&mut random)) % below;
            let mut allocator = IovaAllocator::new(WITH_HOLE);
            let mut live: Vec<(u64, u64)> = Vec::new();
            for _ in 0..500 {
                let (len, align) = ((1 + pick(64)) * 4096, 4096 << pick(9));
                if let Some(Iova(start)) = allocator.allocate(len, align) {
                    let inside = |range: &RangeInclusive<u64>| {
                        range.contains(&start) && start + len - 1 <= *range.end()
                    };
                    assert!(
                        start >= LOWEST && start % align == 0 && WITH_HOLE.iter().any(inside),
                        "seed {seed}"
                    );
                    assert!(live.iter().all(|&(s, l)| start + len <= s || s + l <= start), "seed {seed}");
                    live.push((start, len));
                }
                if pick(3) == 0 && !live.is_empty() {
                    let (start, len) = live.swap_remove(pick(live.len() as u64) as usize);
                    allocator.release(Iova(start), len);
                }
            }
            live.into_iter().for_each(|(start, len)| allocator.release(Iova(start), len));
            assert_eq!(allocator.by_len, IovaAllocator::new(WITH_HOLE).by_len, "seed {seed}");
        }
    }

    #[test]
    fn a_request_larger_than_any_range_is_refused() {
        let mut allocator = IovaAllocator::new(WITH_HOLE);
        assert_eq!(allocator.allocate(11 * MIB, 4096), None);
        assert_eq!(allocator.allocate(u64::MAX, 4096), None);
        assert_eq!(allocator.allocate(10 * MIB, 2 * MIB), Some(Iova(6 * MIB)));
    }

    #[test]
    fn the_whole_64_bit_space_is_a_valid_window() {
        assert_eq!(IovaAllocator::new([0..=u64::MAX]).allocate(4096, 2 * MIB), Some(Iova(PREFERRED)));
    }

    #[test]
    fn holes_are_cut_out_wherever_they_lie() {
        let holes = [0..=4, 20..=29, 22..=23, 45..=64, 200..=u64::MAX];
        assert_eq!(without(vec![0..=49, 60..=99, 300..=399], &holes), [5..=19, 30..=44, 65..=99]);
    }
}
