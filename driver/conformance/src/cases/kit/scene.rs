//! The device that a case runs on, and how long it goes on.

use bareverbs::{Device, DeviceSpec};

use super::link::Loopback;
use crate::verdict::{Checked, skip_unless};

pub struct Scene {
    pub device: String,
    pub simulated: bool,
    divisor: usize,
}

impl Scene {
    pub fn new(device: &DeviceSpec, divisor: usize) -> Self {
        let simulated = device.pci_address().is_none();
        Self { device: format!("{device}{}", if simulated { ",strict" } else { "" }), simulated, divisor }
    }

    /// The same, with options that only the model has.
    pub fn with(&self, options: &str) -> Checked<Self> {
        skip_unless(self.simulated, &format!("only a simulated device takes `{options}`"))?;
        Ok(Self { device: format!("{},{options}", self.device), ..*self })
    }

    /// The same, on a model of a kernel whose fork takes pinned pages from the parent.
    pub fn legacy(&self) -> Checked<Self> {
        self.with("legacy-kernel")
    }

    /// How often to do what a full run does `full` times.
    pub fn repeats(&self, full: usize) -> usize {
        full.div_ceil(self.divisor.max(1))
    }

    #[track_caller]
    pub fn open(&self) -> Checked<Loopback> {
        Loopback::on(&Device::open(&self.device)?.protection_domain()?)
    }
}
