//! The cases about the registration cache and the limits on pinning.

mod lending;
mod limits;
mod replaced;
mod threads;

use bareverbs::cache;

use super::Case;
use super::kit::procfs::thread_named;
use crate::verdict::{Checked, skip_unless};

pub const CASES: &[Case] = &[
    Case(12, "private pages that are replaced or discarded are not sent again", replaced::private),
    Case(12, "pages that brk gave back are not sent again", replaced::program_break),
    Case(12, "shared pages that are replaced or detached are not sent again", replaced::shared),
    Case(12, "control: with the monitor deafened, stale bytes are sent", replaced::deafened),
    Case(13, "eight threads allocate, lend and free in one arena", threads::one_arena),
    Case(13, "the monitor never allocates", threads::monitor_allocates_nothing),
    Case(14, "a static, the stack and file mappings can be lent", lending::every_kind),
    Case(14, "the monitor outlives signals", lending::signalled_monitor),
    Case(15, "a closed remote key stays closed when its buffer is lent again", lending::closed_key),
    Case(16, "idle entries give way under the locked-memory limit", limits::eviction),
    Case(16, "a request over the locked-memory limit is explained", limits::too_much),
    Case(17, "few mappings and a narrow IOVA window", limits::few_mappings),
];

/// Starts the monitor and gives its thread, or skips the case.
fn monitor() -> Checked<i32> {
    let why = cache::monitor().err().map(|why| format!("it needs the cache's monitor: {why}"));
    skip_unless(why.is_none(), &why.unwrap_or_default())?;
    thread_named("bareverbs-unmap")
}
