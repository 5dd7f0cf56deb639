//! A ring into a function from its own process, for frames that come from outside the fabric.

use std::io;
use std::sync::Arc;

use super::ring::{Consumer, Producer};
use super::{Beacon, FabricPort};
use crate::bell::Rest;

pub(crate) struct Inlet {
    ring: Producer,
    beacon: Arc<Beacon>,
}

impl FabricPort {
    pub(crate) fn inlet(&mut self) -> io::Result<Inlet> {
        let (ring, file) = Producer::create()?;
        self.inbound.add(Consumer::map(&file)?, None);
        Ok(Inlet { ring, beacon: self.beacon() })
    }
}

impl Inlet {
    /// Says whether there was room.
    pub(crate) fn offer(&mut self, frame: &[u8]) -> bool {
        let Some(room) = self.ring.reserve(frame.len(), false) else {
            self.beacon.bell().nudge();
            return false;
        };
        room.copy_from_slice(frame);
        self.ring.send();
        self.beacon.bell().ring(Rest::OnCall);
        true
    }
}
