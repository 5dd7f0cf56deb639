//! The answers of `ibv_fork_init` and `ibv_is_fork_initialized`, and the fork policy behind them.

use std::env;
use std::ffi::c_int;

use bareverbs::Result;
use bareverbs::fork::{self, Policy};

use super::variables;
use crate::abi::{IBV_FORK_DISABLED, IBV_FORK_ENABLED, IBV_FORK_UNNEEDED};

fn is_legacy() -> bool {
    env::var_os(variables::LEGACY_FORK).is_some_and(|value| !value.is_empty())
}

/// Under `--legacy-fork`, leaves the driver's default for what libibverbs starts with. A child keeps its parent's.
pub(super) fn choose_policy() -> Result<()> {
    if !is_legacy() || fork::policy() != Policy::Auto {
        return Ok(());
    }
    // As in libibverbs, any value will do.
    let asked = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| env::var_os(name).is_some());
    fork::set_policy(if asked { Policy::Hide } else { Policy::Off })
}

/// Returns 0 or an errno value.
pub fn fork_init() -> c_int {
    if fork_status() != IBV_FORK_DISABLED {
        0
    } else if fork::status().registrations > 0 {
        // Too late: libibverbs cannot protect memory that is already registered.
        libc::EINVAL
    } else {
        fork::set_policy(Policy::Hide).map_or(libc::ENOMEM, |()| 0)
    }
}

/// Returns an `ibv_fork_status`.
pub fn fork_status() -> c_int {
    match choose_policy().map(|()| fork::policy()) {
        Ok(Policy::Auto) => IBV_FORK_UNNEEDED,
        Ok(Policy::Hide) => IBV_FORK_ENABLED,
        _ => IBV_FORK_DISABLED,
    }
}
