//! TCP as the carrier of a handshake. The manual calls this the address exchange.

mod acceptor;
mod frame;
mod rdma_cm;
mod session;

pub use acceptor::{Acceptor, PeerId, PendingConnection, Progress};
pub use rdma_cm::{Kind, WRONG_CLIENT};
pub use session::{Encoding, Session};
