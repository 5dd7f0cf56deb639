//! What one test will do. The client decides it and sends it to the server.

use std::fmt;
use std::time::Duration;

use bareverbs::DeviceInfo;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::units;
use crate::support::failure::{Failure, Outcome};
use crate::support::system;

pub const MAX_DEPTH: u32 = 4096;
pub const MAX_QPS: u32 = 1024;
pub const MAX_THREADS: u32 = 64;
/// Messages up to this size travel inside their work request.
pub const MAX_INLINE: usize = 128;
const DEFAULT_DEPTH: usize = 256;
/// By default, no more than this is in flight, so that it stays in the cache.
const DEFAULT_WINDOW: usize = 512 << 10;
/// The most requests of a ping-pong that await their completion, and the most that their buffers take on a thread.
const PING_WINDOW: usize = 64;
const PING_BYTES: usize = 64 << 10;
/// From this size on, the gap between one message and the next is not worth a second buffer.
const HUGE: usize = 16 << 20;
/// No choice of depth puts more than this, or one message, in flight.
const MAX_WINDOW: usize = 256 << 20;
const WARM_UP_ITERS: u64 = 10_000;
const WARM_UP_TIME: Duration = Duration::from_millis(20);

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

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    Server,
}

/// A run ends at whichever of the two comes first.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limit {
    pub iters: Option<u64>,
    pub duration: Option<Duration>,
}

impl Limit {
    /// The part of it that falls to one of several threads.
    pub fn share(self, thread: u32, threads: u32) -> Self {
        let (thread, threads) = (u64::from(thread), u64::from(threads));
        Self { iters: self.iters.map(|iters| iters / threads + u64::from(thread < iters % threads)), ..self }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    pub test: Test,
    pub size: usize,
    pub limit: Limit,
    /// Of each queue pair.
    pub depth: u32,
    pub batch: u32,
    /// Queue pairs on each thread.
    pub qps: u32,
    pub threads: u32,
    /// A limit on all of a thread's queue pairs together.
    pub total_depth: Option<u32>,
    /// Whether the user chose each of those five, so that the table shows it.
    pub chosen: [bool; 5],
    /// Whether a thread's queue pairs share one completion queue.
    pub shared_cq: bool,
    pub verify: bool,
    pub corrupt: Option<u64>,
    /// The client's, then the server's.
    pub cpus: Option<[usize; 2]>,
    /// Both sides are known to share a core.
    pub one_core: bool,
}

/// The depth and the batch, each as it was chosen or else as suits the size.
pub fn window(test: Test, size: usize, [depth, batch]: [Option<u32>; 2]) -> (u32, u32) {
    if !test.is_bandwidth() {
        return (1, 1);
    }
    let usual = if size >= HUGE { 1 } else { (DEFAULT_WINDOW / size.max(1)).clamp(2, DEFAULT_DEPTH) };
    let depth = depth.unwrap_or(batch.unwrap_or(0).max(usual as u32));
    (depth, batch.unwrap_or(depth.div_ceil(4)))
}

/// The depth that each of `qps` queue pairs needs, if they take turns to fill a `total` in batches.
pub fn depth_within(total: u32, batch: u32, qps: u32) -> u32 {
    total.div_ceil(qps).next_multiple_of(batch).min(total)
}

impl Plan {
    /// Another test on the same CPUs, with every other option at its default.
    pub fn plain(&self, test: Test, size: usize, limit: Limit) -> Self {
        let (depth, batch) = window(test, size, [None; 2]);
        let (qps, threads, total_depth, shared_cq) = (1, 1, None, false);
        let shape = Self { depth, batch, qps, threads, total_depth, shared_cq, ..*self };
        Self { test, size, limit, verify: false, corrupt: None, ..shape }
    }

    /// The test, the size, and what else is more than one.
    pub fn title(&self) -> String {
        let depth = self.total_depth.map_or(("depth", self.depth), |total| ("total depth", total));
        let shape = [depth, ("batch", self.batch), ("qps", self.qps), ("threads", self.threads)];
        let start = format!("{}, {}", self.test, units::size(self.size));
        shape
            .iter()
            .filter(|(_, count)| *count > 1)
            .fold(start, |title, (name, count)| format!("{title}, {name} {count}"))
            + if self.shared_cq { ", shared CQ" } else { "" }
    }

