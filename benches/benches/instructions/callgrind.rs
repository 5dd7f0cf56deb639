//! Reads a callgrind profile that was written without compression.

/// The instructions in `function` and in all that it calls.
pub fn inclusive(profile: &str, function: &str) -> Option<u64> {
    let body = profile.split("\nfn=").filter_map(|block| block.strip_prefix(function)?.strip_prefix('\n'));
    // A cost line is a line number and a count, whether of the function's own instructions or of a call.
    let cost = |line: &str| {
        let (position, count) = line.split_once(' ')?;
        position.parse::<u64>().and(count.parse::<u64>()).ok()
    };
    body.flat_map(str::lines).filter_map(cost).reduce(|total, count| total + count)
}
