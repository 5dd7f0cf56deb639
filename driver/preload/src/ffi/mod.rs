//! What any C interface needs: `errno` values, locks, descriptors to wait on, and threads.

pub mod guard;
pub mod lock;
pub mod pollable;
pub mod threads;
