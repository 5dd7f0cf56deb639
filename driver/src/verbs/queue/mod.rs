//! Work queues: the rings that the device reads, and the ledgers of what is outstanding on them.

mod ledger;
mod receive;
mod send;
mod shape;
mod shared;
mod wqe;

pub(super) use ledger::{Ledger, Side, Slot, Tag};
pub(super) use receive::{ReceiveQueue, ReceiveShape, Scatter};
pub(super) use send::{Ring, SendQueue};
pub(super) use shape::SendShape;
pub use shared::SharedReceiveQueue;
pub(super) use shared::SharedReceives;
pub(super) use wqe::Counter;
