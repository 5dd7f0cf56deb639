//! The two calls that the fast path makes into the bus. Without the `sim` feature neither has a branch.

#[cfg(feature = "sim")]
use super::sim::SimBus;
use super::vfio::Register64;

/// A 64-bit register in a UAR page.
pub(crate) enum Doorbell {
    Mmio(Register64),
    #[cfg(feature = "sim")]
    Sim(SimBus, u64),
}

impl Doorbell {
    /// Stores `bytes`, in this order and all at once.
    #[inline(always)]
    pub(crate) fn ring(&self, bytes: [u8; 8]) {
        match self {
            Self::Mmio(register) => register.store(bytes),
            #[cfg(feature = "sim")]
            Self::Sim(bus, offset) => bus.function().doorbell(*offset, bytes),
        }
    }
}

/// Lends the caller's thread to a function that has no engine of its own.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    #[cfg(feature = "sim")]
    pub(super) sim: Option<SimBus>,
}

impl Progress {
    /// Lets the function work. It never blocks, and does nothing on VFIO.
    #[inline(always)]
    pub(crate) fn progress(&self) {
        #[cfg(feature = "sim")]
        if let Some(bus) = &self.sim {
            bus.function().progress();
        }
    }
}
