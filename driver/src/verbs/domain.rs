//! Protection domains.

use std::fmt;
use std::sync::Arc;

use hwmodel::cmd::{AllocPdIn, DeallocPdIn};

use super::Device;
use crate::Result;
use crate::hca::Hca;

/// Memory and queue pairs that may be used together. A peer can use only the keys of its queue pair's domain.
///
/// Clones are the same domain. It lasts until they and all that was made in it are gone.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Shared>);

struct Shared {
    number: u32,
    device: Device,
}

impl Device {
    /// Makes a protection domain.
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        let number = self.hca().execute(&AllocPdIn::new())?.pd();
        Ok(ProtectionDomain(Arc::new(Shared { number, device: self.clone() })))
    }
}

impl ProtectionDomain {
    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(super) fn number(&self) -> u32 {
        self.0.number
    }

    pub(crate) fn hca(&self) -> &Arc<Hca> {
        self.device().hca()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.device.hca().destroy(DeallocPdIn::new().set_pd(self.number));
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ProtectionDomain({:#x})", self.number())
    }
}
