//! Connection management: the handshake as a state machine with no I/O, its messages, and their two carriers.

mod endpoint;
pub(crate) mod ib;
mod message;
mod state_machine;
pub(crate) mod tcp;
#[cfg(test)]
mod tests;

pub use endpoint::{Endpoint, PathParams};
pub(crate) use message::check_private_data;
pub use message::{ConnParams, ConnectInfo, MAX_PRIVATE_DATA, Reject};
pub use state_machine::{Config, Event, Failure, Handshake, Mode, State};
pub use tcp::PeerId;
