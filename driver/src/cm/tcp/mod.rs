//! TCP as the carrier of a handshake. The manual calls this the address exchange.

mod acceptor;
mod frame;
mod session;

pub use acceptor::PeerId;
pub(crate) use acceptor::{Acceptor, PendingConnection, Progress};
pub(crate) use session::Session;
