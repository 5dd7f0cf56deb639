//! The types and constants of `<infiniband/verbs.h>`, declared so that a test can compare them with the header.

#[cfg(test)]
pub mod check;
mod constants;
mod macros;
mod structs;

pub use constants::*;
pub(crate) use macros::{c_constants, c_structs};
pub use structs::*;

#[test]
#[ignore = "needs libibverbs-dev"]
fn the_header_agrees() {
    let claims = [layout_claims(), constant_claims()];
    check::against(&["infiniband/verbs.h"], &claims.concat());
}
