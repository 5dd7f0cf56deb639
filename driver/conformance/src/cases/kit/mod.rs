//! What the cases are made from.

pub mod allocator;
pub mod child;
pub mod link;
pub mod log;
pub mod pages;
pub mod procfs;
pub mod scene;
