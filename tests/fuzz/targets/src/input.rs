//! Reads a fuzzer's bytes as choices. Past their end, every choice is the first.

use arbitrary::{Arbitrary, Unstructured};

/// Values that lie on the edges of fields.
const EDGES: [u64; 10] = [0, 1, 0xff, 0x1000, 0xffff, 0xff_ffff, 1 << 30, 1 << 31, 0xffff_ffff, u64::MAX];

pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    /// Which of `kinds` steps comes next, if any.
    pub fn step(&mut self, kinds: usize) -> Option<usize> {
        (!self.0.is_empty()).then(|| self.below(kinds))
    }

    pub fn contains(&self, byte: u8) -> bool {
        self.0.peek_bytes(self.0.len()).is_some_and(|rest| rest.contains(&byte))
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.int_in_range(0..=limit.saturating_sub(1)).unwrap_or(0)
    }

    pub fn one_in(&mut self, cases: usize) -> bool {
        self.below(cases) == cases - 1
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.bytes(len).unwrap_or_default()
    }

    /// A number at or beside an edge.
    pub fn edge(&mut self) -> u64 {
        self.pick(&EDGES).wrapping_add_signed(self.pick(&[0, -1, 1, -8]))
    }

    /// Changes up to four places in `bytes`.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..=self.below(4) {
            let at = self.below(bytes.len());
            let rest = &mut bytes[at..];
            let Some(first) = rest.first_mut() else { return };
            match self.below(5) {
                0 => *first ^= 1 << self.below(8),
                1 => *first = first.wrapping_add_signed(self.pick(&[1, -1])),
                2 => *first = self.any(),
                3 => overwrite(rest, &self.edge().to_be_bytes()[self.pick(&[0, 4])..]),
                _ => overwrite(rest, self.bytes(8)),
            }
        }
    }
}

fn overwrite(bytes: &mut [u8], with: &[u8]) {
    let len = bytes.len().min(with.len());
    bytes[..len].copy_from_slice(&with[..len]);
}
