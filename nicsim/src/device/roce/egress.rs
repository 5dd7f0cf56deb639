//! Putting packets at the port, or back into the same function.

use hwmodel::roce::Bth;

use super::route::Route;
use crate::device::Vport;
pub(super) use crate::device::scheduler::Egress;
use crate::port::Port;

/// Why a packet was not sent.
pub(super) enum Unsent<E> {
    /// The port is full, or this turn's budget is spent.
    Later,
    Failed(E),
}

impl<P: Port> Egress<'_, P> {
    /// Sends a packet whose `len` bytes after the base transport header are written by `fill`.
    #[inline(always)]
    pub(super) fn emit<E>(
        &mut self,
        vport: &mut Vport,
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
        let on_port = !route.looped & vport.passes(frame_len);
        let room = if on_port {
            self.port.reserve(route.mac, frame_len)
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
        if on_port {
            self.port.send();
        } else if route.looped {
            self.loopback.send();
        } else {
            vport.counters.unsent.count(frame_len);
            return Ok(());
        }
        vport.counters.sent.count(frame_len);
        Ok(())
    }
}
