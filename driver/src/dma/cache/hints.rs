//! Guesses the entry for an address in one step, to spare most hits the search of an index.

/// Slots for each entry. With eight, few addresses in use share one.
const SPREAD: usize = 8;

/// A direct-mapped table. A guess may be stale or another address's, so the caller checks it.
pub(super) struct Hints(Vec<u32>);

impl Hints {
    pub(super) const fn new() -> Self {
        Self(Vec::new())
    }

    /// Makes room for so many entries. Growing forgets every hint, and returns true.
    pub(super) fn grow_for(&mut self, entries: usize) -> bool {
        let grows = self.0.len() < entries * SPREAD;
        if grows {
            self.0 = vec![0; entries * SPREAD * 3 / 2];
        }
        grows
    }

    #[inline(always)]
    pub(super) fn guess(&self, address: usize) -> Option<usize> {
        self.0.get(self.slot(address)).map(|&id| id as usize)
    }

    pub(super) fn set(&mut self, address: usize, id: usize) {
        let slot = self.slot(address);
        self.0[slot] = id as u32;
    }

    #[inline(always)]
    fn slot(&self, address: usize) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let scattered = (address as u64 >> 12).wrapping_mul(GOLDEN_RATIO);
        ((u128::from(scattered) * self.0.len() as u128) >> 64) as usize
    }
}
