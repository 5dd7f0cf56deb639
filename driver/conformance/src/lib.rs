//! The checks that `bareverbs selftest` and `cargo test` share.
