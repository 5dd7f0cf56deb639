//! The queues that any engine may use: completion, event and receive queues.

mod cq;
mod eq;
mod receive;

pub(super) use self::cq::CompletionQueue;
pub(super) use self::eq::EventQueue;
pub(super) use self::receive::{ReceiveError, ReceiveRing, SharedContext, SharedReceiveQueue};
