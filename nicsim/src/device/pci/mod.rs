//! What the host sees on the bus: config space and BAR0.

mod bar;
mod config_space;

pub use self::bar::BAR_BYTES;
pub(super) use self::config_space::ConfigSpace;
pub(crate) use self::config_space::starts_reset;
pub use self::config_space::{CONFIG_BYTES, INTERRUPT_VECTORS};
