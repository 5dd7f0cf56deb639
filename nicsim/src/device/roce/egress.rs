//! Putting packets at the port, or back into the same function.

use hwmodel::Mac;
use hwmodel::roce::Bth;

use super::headers::Headers;
use super::route::Route;
use crate::device::Vport;
use crate::device::scheduler::Egress;
use crate::port::{FrameQueue, Port, TxRing};

/// Why a packet was not sent.
pub(super) enum Unsent<E> {
    /// The port is full, or this turn's budget is spent.
    Later,
    Failed(E),
}

/// Where a queue pair's frames are built.
pub(super) trait Sink {
    fn reserve(&mut self, vport: &Vport, route: &Route, len: usize) -> Option<&mut [u8]>;

    fn send(&mut self);

    /// Whether the last frame went nowhere.
    fn has_discarded(&self) -> bool {
        false
    }

    /// See [`Port::window`].
    fn window(&self) -> Option<u32> {
        None
    }
}

/// The ring to the queue pair's peer, when the port is up and takes all its frames.
impl<R: TxRing> Sink for R {
    #[inline(always)]
    fn reserve(&mut self, _: &Vport, _: &Route, len: usize) -> Option<&mut [u8]> {
        TxRing::reserve(self, len)
    }

    #[inline(always)]
    fn send(&mut self) {
        TxRing::send(self);
    }
}

/// Finds the way for each frame anew.
pub(super) struct Switched<'a> {
    port: &'a mut dyn Port,
    loopback: &'a mut FrameQueue,
    full: &'a mut Option<Mac>,
    /// Whether the reserved frame is at the port, or else is for the function itself, or else goes nowhere.
    way: (bool, bool),
}

impl<'a> Switched<'a> {
    pub(super) fn new(Egress { port, loopback, full, .. }: &'a mut Egress<'_, impl Port>) -> Self {
        Self { port: *port, loopback, full, way: (false, false) }
    }
}

impl Sink for Switched<'_> {
    #[inline]
    fn reserve(&mut self, vport: &Vport, route: &Route, len: usize) -> Option<&mut [u8]> {
        self.way = (!route.looped && vport.passes(len), route.looped);
        let room = if self.way.0 {
            self.port.reserve(route.mac, len)
        } else {
            self.loopback.reserve(route.mac, len)
        };
        if room.is_none() {
            *self.full = Some(route.mac);
        }
        room
    }

    #[inline]
    fn send(&mut self) {
        match self.way {
            (true, _) => self.port.send(),
            (_, true) => self.loopback.send(),
            _ => {}
        }
    }

    fn has_discarded(&self) -> bool {
        self.way == (false, false)
    }

    fn window(&self) -> Option<u32> {
        self.port.window()
    }
}

/// The packets that one queue pair sends in its turn.
pub(super) struct Burst<'a, S> {
    pub(super) sink: &'a mut S,
    /// Packets that may still be sent.
    pub(super) budget: usize,
}

impl<S: Sink> Burst<'_, S> {
    /// Counts frames like the last.
    #[inline(always)]
    pub(super) fn count(&self, vport: &mut Vport, frames: usize, len: usize) {
        let counters = &mut vport.counters;
        if self.sink.has_discarded() { &mut counters.unsent } else { &mut counters.sent }
            .count_run(frames as u32, len);
    }

    /// Sends a frame of `len` bytes that `build` writes. The caller [counts](Self::count) it.
    #[inline(always)]
    pub(super) fn send<E>(
        &mut self,
        vport: &Vport,
        route: &Route,
        len: usize,
        build: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), Unsent<E>> {
        if self.budget == 0 {
            return Err(Unsent::Later);
        }
        let Some(frame) = self.sink.reserve(vport, route, len) else { return Err(Unsent::Later) };
        build(frame).map_err(Unsent::Failed)?;
        self.budget -= 1;
        self.sink.send();
        Ok(())
    }

    /// Sends a packet whose `len` bytes after the base transport header are written by `fill`. `bth` has the fields
    /// that the route does not.
    #[inline(always)]
    pub(super) fn emit<E>(
        &mut self,
        vport: &mut Vport,
        route: &Route,
        mut bth: Bth,
        len: u32,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), Unsent<E>> {
        let (len, pad, mut headers) = (len as usize, len.wrapping_neg() % 4, Headers::default());
        let frame_len = route.overhead() + len + pad as usize;
        route.set_headers(&mut headers, frame_len, *bth.set_pad(pad as u8));
        self.send(vport, route, frame_len, |frame| {
            let (start, body) = frame.split_at_mut(headers.len());
            fill(&mut body[..len])?;
            body[len..].iter_mut().take(3).for_each(|byte| *byte = 0);
            headers.write(start, bth.psn(), bth.ack_request());
            Ok(())
        })?;
        self.count(vport, 1, frame_len);
        Ok(())
    }
}
