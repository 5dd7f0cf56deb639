//! What a hub tells its program.

use std::net::SocketAddr;

use crate::cm::{ConnectInfo, PeerId};
use crate::error::Departure;
use crate::verbs::Completion;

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
    pub(in crate::connect) request: ConnectInfo,
}

impl Applicant {
    /// Where its TCP connection comes from, or with rdma_cm the address that it gives for itself.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its private data, which is whatever it chose to send.
    pub fn peer_data(&self) -> &[u8] {
        &self.request.private
    }
}
