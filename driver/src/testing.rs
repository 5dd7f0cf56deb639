//! A kit for testing code that uses this crate: simulated functions that reach each other and nothing else.
//!
//! It needs no root, no set-up and no environment variable, and tests that run in parallel cannot meet.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use crate::{Connection, Connector, Device, ProtectionDomain, QpOptions, Result};
/// Two connected ends, each on a function of its own, on a fabric of their own.
pub fn pair() -> Result<(Connection, Connection)> {
    Fabric::new().pair()
}

/// A fabric that no other test is on. Its functions may outlive this handle.
#[derive(Clone)]
pub struct Fabric {
    spec: String,
}

fn unique_name() -> String {
    // Random, since processes in different containers can share /dev/shm and a process id.
    format!("test-{:016x}", RandomState::new().hash_one(std::process::id()))
}

impl Fabric {
    /// A fabric on real time. Threads, async code and child processes can all use it.
    pub fn new() -> Self {
        Self { spec: format!("sim:fabric={}", unique_name()) }
    }

    /// Adds options of the device string, such as `ib` or `mtu=1024`, for the functions that are opened from now on.
    #[must_use]
    pub fn options(mut self, options: &str) -> Self {
        self.spec = format!("{},{options}", self.spec);
        self
    }

    /// The device string of a new function here. On real time, a child process can take it in `BAREVERBS_DEVICE`.
    pub fn spec(&self) -> &str {
        &self.spec
    }

    /// Opens a new function, and makes a protection domain on it.
    pub fn domain(&self) -> Result<ProtectionDomain> {
        Device::open(self.spec())?.protection_domain()
    }

    /// Does so `N` times: `let [a, b, c] = fabric.domains()?`.
    pub fn domains<const N: usize>(&self) -> Result<[ProtectionDomain; N]> {
        let domains: Vec<_> = (0..N).map(|_| self.domain()).collect::<Result<_>>()?;
        Ok(domains.try_into().expect("there are N"))
    }

    /// Two connected ends, each on a new function. Each has its [`domain`](crate::QueuePair::domain).
    pub fn pair(&self) -> Result<(Connection, Connection)> {
        connect(&self.domain()?, &self.domain()?, &QpOptions::default())
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fabric({})", self.spec)
    }
}

/// Connects two domains of one process, with no socket and no thread.
pub fn connect(
    first: &ProtectionDomain,
    second: &ProtectionDomain,
    options: &QpOptions,
) -> Result<(Connection, Connection)> {
    let [first, second] = [first, second].map(|domain| Connector::new(domain).queues(options.clone()));
    first.meet(&second)
}
