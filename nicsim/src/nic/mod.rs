//! Everything in the device that queue pairs share: memory keys, completion and event queues, and the port.

mod counters;
mod cq;
mod eq;
mod faults;
mod key_changes;
mod keys;
mod port;
mod receive_queue;
mod signals;
mod table;

use std::net::Ipv4Addr;

pub(crate) use counters::{PortCounters, QueueCounters};
pub(crate) use cq::CompletionQueue;
pub(crate) use eq::EventQueue;
pub(crate) use key_changes::KeyChange;
pub(crate) use keys::{AccessError, Key, ListError, Memory, Rights};
pub(crate) use port::{Port, ROCE_ADDRESSES, mac_of_lid};
pub(crate) use receive_queue::{ReceiveError, ReceiveRing, SharedContext, SharedReceiveQueue};
pub(crate) use signals::Signals;
pub(crate) use table::{Table, TableError};

use crate::Config;
use crate::fault::Injector;

/// Logarithms of how many of each object a function can have.
pub(crate) mod log_limit {
    /// Linux 5.10 warns of a card with fewer.
    pub(crate) const QPS: u8 = 18;
    pub(crate) const CQS: u8 = 17;
    pub(crate) const EQS: u8 = 6;
    pub(crate) const KEYS: u8 = 22;
    pub(crate) const PDS: u8 = 17;
    pub(crate) const SRQS: u8 = 15;
    pub(crate) const UARS: u8 = 11;
    pub(crate) const XRCDS: u8 = 15;
}

pub(crate) struct Nic {
    pub(crate) memory: Memory,
    pub(crate) cqs: Table<CompletionQueue>,
    pub(crate) eqs: Table<EventQueue>,
    pub(crate) srqs: Table<SharedReceiveQueue>,
    pub(crate) port: Port,
    pub(crate) signals: Signals,
    pub(crate) faults: Injector,
    /// One set for each `counter_set_id`.
    pub(crate) counters: Box<[QueueCounters; 256]>,
    /// The last time that the function was handed, in nanoseconds. It is also the device clock.
    pub(crate) now: u64,
    /// Atomics' results are stored in the host's byte order, and not big-endian.
    pub(crate) host_endian_atomics: bool,
    /// Firmware asks for pages as queue pairs are made. Not on virtual time, since a thread of the driver gives them.
    pub(crate) pages_on_demand: bool,
    /// Completion queues that have just failed, and whose queue pairs must follow.
    pub(crate) failed_cqs: Vec<u32>,
}

impl Nic {
    pub(crate) fn new(config: &Config, address: Ipv4Addr) -> Self {
        let salt = address.to_bits();
        Self {
            memory: Memory::new(salt),
            cqs: Table::new(24, log_limit::CQS, salt ^ 0x33_0f96),
            eqs: Table::new(8, log_limit::EQS, salt),
            srqs: Table::new(24, log_limit::SRQS, salt ^ 0xc1_7e28),
            port: Port::new(config, address),
            signals: Signals::default(),
            faults: Injector::new(&config.faults),
            counters: Box::new([QueueCounters::default(); 256]),
            now: 0,
            host_endian_atomics: false,
            pages_on_demand: config.physical && !config.virtual_time,
            failed_cqs: Vec::new(),
        }
    }
}
