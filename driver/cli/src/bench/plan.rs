//! What one test will do. The client decides it and sends it to the server.

use std::fmt;
use std::time::Duration;

use bareverbs::DeviceInfo;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{Args, units};
use crate::failure::{Failure, Outcome};

pub const MAX_DEPTH: u32 = 4096;
/// Messages up to this size travel inside their work request.
pub const MAX_INLINE: usize = 128;
const DEFAULT_DEPTH: usize = 256;
/// By default, no more than this is in flight, so that it stays in the cache.
const DEFAULT_WINDOW: usize = 512 << 10;
/// From this size on, the gap between one message and the next is not worth a second buffer.
const HUGE: usize = 16 << 20;
/// No choice of depth puts more than this, or one message, in flight.
const MAX_WINDOW: usize = 256 << 20;
const ATOMIC_SIZE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Test {
    SendLat,
    SendBw,
    WriteLat,
    WriteBw,
    ReadLat,
    ReadBw,
    AtomicLat,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Send,
    Write,
    Read,
    Atomic,
}

impl Test {
    pub fn verb(self) -> Verb {
        match self {
            Self::SendLat | Self::SendBw => Verb::Send,
            Self::WriteLat | Self::WriteBw => Verb::Write,
            Self::ReadLat | Self::ReadBw => Verb::Read,
            Self::AtomicLat => Verb::Atomic,
        }
    }

    pub fn is_bandwidth(self) -> bool {
        matches!(self, Self::SendBw | Self::WriteBw | Self::ReadBw)
    }

    /// Whether the server answers each message with one of its own.
    pub fn is_ping_pong(self) -> bool {
        matches!(self, Self::SendLat | Self::WriteLat)
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// A run ends at whichever of the two comes first.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limit {
    pub iters: Option<u64>,
    pub duration: Option<Duration>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    pub test: Test,
    pub size: usize,
    pub limit: Limit,
    pub depth: u32,
    pub batch: u32,
    pub verify: bool,
    pub corrupt: Option<u64>,
    /// The client's, then the server's.
    pub cpus: Option<[usize; 2]>,
    /// Both sides are known to share a core.
    pub one_core: bool,
}

/// The plan for each test that `args` asks for.
pub fn from_args(args: &Args) -> Outcome<Vec<Plan>> {
    if args.test == Some(Test::AtomicLat) && args.size.is_some_and(|size| size != ATOMIC_SIZE) {
        return Err(Failure::usage(format!(
            "an atomic operation is always {ATOMIC_SIZE} bytes; leave --size out"
        )));
    }
    let tests = if args.test.is_some() { args.test.as_slice() } else { Test::value_variants() };
    tests.iter().map(|&test| Plan::new(test, args)).collect()
}

impl Plan {
    fn new(test: Test, args: &Args) -> Outcome<Self> {
        let size = match test {
            Test::AtomicLat => ATOMIC_SIZE,
            _ => args.size.unwrap_or(if test.is_bandwidth() { 64 << 10 } else { 8 }),
        };
        let (depth, batch) = if test.is_bandwidth() {
            let usual = if size >= HUGE { 1 } else { (DEFAULT_WINDOW / size.max(1)).clamp(2, DEFAULT_DEPTH) };
            let depth = args.depth.unwrap_or(args.batch.unwrap_or(0).max(usual as u32));
            (depth, args.batch.unwrap_or(depth.div_ceil(4)))
        } else {
            (1, 1)
        };
        let usual_duration = Duration::from_millis(if args.test.is_some() { 1000 } else { 500 });
        let duration = args.duration.or(args.iters.is_none().then_some(usual_duration));
        let plan = Self {
            test,
            size,
            limit: Limit { iters: args.iters, duration },
            depth,
            batch,
            verify: args.verify,
            corrupt: args.corrupt,
            cpus: args.cpus,
            one_core: args.connect.is_none() && args.cpus.is_some_and(|[client, server]| client == server),
        };
        plan.check().map_err(Failure::usage)?;
        Ok(plan)
    }

    fn check(&self) -> Result<(), String> {
        let Self { size, depth, batch, .. } = *self;
        if depth > MAX_DEPTH || !(1..=depth).contains(&batch) {
            return Err(format!(
                "--batch {batch} does not fit --depth {depth}; lower the one or raise the other"
            ));
        }
        let most = (MAX_WINDOW / size.max(1)).max(1);
        if depth as usize > most {
            let (size, window) = (units::size(size), units::size(MAX_WINDOW));
            return Err(format!(
                "{depth} messages of {size} would put over {window} in flight; use --depth {most}"
            ));
        }
        Ok(())
    }

    /// Checks the plan, which may have come over the network, against a device.
    pub fn check_for(&self, device: &DeviceInfo) -> Outcome {
        self.check().map_err(Failure::new)?;
        let most = device.max_message as usize;
        if self.size > most {
            let (size, most) = (units::size(self.size), units::size(most));
            return Err(Failure::new(format!(
                "--size {size} is more than the device's largest message, {most}"
            )));
        }
        Ok(())
    }

    pub fn is_inline(&self) -> bool {
        self.size <= MAX_INLINE && matches!(self.test.verb(), Verb::Send | Verb::Write)
    }

    /// Whether writes carry an immediate, and so complete a receive. Otherwise only their last byte can tell
    /// the target of them, which proves nothing of the other bytes, and an empty write has none.
    pub fn announces_writes(&self) -> bool {
        self.test.verb() == Verb::Write && (self.verify || self.size == 0 && self.test.is_ping_pong())
    }

    /// How many requests may await their completion. Inline pings need no buffer back, so most can go unsignalled.
    pub fn window(&self) -> u32 {
        if self.test.is_ping_pong() && self.is_inline() { 64 } else { self.depth }
    }

    /// How many receives the target keeps posted.
    pub fn receives(&self) -> u32 {
        match self.size {
            ..=MAX_INLINE => (2 * self.depth).max(16),
            _ if self.depth == 1 => 1,
            _ => self.depth + self.depth.div_ceil(2),
        }
    }

    /// How many places in the target's memory writes take in turn.
    ///
    /// Message `n` is posted once `n - depth` has completed. That took a receive, which was reposted only after
    /// `n - depth - receives` had been checked, so that message's place is free.
    pub fn slots(&self) -> u64 {
        if self.verify && self.test == Test::WriteBw { (self.depth + self.receives()).into() } else { 1 }
    }

    /// The number whose pattern message `number` really carries.
    pub fn contents_of(&self, number: u64) -> u64 {
        number + u64::from(self.corrupt == Some(number))
    }
}
