//! Where a function's frames go.

use std::collections::VecDeque;

use hwmodel::Mac;

/// The longest frame that a function sends: a 4 KiB payload behind the longest headers.
pub(crate) const MAX_FRAME_BYTES: usize = 4096 + 128;

/// What a link knows of the function that has a MAC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Nothing: it lies across a network, which may lose frames.
    Unknown,
    /// There is none.
    Gone,
    /// It lives, loses no frame, and answers probes.
    Running,
    /// It lives, but has long taken no frame.
    Stopped,
}

/// A link that carries Ethernet frames away from a function.
///
/// The function builds each frame in the link's own memory. A frame's lengths count the invariant CRC, but the
/// frame ends before it: a link that leaves the machine appends it.
pub trait Wire {
    /// Gives room for a frame of `len` bytes, or `None` if the function should try again later. Room that is not
    /// sent is given out again.
    fn reserve(&mut self, to: Mac, len: usize) -> Option<&mut [u8]>;

    /// Sends the frame that was reserved last.
    fn send(&mut self);

    /// Sends a whole frame that cannot wait for room. The link keeps it until there is some.
    fn enqueue(&mut self, frame: &[u8]);

    /// What is known of a peer.
    fn presence(&mut self, _of: Mac) -> Presence {
        Presence::Unknown
    }

    /// Whether every peer soon acknowledges packets that did not ask for it, as nicsim does and Soft-RoCE does
    /// not. If so, only signalled messages ask.
    fn peer_acks_unasked(&self) -> bool {
        true
    }

    /// How many packets a queue pair may have unacknowledged, if the link loses frames that come too fast.
    fn window(&self) -> Option<u32> {
        None
    }
}

/// A wire that keeps its frames, in order, for whoever wants to deliver them.
#[derive(Debug, Default)]
pub struct FrameQueue {
    frames: VecDeque<Vec<u8>>,
    reserved: Vec<u8>,
    spare: Vec<Vec<u8>>,
}

impl FrameQueue {
    /// Takes the oldest frame.
    pub fn pop(&mut self) -> Option<Vec<u8>> {
        self.frames.pop_front()
    }

    /// Whether no frame is waiting.
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Gives back a frame from [`pop`](Self::pop), so that steady traffic does not allocate.
    pub(crate) fn recycle(&mut self, frame: Vec<u8>) {
        self.spare.push(frame);
    }
}

impl Wire for FrameQueue {
    fn reserve(&mut self, _: Mac, len: usize) -> Option<&mut [u8]> {
        self.reserved.resize(len, 0);
        Some(&mut self.reserved)
    }

    fn send(&mut self) {
        let next = self.spare.pop().unwrap_or_default();
        self.frames.push_back(std::mem::replace(&mut self.reserved, next));
    }

    fn enqueue(&mut self, frame: &[u8]) {
        frame.clone_into(&mut self.reserved);
        self.send();
    }
}
