//! Set-up that the tests share.

use std::process::{Child, Command};
use std::time::Duration;

use bareverbs::testing::Fabric;
use bareverbs::tokio::{Connection, Connector, Listener};
use bareverbs::{Buffer, HubOptions, Pool, ProtectionDomain};

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const ANY_PORT: &str = "127.0.0.1:0";
const SERVER: &str = "BAREVERBS_TEST_SERVER";

#[track_caller]
pub fn assert_says(error: impl std::fmt::Display, words: &str) {
    assert!(error.to_string().contains(words), "{error} does not say {words:?}");
}

/// `BAREVERBS_TEST_STRICT` moves the tests that use this to `sim:strict`.
pub fn fabric() -> Fabric {
    let fabric = Fabric::new();
    if std::env::var_os("BAREVERBS_TEST_STRICT").is_some() { fabric.options("strict") } else { fabric }
}

pub fn small() -> HubOptions {
    HubOptions::default().max_connections(16)
}

/// For a side whose peers are meant to die: it gives up on them within a second.
pub fn hasty() -> HubOptions {
    small().ping_after(Duration::from_millis(20)).queues(|queues| queues.timeout(15).retries(6))
}

pub fn holding(pool: &Pool, bytes: &[u8]) -> Buffer {
    let mut buffer = pool.take().expect("the pool is empty");
    buffer.set(bytes).unwrap();
    buffer
}

/// Fails a test that would otherwise hang.
pub async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it took too long")
}

pub async fn until(mut condition: impl FnMut() -> bool) {
    in_time(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

/// An async listener and a connector, each on a function of its own with eight receives.
pub struct Sides {
    pub listener: Listener,
    pub connector: Connector,
    /// The client's, then the server's.
    pub domains: [ProtectionDomain; 2],
    pub receives: [Pool; 2],
}

impl Sides {
    pub fn new(options: &HubOptions) -> Self {
        let domains: [_; 2] = fabric().domains().unwrap();
        let receives = domains.each_ref().map(|domain| domain.pool(8, 64).unwrap());
        let connector = Connector::new(&domains[0], &receives[0], options).unwrap();
        let listener = Listener::bind(&domains[1], ANY_PORT, &receives[1], options).unwrap();
        Self { listener, connector, domains, receives }
    }

    /// The client's end, then the server's.
    pub async fn connect(&mut self) -> (Connection, Connection) {
        let connecting = self.connector.connect(self.listener.local_addr(), b"from client");
        let accepting = async { self.listener.accept().await?.accept(b"from server") };
        in_time(async { tokio::try_join!(connecting, accepting) }).await.unwrap()
    }

    /// Call it once every connection and message is dropped.
    pub async fn assert_receives_return(self) {
        drop(self.connector);
        in_time(self.listener.close()).await;
        assert_eq!(self.receives[1].available(), 8);
        until(|| self.receives[0].available() == 8).await;
    }
}

/// The running test, started again as a client of `server`. It is killed on drop.
pub struct Process(pub Child);

impl Process {
    pub fn start(fabric: &Fabric, server: impl ToString) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--include-ignored", "--nocapture", std::thread::current().name().unwrap()]);
        command.env("BAREVERBS_DEVICE", fabric.spec()).env(SERVER, server.to_string());
        Self(command.stdout(std::process::Stdio::null()).spawn().unwrap())
    }

    /// In such a process, its domain and its server.
    pub fn role() -> Option<(ProtectionDomain, String)> {
        let server = std::env::var(SERVER).ok()?;
        Some((bareverbs::Device::open_default().unwrap().protection_domain().unwrap(), server))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has already gone.
        _ = (self.0.kill(), self.0.wait());
    }
}

/// Whether the test has a process to itself. If not, this has run it in one.
pub fn is_alone() -> bool {
    let alone = std::env::var_os(SERVER).is_some();
    assert!(alone || Process::start(&fabric(), "none").0.wait().unwrap().success());
    alone
}
