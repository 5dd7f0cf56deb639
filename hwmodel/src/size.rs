//! Sizes in text, spelled one way for the command, the driver's options and the model's.

const UNITS: [[&str; 3]; 4] =
    [["", "b", "bytes"], ["k", "kb", "kib"], ["m", "mb", "mib"], ["g", "gb", "gib"]];

/// Reads a whole number of bytes such as `4096`, `4k` or `1 MiB`. Every multiple is a power of 1024.
///
/// ```
/// assert_eq!(hwmodel::parse_size("4 KB"), Some(4096));
/// assert_eq!(hwmodel::parse_size("1.5k"), None);
/// ```
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power =
        UNITS.iter().position(|names| names.iter().any(|name| name.eq_ignore_ascii_case(unit.trim())))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}
