//! Connecting: endpoints, their exchange over TCP, and the connections that result, alone or many to a hub.

mod connection;
mod connector;
mod endpoint;
pub mod exchange;
mod failed;
mod goodbye;
mod greeting;
mod handshake;
mod hub;
mod listener;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use connection::Connection;
pub use connector::Connector;
pub use endpoint::Endpoint;
pub use failed::Failed;
pub use goodbye::Departure;
pub use greeting::{ConnectError, MAX_PRIVATE_DATA};
pub use hub::{Applicant, HubOptions, Notice, PeerId};
pub use listener::Listener;
