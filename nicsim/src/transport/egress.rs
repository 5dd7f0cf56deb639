//! Putting packets on the wire, or back into the same function.

use hwmodel::Mac;
use hwmodel::roce::Bth;

use super::route::Route;
use crate::nic::Port;
use crate::wire::{FrameQueue, Wire};

/// Why a packet was not sent.
pub(super) enum Unsent<E> {
    /// The wire is full, or this turn's budget is spent.
    Later,
    Failed(E),
}

pub(super) struct Egress<'a, W> {
    pub(super) wire: &'a mut W,
    pub(super) loopback: &'a mut FrameQueue,
    /// Packets that may still be sent in this turn.
    pub(super) budget: usize,
    /// The destination for which the wire has had no room.
    pub(super) full: Option<Mac>,
}

impl<'a, W: Wire> Egress<'a, W> {
    #[inline(always)]
    pub(super) fn new(wire: &'a mut W, loopback: &'a mut FrameQueue, budget: usize) -> Self {
        Self { wire, loopback, budget, full: None }
    }

    /// Sends a packet whose `len` bytes after the base transport header are written by `fill`.
    #[inline(always)]
    pub(super) fn emit<E>(
        &mut self,
        port: &mut Port,
        route: &Route,
        (fixed, mut varying): (&Bth, Bth),
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), Unsent<E>> {
        if self.budget == 0 {
            return Err(Unsent::Later);
        }
        let pad = len.wrapping_neg() % 4;
        let (start, frame_len) = (route.overhead(), route.overhead() + len + pad);
        let on_wire = !route.looped & port.is_up();
        let room = if on_wire {
            self.wire.reserve(route.mac, frame_len)
        } else {
            self.loopback.reserve(route.mac, frame_len)
        };
        let Some(frame) = room else {
            self.full = Some(route.mac);
            return Err(Unsent::Later);
        };
        if pad != 0 {
            frame[frame_len - 4..].fill(0);
        }
        fill(&mut frame[start..start + len]).map_err(Unsent::Failed)?;
        route.write_headers(frame, fixed, *varying.set_pad(pad as u8));
        self.budget -= 1;
        if on_wire {
            self.wire.send();
        } else if route.looped {
            self.loopback.send();
        } else {
            port.counters.unsent.count(frame_len);
            return Ok(());
        }
        port.counters.sent.count(frame_len);
        Ok(())
    }
}
