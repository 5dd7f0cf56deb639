//! A second process for a test: the same test, started again in the peer's role.

use std::io::Read;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio, exit};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, thread};

use bareverbs::{Connection, Connector, Device, ProtectionDomain, QpOptions, Remote};
use rustix::process::{Pid, Signal, kill_process};

use crate::{DEADLINE, eventually};

const ADDRESS: &str = "BAREVERBS_TEST_PEER_ADDRESS";
const DEVICE: &str = "BAREVERBS_TEST_PEER_DEVICE";
/// Bytes in the region that a peer exports.
const REGION_BYTES: usize = 1 << 20;

/// The test's view of its peer, which is killed on drop.
pub struct Peer {
    /// The test's own domain, on a fabric that only the two processes share.
    pub pd: ProtectionDomain,
    /// The connection to the peer.
    pub connection: Connection,
    /// A region of the peer's, with every right.
    pub remote: Remote,
    /// The name of the fabric.
    pub fabric: String,
    process: Process,
}

struct Process(Child);

impl Peer {
    /// Starts a process that connects back and runs `role`. It must be the first thing that a test does, since
    /// the peer runs the test up to this call.
    pub fn start(role: impl FnOnce(&ProtectionDomain, &mut Connection, &bareverbs::Region)) -> Self {
        Self::start_with(["", ""], role)
    }

    /// The same, with more options for the test's device and for the peer's.
    pub fn start_with(
        options: [&str; 2],
        role: impl FnOnce(&ProtectionDomain, &mut Connection, &bareverbs::Region),
    ) -> Self {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let open = |spec: &str| Device::open(spec).unwrap().protection_domain().unwrap();
        // Gives up on a dead peer within about two seconds.
        let connector = |pd| Connector::new(pd).queues(QpOptions::default().timeout(16)).timeout(DEADLINE);

        if let (Ok(address), Ok(spec)) = (env::var(ADDRESS), env::var(DEVICE)) {
            let pd = open(&spec);
            let region = pd.region(REGION_BYTES).unwrap();
            let export = region.export(.., bareverbs::Access::all()).unwrap();
            let mut connection =
                connector(&pd).private_data(&export.remote().to_bytes()).connect(address).unwrap();
            role(&pd, &mut connection, &region);
            drop((connection, export, region, pd));
            exit(0);
        }

        let fabric = format!("peer{}-{}", std::process::id(), STARTED.fetch_add(1, Ordering::Relaxed));
        let [own, spec] = options.map(|options| format!("sim:fabric={fabric},{options}"));
        let (pd, listener) = (open(&own), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", "--include-ignored", thread::current().name().unwrap()]);
        command.env(ADDRESS, listener.local_addr().unwrap().to_string()).env(DEVICE, spec);
        let process = Process(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
        let connection = connector(&pd).accept(&listener).unwrap();
        Self { remote: Remote::from_bytes(connection.peer_data()).unwrap(), pd, connection, fabric, process }
    }

    /// For a role: blocks in a system call until the test calls [`finish`](Self::finish), or dies.
    pub fn block() {
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    }

    /// The `status` file of each of the peer's threads.
    pub fn thread_statuses(&self) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.0.id())).unwrap();
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok()).collect()
    }

    /// Stops the peer with SIGSTOP, and waits until it has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        let is_stopped = |status: &String| status.contains("State:\tT");
        eventually("the peer stops", || self.thread_statuses().iter().all(is_stopped));
    }

    /// Lets a stopped peer go on.
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.0), signal).unwrap();
    }

    /// Ends the peer with SIGKILL.
    pub fn kill(&mut self) {
        self.process.0.kill().unwrap();
        self.process.0.wait().unwrap();
    }

    /// Lets the role end, and asserts that it did so without a panic.
    pub fn finish(mut self) {
        let child = &mut self.process.0;
        drop(child.stdin.take());
        eventually("the peer exits", || child.try_wait().unwrap().is_some());
        assert!(child.wait().unwrap().success(), "the peer failed");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has already gone.
        let _ = (self.0.kill(), self.0.wait());
    }
}
