//! Counts how many ranges cover each address.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each key holds the count from there to the next key. Neighbours differ, so no range leaves a trace once removed.
pub(super) struct RangeCounts(BTreeMap<usize, usize>);

impl RangeCounts {
    pub(super) const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(super) fn add(&mut self, range: &Range<usize>) {
        self.split(range);
        self.0.range_mut(range.clone()).for_each(|(_, count)| *count += 1);
        self.merge(range);
    }

    /// Takes back a range that was added, and reports each part of it that nothing covers any more.
    pub(super) fn remove(&mut self, range: &Range<usize>, mut uncovered: impl FnMut(Range<usize>)) {
        self.split(range);
        let mut end = range.end;
        for (&start, count) in self.0.range_mut(range.clone()).rev() {
            *count -= 1;
            if *count == 0 {
                uncovered(start..end);
            }
            end = start;
        }
        self.merge(range);
    }

    /// What is covered, in order.
    pub(super) fn covered(&self) -> impl Iterator<Item = Range<usize>> {
        let spans = self.0.iter().zip(self.0.keys().skip(1));
        spans.filter(|((_, count), _)| **count > 0).map(|((&start, _), &end)| start..end)
    }

    /// Whether any of `range` is covered.
    pub(super) fn touches(&self, range: &Range<usize>) -> bool {
        self.before(range.start + 1) > 0 || self.0.range(range.clone()).any(|(_, &count)| count > 0)
    }

    fn before(&self, address: usize) -> usize {
        self.0.range(..address).next_back().map_or(0, |(_, &count)| count)
    }

    fn split(&mut self, range: &Range<usize>) {
        for edge in [range.start, range.end] {
            let count = self.before(edge);
            self.0.entry(edge).or_insert(count);
        }
    }

    fn merge(&mut self, range: &Range<usize>) {
        for edge in [range.start, range.end] {
            if self.0.get(&edge) == Some(&self.before(edge)) {
                self.0.remove(&edge);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use quickcheck::{Arbitrary, Gen};

    use super::*;

    #[test]
    fn counts_agree_with_a_list_of_ranges() {
        for seed in 0..50 {
            let mut random = Gen::from_size_and_seed(100, seed);
            let mut pick = |below: usize| usize::from(u8::arbitrary(&mut random)) % below;
            let (mut counts, mut live) = (RangeCounts::new(), Vec::new());
            for _ in 0..12 {
                let start = pick(30);
                live.push(start..start + 1 + pick(8));
                counts.add(&live[live.len() - 1]);
            }
            while !live.is_empty() {
                let (gone, mut freed) = (live.swap_remove(pick(live.len())), Vec::new());
                counts.remove(&gone, |range| freed.extend(range));
                freed.sort_unstable();
                let is_live = |address: &usize| live.iter().any(|range| range.contains(address));
                assert!(gone.filter(|address| !is_live(address)).eq(freed), "seed {seed}");
                assert!((0..40).filter(is_live).eq(counts.covered().flatten()), "seed {seed}");
            }
            assert!(counts.0.is_empty(), "seed {seed}");
        }
    }
}
