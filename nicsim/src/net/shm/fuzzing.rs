//! Both ends of one ring, for a fuzzer that plays a peer which writes anything anywhere in it.

use std::fs::File;
use std::io;

use super::ring::{Consumer, Producer};
use crate::port::{RxBurst, TxRing};

#[doc(hidden)]
pub struct RingEnds(Producer, Consumer);

impl RingEnds {
    /// A new ring, and the file behind it.
    pub fn new() -> io::Result<(Self, File)> {
        let (producer, file) = Producer::create()?;
        Ok((Self(producer, Consumer::map(&file)?), file))
    }

    /// Sends a frame of `len` bytes that `fill` writes, if there is room.
    pub fn send(&mut self, len: usize, in_burst: bool, fill: impl FnOnce(&mut [u8])) {
        if !in_burst {
            self.0.publish(false);
        }
        if self.0.reserve(len).map(fill).is_some() {
            self.0.send();
        }
    }

    /// Has the producer use so many bytes for long frames.
    pub fn set_window(&mut self, bytes: u32) {
        self.0.set_window(bytes);
    }

    /// Ends the burst, and hands over up to `budget` frames.
    pub fn receive(&mut self, budget: usize, mut deliver: impl FnMut(&[u8])) {
        self.0.publish(false);
        self.1.receive(budget, |run| {
            while let Some(frame) = run.next() {
                deliver(frame);
            }
        });
        self.0.refresh();
    }
}
