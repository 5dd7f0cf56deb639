//! Both ends of one ring, for a fuzzer that plays a peer which writes anything anywhere in it.

use std::fs::File;
use std::io;

use super::ring::{Consumer, Producer};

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
            self.0.publish();
        }
        if self.0.reserve(len, in_burst).map(fill).is_some() {
            self.0.send();
        }
    }

    /// Ends the burst, and hands over up to `budget` frames.
    pub fn receive(&mut self, budget: usize, mut deliver: impl FnMut(&[u8])) {
        self.0.publish();
        self.1.receive(budget, &mut deliver);
        self.0.refresh();
    }
}
