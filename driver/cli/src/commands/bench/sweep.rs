//! Options that take several values: `8,64,4k`, or `8..1M` for each doubling.

use super::units;

/// The sizes of `--sweep`, and of the curves in a profile's page.
pub const SIZES: [usize; 10] = [8, 32, 128, 512, 2 << 10, 8 << 10, 32 << 10, 128 << 10, 512 << 10, 2 << 20];

/// Never empty.
#[derive(Clone)]
pub struct Values(Vec<usize>);

impl Values {
    pub fn sizes(text: &str) -> Result<Self, String> {
        Self::parse(text, |text| Ok(units::parse_size(text)?))
    }

    pub fn counts<const MOST: u32>(text: &str) -> Result<Self, String> {
        Self::parse(text, |text| {
            let count = text.trim().parse().ok().filter(|count| (1..=MOST as usize).contains(count));
            count.ok_or_else(|| format!("expected numbers from 1 to {MOST}, such as 4, 1,4,16 or 1..16"))
        })
    }

    fn parse(text: &str, one: impl Fn(&str) -> Result<usize, String>) -> Result<Self, String> {
        let mut values = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once("..").unwrap_or((part, part));
            let (first, last) = (one(first)?, one(last)?);
            if first > last {
                return Err(format!("the range {part} runs backwards"));
            }
            let doublings = std::iter::successors(Some(first), |value| Some(value.checked_mul(2)?.max(1)));
            values.extend(doublings.take_while(|&value| value < last).chain([last]));
        }
        Ok(Self(values))
    }
}

/// Each value of an option, or one `None` if it was not given.
pub fn each(option: &Option<Values>) -> Vec<Option<usize>> {
    option.as_ref().map_or(vec![None], |values| values.0.iter().copied().map(Some).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_doubles_and_keeps_both_ends() {
        assert_eq!(Values::sizes("0..5,1k,3k..12k").unwrap().0, [0, 1, 2, 4, 5, 1024, 3072, 6144, 12288]);
        assert!(["4..1", "1,", "..4", "0", "9"].iter().all(|text| Values::counts::<8>(text).is_err()));
    }
}
