//! A first-in, first-out queue for the fast path.
//!
//! `VecDeque`'s push is not inlined, so it loads the item whole just after its fields were stored. That load waits
//! for every earlier store, and those are to a ring that another core holds.

use std::iter;

/// A queue that grows by doubling.
#[derive(Debug)]
pub(super) struct Fifo<T> {
    /// Empty, or a power of two of them.
    slots: Vec<T>,
    /// How many have ever left by the front.
    head: usize,
    len: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), head: 0, len: 0 }
    }
}

impl<T: Copy + Default> Fifo<T> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        self.head.wrapping_add(index) & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> Option<&T> {
        if index < self.len { self.slots.get(self.place(index)) } else { None }
    }

    #[inline(always)]
    pub(super) fn front(&self) -> Option<&T> {
        self.get(0)
    }

    /// As a slice's: how many items at the front satisfy `is_before`.
    pub(super) fn partition_point(&self, is_before: impl Fn(&T) -> bool) -> usize {
        let (wrapped, rest) = self.slots.split_at(self.place(0).min(self.slots.len()));
        let first = &rest[..rest.len().min(self.len)];
        first.partition_point(&is_before) + wrapped[..self.len - first.len()].partition_point(&is_before)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).filter_map(|index| self.get(index))
    }

    #[inline(always)]
    pub(super) fn push_back(&mut self, item: T) {
        if self.len == self.slots.len() {
            self.grow();
        }
        let place = self.place(self.len);
        self.slots[place] = item;
        self.len += 1;
    }

    #[cold]
    fn grow(&mut self) {
        let slots = self.iter().copied().chain(iter::repeat_n(T::default(), self.len.max(4))).collect();
        (self.slots, self.head) = (slots, 0);
    }

    #[inline(always)]
    pub(super) fn pop_front(&mut self) -> Option<T> {
        let front = *self.front()?;
        (self.head, self.len) = (self.head.wrapping_add(1), self.len - 1);
        Some(front)
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_behaves_as_a_deque_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ours, mut theirs) = (Fifo::default(), VecDeque::new());
        for item in 0..5000 {
            match random.usize(..100) {
                0 => {
                    let len = random.usize(..=theirs.len() + 1);
                    ours.truncate(len);
                    theirs.truncate(len);
                }
                1..40 => assert_eq!(ours.pop_front(), theirs.pop_front()),
                _ => {
                    ours.push_back(item);
                    theirs.push_back(item);
                }
            }
            assert!(ours.iter().eq(&theirs), "after step {item}");
            let is_early = |other: &i32| *other < item - 20;
            assert_eq!(
                (ours.len(), ours.front(), ours.partition_point(is_early)),
                (theirs.len(), theirs.front(), theirs.partition_point(is_early))
            );
        }
    }
}