    /// Keeps the caller, which is one side's thread number `thread`, on its CPU if it has one.
    pub fn pin(&self, role: Role, thread: u32) -> Outcome {
        self.cpus.map_or(Ok(()), |cpus| {
            system::pin_this_thread(cpus[role as usize].saturating_add(thread as usize))
        })
    }

    pub fn check(&self) -> Result<(), String> {
        let Self { size, depth, batch, qps, threads, .. } = *self;
        if !(1..=MAX_QPS).contains(&qps) || !(1..=MAX_THREADS).contains(&threads) {
            return Err(format!("--qps may be 1 to {MAX_QPS}, and --threads 1 to {MAX_THREADS}"));
        }
        if self.limit.iters.is_some_and(|iters| iters < threads.into()) {
            return Err(format!("--iters counts for all threads, so it must be at least {threads}"));
        }
        let (option, asked) = self.total_depth.map_or(("--depth", depth), |total| ("--total-depth", total));
        if asked > MAX_DEPTH || !(batch.max(1)..=asked).contains(&depth) || batch == 0 {
            return Err(format!(
                "--batch {batch} does not fit {option} {asked}; lower the one or raise the other"
            ));
        }
        if self.total_depth.is_some() && !(self.shared_cq && depth == depth_within(asked, batch, qps)) {
            return Err("--total-depth needs --shared-cq, and sets the depth of each queue pair".into());
        }
        let (most, pairs) = ((MAX_WINDOW / size.max(1)).max(1), (qps * threads) as usize);
        if depth as usize * pairs > most {
            let (count, size, window) = (depth as usize * pairs, units::size(size), units::size(MAX_WINDOW));
            let remedy = match most / pairs {
                0 => "fewer queue pairs".to_owned(),
                _ if self.total_depth.is_some() => {
                    return Err(format!(
                        "each queue pair needs buffers for {depth} messages of {size}, which is over {window} for \
                         {pairs} of them; use a lower --batch or --total-depth"
                    ));
                }
                depth => format!("--depth {depth}"),
            };
            return Err(format!(
                "{count} messages of {size} would put over {window} in flight; use {remedy}"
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
        if self.completions() > device.max_completions {
            let (needed, most) = (self.completions(), device.max_completions);
            return Err(Failure::new(format!(
                "the completion queue would need {needed} entries, and the device allows {most}; lower --depth or --qps"
            )));
        }
        Ok(())
    }

    /// The untimed run that comes first, and goes round every queue if it has the time. A verified run has none, so
    /// that it reports exactly the messages that it was asked for.
    pub fn warm_up(&self) -> Option<Limit> {
        let enough =
            WARM_UP_ITERS.max(u64::from(self.completions()) * u64::from(self.queues() * self.threads));
        let iters = self.limit.iters.map_or(enough, |iters| iters.min(enough));
        (!self.verify).then_some(Limit { iters: Some(iters), duration: Some(WARM_UP_TIME) })
    }

    pub fn is_inline(&self) -> bool {
        self.size <= MAX_INLINE && matches!(self.test.verb(), Verb::Send | Verb::Write)
    }

    /// Whether writes carry an immediate, and so complete a receive. Otherwise only their last byte can tell
    /// the target of them, which proves nothing of the other bytes, and an empty write has none.
    pub fn announces_writes(&self) -> bool {
        self.test.verb() == Verb::Write && (self.verify || self.size == 0 && self.test.is_ping_pong())
    }

    /// How many requests of a queue pair may await their completion. A ping-pong goes on without them, so most of its
    /// requests can be unsignalled, unless the buffers that they hold would crowd the cache.
    pub fn window(&self) -> u32 {
        match (self.test.is_ping_pong(), self.is_inline()) {
            (false, _) => self.depth,
            (true, true) => PING_WINDOW as u32,
            (true, false) => (PING_BYTES / self.size / self.qps as usize).clamp(1, PING_WINDOW) as u32,
        }
    }

    /// How many completion queues a thread has.
    pub fn queues(&self) -> u32 {
        if self.shared_cq { 1 } else { self.qps }
    }

    /// The depth of each. A ping takes an entry too.
    pub fn completions(&self) -> u32 {
        (self.window() + self.receives() + 1) * (self.qps / self.queues())
    }

    /// How many receives the target keeps posted on each queue pair.
    pub fn receives(&self) -> u32 {
        match self.size {
            ..=MAX_INLINE => (2 * self.depth).max(16),
            // With a spare one, an answer need not wait for the repost.
            _ if self.depth == 1 => self.window().min(2),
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
