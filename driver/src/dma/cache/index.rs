//! Finds one domain's cache entries by address.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Clone, Copy)]
struct Row {
    start: usize,
    end: usize,
    id: usize,
}

/// Ranges may overlap, as neighbours on the heap do, but none contains another. So they are in the order of their
/// starts and of their ends at once, and one binary search answers any question.
#[derive(Default)]
pub(super) struct Index(VecDeque<Row>);

impl Index {
    /// An entry that contains all of `pages`.
    pub(super) fn covering(&self, pages: &Range<usize>) -> Option<usize> {
        let row = self.0.get(self.0.partition_point(|row| row.start <= pages.start).checked_sub(1)?)?;
        (row.end >= pages.end).then_some(row.id)
    }

    /// The entries that lie inside `pages`.
    pub(super) fn inside(&self, pages: &Range<usize>) -> impl Iterator<Item = usize> {
        let rows = self.0.range(self.position(pages)..);
        rows.take_while(|row| row.end <= pages.end).map(|row| row.id)
    }

    /// The entries that have any part in `pages`.
    pub(super) fn touching(&self, pages: &Range<usize>) -> impl Iterator<Item = usize> {
        let rows = self.0.range(self.0.partition_point(|row| row.end <= pages.start)..);
        rows.take_while(|row| row.start < pages.end).map(|row| row.id)
    }

    /// No entry may cover `pages` or lie inside them.
    pub(super) fn insert(&mut self, pages: &Range<usize>, id: usize) {
        self.0.insert(self.position(pages), Row { start: pages.start, end: pages.end, id });
    }

    pub(super) fn remove(&mut self, pages: &Range<usize>) {
        self.0.remove(self.position(pages));
    }

    fn position(&self, pages: &Range<usize>) -> usize {
        self.0.partition_point(|row| row.start < pages.start)
    }
}

#[cfg(test)]
mod tests {
    use quickcheck::{Arbitrary, Gen};

    use super::*;

    #[test]
    fn searches_agree_with_a_scan() {
        let contains =
            |outer: &Range<usize>, inner: &Range<usize>| outer.start <= inner.start && inner.end <= outer.end;
        for seed in 0..50 {
            let mut random = Gen::from_size_and_seed(100, seed);
            let (mut index, mut ranges, mut live) = (Index::default(), Vec::new(), Vec::<usize>::new());
            for id in 0..60 {
                let start = usize::from(u8::arbitrary(&mut random));
                let pages = start..start + 1 + usize::from(u8::arbitrary(&mut random) % 16);
                ranges.push(pages.clone());
                live.sort_by_key(|&id| ranges[id].start);
                let scan = |test: &dyn Fn(&Range<usize>) -> bool| {
                    live.iter().copied().filter(|&id| test(&ranges[id])).collect::<Vec<_>>()
                };
                let touching = scan(&|range| range.start < pages.end && pages.start < range.end);
                let (covering, inside) =
                    (scan(&|range| contains(range, &pages)), scan(&|range| contains(&pages, range)));
                assert!(index.touching(&pages).eq(touching), "seed {seed}");
                assert!(index.inside(&pages).eq(inside.clone()), "seed {seed}");
                assert_eq!(index.covering(&pages), covering.last().copied(), "seed {seed}");
                if covering.is_empty() {
                    inside.iter().for_each(|&id| index.remove(&ranges[id]));
                    live.retain(|id| !inside.contains(id));
                    index.insert(&pages, id);
                    live.push(id);
                }
            }
        }
    }
}
