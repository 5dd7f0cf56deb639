//! All that the protocol asks of the world, and all that the world tells it.

use std::ops::Range;

use super::frame::Bytes;
use crate::Remote;

/// One of a bond's own rails. A number is never used twice.
pub type RailId = u32;

/// A reliable, ordered channel for frames: a pair of queue pairs, or a TCP connection. It is never reopened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    pub rail: RailId,
    pub serial: u64,
}

#[derive(Debug)]
pub enum Event {
    /// A link that was dialled can take frames.
    Opened(LinkId),
    /// Somebody dialled this side.
    Accepted(LinkId),
    Frame(LinkId, Bytes),
    /// The link's oldest read is complete.
    ReadDone(LinkId),
    /// The peer's device refused the key of the link's oldest read, which ends the link.
    KeyRefused(LinkId),
    /// This side's device refused a key of the peer's, which ends the link too.
    PeerRefused(LinkId),
    /// A link that refused a frame or a read may take one now.
    Room(LinkId),
    Broken(LinkId),
    Port {
        rail: RailId,
        up: bool,
    },
}

pub trait Net {
    /// The bytes of a message that is being sent.
    type Source: AsRef<[u8]>;
    /// The memory into which a large message is pulled.
    type Target;

    fn dial(&mut self, rail: RailId, address: &[u8]) -> Option<LinkId>;
    /// Sends `head` and `body` as one frame. False if there is no room.
    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> bool;
    /// The longest `body`.
    fn longest_body(&self, rail: RailId) -> usize;
    /// The fence: once this returns, no read of the link touches its target again.
    fn close(&mut self, link: LinkId);

    /// Lets peers read `source` over `rail` for as long as it lives, if the rail can do that.
    fn expose(&mut self, rail: RailId, source: &mut Self::Source) -> Option<Remote>;
    fn allocate(&mut self, len: usize) -> Option<Self::Target>;
    /// Whether `rail` can read into `target`.
    fn prepare(&mut self, rail: RailId, target: &mut Self::Target) -> bool;
    /// Starts to fill `range` of a prepared target from the same range of `from`. False if there is no room.
    fn read(&mut self, link: LinkId, target: &mut Self::Target, range: Range<usize>, from: Remote) -> bool;
    fn fill(target: &mut Self::Target, offset: usize, bytes: &[u8]);

    /// How far `rail` is from a NUMA node.
    fn distance(&self, rail: RailId, node: usize) -> u32;
}
