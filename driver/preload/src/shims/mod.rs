//! Wrappers of the C library's own functions.

mod paths;
mod unmaps;
