//! The payloads of `--verify`: stretches of one endless stream of words, in which no word comes twice.

use bareverbs::{Region, Result};

const WORD: usize = 8;
/// How much of a region is copied out at a time.
const CHUNK: usize = 16 << 10;
/// Reads cannot be given a payload each, so they start at one of this many words of the server's memory. It is
/// a prime above the greatest depth, so that no buffer is due the same bytes twice running.
pub const READ_STARTS: u64 = 4099;

/// A place in the stream.
#[derive(Clone, Copy)]
pub struct Pattern(u64);

impl Pattern {
    /// The payload of message `number`, which overlaps no other's.
    pub fn of_message(number: u64) -> Self {
        Self(number.wrapping_add(1).wrapping_mul((1 << 32) + 1))
    }

    /// The payload of read `number` from memory that holds message 0, and the offset at which it lies.
    pub fn of_read(number: u64) -> (Self, usize) {
        let offset = (number % READ_STARTS) as usize * WORD;
        (Self::of_message(0).skip(offset), offset)
    }

    pub fn fill(mut self, bytes: &mut [u8]) {
        let (words, tail) = bytes.as_chunks_mut();
        for word in words {
            *word = self.next_word();
        }
        tail.copy_from_slice(&self.next_word()[..tail.len()]);
    }

    pub fn matches(mut self, bytes: &[u8]) -> bool {
        let (words, tail) = bytes.as_chunks();
        let mut difference = 0;
        for word in words {
            difference |= u64::from_ne_bytes(*word) ^ u64::from_ne_bytes(self.next_word());
        }
        difference == 0 && self.next_word().starts_with(tail)
    }

    pub fn fill_region(self, region: &Region) -> Result<()> {
        let mut scratch = [0; CHUNK];
        chunks(region.len()).try_for_each(|(at, len)| {
            self.skip(at).fill(&mut scratch[..len]);
            region.write(at, &scratch[..len])
        })
    }

    pub fn matches_region(self, region: &Region, offset: usize, len: usize) -> Result<bool> {
        let mut scratch = vec![0; len.min(CHUNK)];
        chunks(len).try_fold(true, |so_far, (at, len)| {
            region.read(offset + at, &mut scratch[..len])?;
            Ok(so_far && self.skip(at).matches(&scratch[..len]))
        })
    }

    fn skip(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add((bytes / WORD) as u64))
    }

    /// An odd multiplier maps words one to one, and changes the first byte from each word to the next.
    #[inline(always)]
    fn next_word(&mut self) -> [u8; WORD] {
        let word = self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.0 = self.0.wrapping_add(1);
        word.to_le_bytes()
    }
}

fn chunks(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(CHUNK).map(move |at| (at, CHUNK.min(len - at)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_message_or_offset_is_noticed() {
        for len in 1..=33 {
            let (pattern, mut bytes) = (Pattern::of_message(7), vec![0; len]);
            pattern.fill(&mut bytes);
            assert!(pattern.matches(&bytes));
            assert!(!Pattern::of_message(8).matches(&bytes) && !pattern.skip(WORD).matches(&bytes));
            for at in 0..len {
                let mut wrong = bytes.clone();
                wrong[at] ^= 0x40;
                assert!(!pattern.matches(&wrong), "byte {at} of {len}");
            }
        }
    }
}
