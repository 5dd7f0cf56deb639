//! Durations in text, spelled one way for the driver's options and the model's.

use core::time::Duration;

/// Nanoseconds in each unit.
const UNITS: [(&str, f64); 7] =
    [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("ms", 1e6), ("s", 1e9), ("", 1e9), ("min", 60e9)];

/// Reads a duration such as `250ms`, `1.5 s` or `2min`. A bare number counts seconds.
///
/// ```
/// assert_eq!(hwmodel::parse_duration("1.5 MS"), Some(core::time::Duration::from_micros(1500)));
/// assert_eq!(hwmodel::parse_duration("-1s"), None);
/// ```
pub fn parse_duration(text: &str) -> Option<Duration> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let (_, scale) = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit))?;
    let nanoseconds = number.trim().parse::<f64>().ok()? * scale;
    (0.0..u64::MAX as f64).contains(&nanoseconds).then(|| Duration::from_nanos((nanoseconds + 0.5) as u64))
}
