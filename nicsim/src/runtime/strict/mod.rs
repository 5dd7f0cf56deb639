//! What makes a function strict: late DMA, pages that it holds on to, and the limits of a real host.

pub(crate) mod by_address;
mod delays;
mod fork;
mod holding;
mod options;
mod pages;
mod pins;
pub(crate) mod procfs;
mod second_mapping;
#[cfg(test)]
mod tests;
pub(crate) mod valgrind;

pub use by_address::fault_in;
pub(crate) use delays::{Delay, Delays};
pub(crate) use options::Strictness;
pub(crate) use pages::{Pages, Source};

use crate::sys::lock;

/// The most that one system call copies: what the smallest pipe holds, and never more than a host page.
const CHUNK: usize = 4096;
