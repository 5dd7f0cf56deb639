//! Memory that the application lends: its safe API, the cache's rules, and the fork marks.

#![cfg(feature = "sim")]
#![allow(unsafe_code, reason = "maps, unmaps and forks")]

mod adopting;
mod caching;
mod children;
mod large;
mod lending;
mod marks_model;
mod repeating;
mod support;
mod unmapped;
