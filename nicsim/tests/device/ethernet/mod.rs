//! The Ethernet personality. Expected frames are built byte by byte, with no layout or sum of the model's.

mod addresses;
mod interface;
mod objects;
mod packet;
mod receiving;
mod sending;
mod steering;

pub use self::interface::{enable_roce, mac};
