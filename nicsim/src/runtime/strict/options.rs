//! The options of a strict function. Each of them makes a function strict.

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use super::Delays;

/// Where x86 takes interrupt messages, which its IOMMUs therefore cannot map.
const MSI_HOLE: Range<u64> = 0xfee0_0000..0xfef0_0000;
const USUAL_IOVA_BITS: u32 = 48;
/// The default of VFIO's `dma_entry_limit`.
const USUAL_MAPPINGS: u64 = 65_535;
const USUAL_DELAY: Duration = Duration::from_micros(500);
/// A function that is being closed finishes its wait first.
const MAX_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Strictness {
    seed: u64,
    delay: Option<Duration>,
    pub(crate) legacy_kernel: bool,
    mappings: Option<u64>,
    pub(crate) locked_memory: Option<u64>,
    iova_bits: Option<u32>,
    iova_hole: Option<Range<u64>>,
}

impl Strictness {
    /// Applies an option, if it is one of these. An error says what was expected.
    pub(crate) fn with_option(self, key: &str, value: Option<&str>) -> Option<Result<Self, &'static str>> {
        let number = || value.and_then(number);
        let (changed, expected) = match key {
            "strict" => (value.is_none().then_some(self), "expected no value"),
            "legacy-kernel" => {
                (value.is_none().then_some(Self { legacy_kernel: true, ..self }), "expected no value")
            }
            "seed" => (number().map(|seed| Self { seed, ..self }), "expected a whole number"),
            "delay" => {
                let delay = value.and_then(hwmodel::parse_duration).filter(|&delay| delay <= MAX_DELAY);
                (delay.map(|_| Self { delay, ..self }), "expected a time of at most 1s, such as 2ms")
            }
            "mappings" => (number().map(|n| Self { mappings: Some(n), ..self }), "expected a whole number"),
            "memlock" => {
                (number().map(|n| Self { locked_memory: Some(n), ..self }), "expected a size such as 8MiB")
            }
            "iova-bits" => {
                let bits = number().filter(|bits| (24..=64).contains(bits));
                (bits.map(|bits| Self { iova_bits: Some(bits as u32), ..self }), "expected 24 to 64")
            }
            "iova-hole" => {
                let iova_hole = value.and_then(range);
                let changed = iova_hole.is_some().then_some(Self { iova_hole, ..self });
                (changed, "expected a start and a size in whole 4 KiB pages, such as 0xfee00000+1MiB")
            }
            _ => return None,
        };
        Some(changed.ok_or(expected))
    }

    pub(crate) fn delays(&self) -> Delays {
        Delays::new(self.seed, self.delay.unwrap_or(USUAL_DELAY), self.delay.is_some())
    }

    pub(super) fn mapping_limit(&self) -> u64 {
        self.mappings.unwrap_or(USUAL_MAPPINGS)
    }

    /// What lies below and above the hole, if either option of the window is set.
    pub(crate) fn iova_window(&self) -> Option<Vec<RangeInclusive<u64>>> {
        let last = u64::MAX >> (64 - self.iova_bits.unwrap_or(USUAL_IOVA_BITS));
        let hole = self.iova_hole.clone().or(self.iova_bits.map(|_| MSI_HOLE))?;
        let below = hole.start.checked_sub(1).map(|end| 0..=end.min(last));
        Some(below.into_iter().chain([hole.end..=last]).filter(|range| !range.is_empty()).collect())
    }
}

/// A number in hexadecimal, or in decimal with a unit such as `k` or `MiB`.
fn number(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    if let Some(digits) = text.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok();
    }
    hwmodel::parse_size(&text)
}

fn range(text: &str) -> Option<Range<u64>> {
    let (start, len) = text.split_once('+')?;
    let (start, len) = (number(start)?, number(len)?);
    (len > 0 && (start | len).is_multiple_of(hwmodel::PAGE_SIZE as u64))
        .then_some(start..start.checked_add(len)?)
}
