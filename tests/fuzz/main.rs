//! Hands libFuzzer's inputs to the target that `FUZZ_TARGET` names.
#![no_main]

use std::sync::LazyLock;

use bareverbs_fuzz_targets::{Target, find};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    find(&std::env::var("FUZZ_TARGET").unwrap_or_default()).expect("FUZZ_TARGET must name a target")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET.run(input);
});
