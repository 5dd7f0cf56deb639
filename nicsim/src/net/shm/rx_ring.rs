//! A ring into a function from its own process, for frames that come from outside the fabric.

use std::io;
use std::sync::Arc;

use super::ring::{BULK_BYTES, Consumer, Producer};
use super::{PresencePage, ShmPort};
use crate::port::TxRing;
use crate::sys::parker::SleepState;

pub(crate) struct RxRing {
    ring: Producer,
    presence: Arc<PresencePage>,
}

impl ShmPort {
    pub(crate) fn rx_ring(&mut self) -> io::Result<RxRing> {
        let (mut ring, file) = Producer::create()?;
        ring.set_window(BULK_BYTES);
        self.inbound.add(Consumer::map(&file)?, None);
        Ok(RxRing { ring, presence: self.presence_page() })
    }
}

impl RxRing {
    /// Says whether there was room.
    pub(crate) fn offer(&mut self, frame: &[u8]) -> bool {
        let Some(room) = self.ring.reserve(frame.len()) else {
            self.presence.parker().kick();
            return false;
        };
        room.copy_from_slice(frame);
        self.ring.send();
        self.ring.publish(false);
        self.presence.parker().unpark(SleepState::OnCall);
        true
    }
}
