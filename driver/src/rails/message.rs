//! A message that has arrived.

use std::fmt;
use std::ops::Deref;

use super::Peer;
use super::memory::{Pages, Target};
use super::protocol::{Body, frame};

/// A whole message from a peer. It dereferences to its bytes, and a large one's memory is used again once it is dropped.
pub struct Message {
    peer: Peer,
    bytes: Bytes,
}

enum Bytes {
    Frame(frame::Bytes),
    Pages(Pages),
}

impl Message {
    #[inline(always)]
    pub(super) fn new(peer: Peer, body: Body<Target>) -> Self {
        let bytes = match body {
            Body::Small(frame) => Bytes::Frame(frame),
            Body::Large(target, _) => Bytes::Pages(target.finish()),
        };
        Self { peer, bytes }
    }

    /// Who sent it.
    #[inline]
    pub fn peer(&self) -> &Peer {
        &self.peer
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Frame(frame) => frame::message_in(frame),
            Bytes::Pages(pages) => pages,
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({} bytes from {:?})", self.len(), self.peer)
    }
}
