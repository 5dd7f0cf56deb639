//! Hears when the process unmaps memory that a function reaches by address, in time to keep the function off it.
//!
//! The kernel tells only afterwards, and not at all in a container. So the C library's calls are wrapped: through
//! this program's own table of [`imports`], or by a preloaded library that exports those of [`calls`]. A wrapper may
//! run inside an allocator, so nothing on its way allocates, takes a mutex or uses a thread-local.

pub mod calls;
mod gate;
mod heap;
mod imports;
mod pages;
mod watch;
mod watches;

pub(crate) use gate::Pass;
pub(crate) use watch::{Since, Watch};
pub(crate) use watches::Watches;
