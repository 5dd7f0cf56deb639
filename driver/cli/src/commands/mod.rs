//! The subcommands. None imports another.

pub mod bench;
pub mod bind;
pub mod devices;
pub mod doctor;
pub mod manual;
pub mod run;
pub mod selftest;
pub mod sim;
