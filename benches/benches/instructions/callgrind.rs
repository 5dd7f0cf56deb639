//! Reads a callgrind profile that was written without compression.

/// The instructions in `function` and in all that it calls, except its own calls to names that contain `excluded`.
pub fn inclusive(profile: &str, function: &str, excluded: &str) -> Option<u64> {
    let (mut total, mut inside, mut callee, mut skip) = (None, false, "", false);
    for line in profile.lines() {
        match line.split_once('=') {
            Some(("fn", name)) => inside = name == function,
            Some(("cfn", name)) => callee = name,
            // The next line is the cost of the call.
            Some(("calls", _)) => skip = callee.contains(excluded),
            Some(_) => {}
            None => {
                let mut numbers = line.split(' ').map(str::parse::<u64>);
                if let (Some(Ok(_line)), Some(Ok(cost))) = (numbers.next(), numbers.next())
                    && !std::mem::take(&mut skip)
                    && inside
                {
                    *total.get_or_insert(0) += cost;
                }
            }
        }
    }
    total
}
