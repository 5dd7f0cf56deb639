//! What a hub tells its program.

use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Completion, Departure, Endpoint};

/// Names one client of a [`Listener`](crate::Listener). No other client in the process gets the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub(super) u64);

impl PeerId {
    /// Greater than all before it, and never zero.
    pub(super) fn next() -> Self {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        Self(ISSUED.fetch_add(1, Ordering::Relaxed) + 1)
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Something that a [`Listener`](crate::Listener) has for its program.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice {
    /// A client asks to connect. [Accept](crate::Listener::accept) or [reject](crate::Listener::reject) it, now or
    /// within the timeout.
    Applied(Applicant),
    /// An accepted client is ready for requests. This comes before its first message.
    Joined(PeerId),
    /// A message, or a write with an immediate value. Drop it to offer its buffer for another.
    Received(PeerId, Completion),
    /// A request to a client has ended, well or badly.
    Completed(PeerId, Completion),
    /// The connection is over. Every accepted client gives this once, after all its messages and completions.
    Left(PeerId, Departure),
}

/// A client that asks to connect.
#[derive(Debug)]
pub struct Applicant {
    pub(super) id: PeerId,
    pub(super) address: SocketAddr,
    pub(super) endpoint: Endpoint,
    pub(in crate::connect) private: Vec<u8>,
}

impl Applicant {
    /// Where its TCP connection comes from.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its private data, which is whatever it chose to send.
    pub fn peer_data(&self) -> &[u8] {
        &self.private
    }
}
