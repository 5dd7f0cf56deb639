//! Connecting: endpoints, their exchange over TCP, and the connection that results.

mod connection;
mod connector;
mod endpoint;
mod handshake;

pub use connection::{Connection, Failed};
pub use connector::Connector;
pub use endpoint::Endpoint;
pub use handshake::{ConnectError, MAX_PRIVATE_DATA};
