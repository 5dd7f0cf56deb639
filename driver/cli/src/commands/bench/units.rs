//! Reads and writes sizes, times and rates.

use std::time::Duration;

const BINARY_UNITS: [&str; 4] = ["B", "KiB", "MiB", "GiB"];

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = hwmodel::parse_size(text).and_then(|size| size.try_into().ok());
    size.ok_or("that is too large, or not a whole number of bytes such as 4096, 4k or 1MiB")
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected seconds above zero, such as 10 or 0.5")
}

pub fn parse_cpus(text: &str) -> Result<[usize; 2], &'static str> {
    let cpus = text.split_once(',').and_then(|(a, b)| Some([a.trim().parse().ok()?, b.trim().parse().ok()?]));
    cpus.ok_or("expected two CPU numbers, such as 0,1")
}

/// The size in the largest unit that holds it exactly.
pub fn size(bytes: usize) -> String {
    let power =
        if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(BINARY_UNITS.len() - 1) };
    format!("{} {}", bytes >> (10 * power), BINARY_UNITS[power])
}

pub fn time(nanoseconds: u64) -> String {
    match nanoseconds {
        ..1000 => format!("{nanoseconds} ns"),
        _ => scaled(nanoseconds as f64 / 1000.0, &["us", "ms", "s"]),
    }
}

pub fn message_rate(per_second: f64) -> String {
    scaled(per_second, &["/s", "k/s", "M/s"])
}

pub fn byte_rate(per_second: f64) -> String {
    scaled(per_second, &["B/s", "kB/s", "MB/s", "GB/s"])
}

fn scaled(value: f64, units: &[&str]) -> String {
    match units {
        [_, larger @ ..] if value >= 1000.0 && !larger.is_empty() => scaled(value / 1000.0, larger),
        _ => format!("{value:.2} {}", units[0]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_printed_size_reads_back() {
        for bytes in [0, 1, 1023, 1024, 4097, 3 << 20, 1 << 31, 1 << 41] {
            assert_eq!(parse_size(&size(bytes)), Ok(bytes));
        }
    }

    #[test]
    fn figures_take_the_unit_that_suits_them() {
        assert_eq!([time(999), time(1500), time(2_000_000_000_000)], ["999 ns", "1.50 us", "2000.00 s"]);
        assert_eq!(
            [message_rate(12.5e6), byte_rate(0.0), byte_rate(9.87e9)],
            ["12.50 M/s", "0.00 B/s", "9.87 GB/s"]
        );
    }
}
