//! What any C interface needs: `errno` values, locks, descriptors to wait on, per-process state, and threads.

pub mod guard;
pub mod lock;
pub mod per_process;
pub mod pollable;
pub mod threads;
