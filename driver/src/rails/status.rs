//! What a bond reports about each rail to a peer.

use std::fmt;

/// What a rail is doing for one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RailState {
    /// It waits for its next probe.
    #[default]
    Down,
    /// Fresh queue pairs, or a fresh connection, are being tried. They carry no data yet.
    Probing,
    /// It can carry data.
    Up,
    /// It takes no new data, and is finishing what it has.
    Draining,
    /// It is connected, and carries no data.
    Drained,
}

impl fmt::Display for RailState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One rail to one peer, as this end sees it. Counts run from the start of the session.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RailStatus {
    /// The name that it has at both ends.
    pub name: String,
    /// What it is doing.
    pub state: RailState,
    /// From 0 to 100. A failure costs 20, and each second in service gives 20 back.
    pub health: u8,
    /// Its part of all the bytes that are counted for this peer, from 0 to 1.
    pub share: f64,
    /// The bytes of messages that this end has sent on it. What the peer pulls by RDMA read counts only there.
    pub sent_bytes: u64,
    /// The bytes of messages that have come in on it.
    pub received_bytes: u64,
    /// The messages and stripes that it was carrying when it was lost, and that had to go again.
    pub resends: u64,
    /// How often it has gone down.
    pub failures: u64,
    /// How often it has come up.
    pub joins: u64,
    /// The probes that this end has started. As a rule only the end that connected starts any.
    pub probes: u64,
}
