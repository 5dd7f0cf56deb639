//! A client and a server on a fabric of their own, and messages that can be checked.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use bareverbs::rails::{Bond, BondOptions, Peer, Rail, RailState, RailStatus};
use bareverbs::testing::Fabric;
use nicsim::RunningFunction;
use tempfile::NamedTempFile;

pub const PATIENCE: Duration = Duration::from_secs(120);
pub const LARGE: usize = 600_000;

pub fn options() -> BondOptions {
    Bond::options().deadline(PATIENCE).max_peers(4)
}

pub fn sim(fabric: &Fabric, options: &str) -> Rail {
    format!("{},{options}", fabric.spec()).parse().unwrap()
}

pub fn tcp() -> Rail {
    "tcp:127.0.0.1".parse().unwrap()
}

/// Rails whose functions are named `{side}0`, `{side}1` and so on.
pub fn with_sims(options: BondOptions, fabric: &Fabric, side: &str, count: usize) -> BondOptions {
    (0..count).fold(options, |options, index| options.rail(sim(fabric, &format!("name={side}{index}"))))
}

pub fn functions(fabric: &Fabric) -> Vec<RunningFunction> {
    RunningFunction::list(&fabric.spec().strip_prefix("sim:").unwrap().parse::<nicsim::Config>().unwrap())
        .unwrap()
}

pub fn function(fabric: &Fabric, name: &str) -> RunningFunction {
    functions(fabric).into_iter().find(|function| function.name == name).unwrap()
}

/// A fault plan under which a device fault, and its count, wait until the function has seen an RDMA read.
pub fn after_the_first_read(fault: &str) -> NamedTempFile {
    let plan = NamedTempFile::new().unwrap();
    std::fs::write(
        &plan,
        format!("[[rule]]\naction = '{fault}'\nopcode = 'read'\ndirection = 'both'\nnth = 1\n"),
    )
    .unwrap();
    plan
}

/// Polls a future, and then cancels it.
pub fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

pub fn payload(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.min(4099)];
    fastrand::Rng::with_seed(number as u64).fill(&mut bytes);
    let mut bytes = bytes.repeat(len / 4099 + 1);
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn wait_for(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        thread::sleep(Duration::from_millis(2));
    }
}

pub struct Pair {
    pub client: Bond,
    pub server: Bond,
    pub to_server: Peer,
    pub to_client: Peer,
}

impl Pair {
    pub fn sims(fabric: &Fabric, options: BondOptions, count: usize) -> Self {
        Self::new(
            with_sims(options.clone(), fabric, "client", count),
            with_sims(options, fabric, "server", count),
        )
    }

    /// Connected, with every rail up.
    pub fn new(client: BondOptions, server: BondOptions) -> Self {
        Self::at("127.0.0.1:0", client, server)
    }

    pub fn at(primary: &str, client: BondOptions, server: BondOptions) -> Self {
        let (client, server) =
            (client.open().unwrap(), server.listen(primary.parse().unwrap()).open().unwrap());
        let to_server = client.connect(server.primary_address().unwrap()).unwrap();
        client.send(&to_server, b"").unwrap();
        let to_client = server.receive().unwrap().peer().clone();
        let pair = Self { client, server, to_server, to_client };
        wait_for(|| pair.rails().iter().all(|rail| rail.state == RailState::Up));
        pair
    }

    /// As the server sees them.
    pub fn rails(&self) -> Vec<RailStatus> {
        self.server.status(&self.to_client).unwrap()
    }

    pub fn rail(&self, name: &str) -> RailStatus {
        self.rails().into_iter().find(|rail| rail.name == name).unwrap_or_default()
    }

    /// Waits until more has come in on a rail.
    #[track_caller]
    pub fn sees_traffic_on(&self, name: &str) {
        let before = self.rail(name).received_bytes;
        wait_for(|| self.rail(name).received_bytes > before);
    }

    /// Sends large messages until the server has read part of one over a rail. Gives where that one lay.
    pub fn pull_over(&self, name: &str) -> *const u8 {
        let sent = || self.client.status(&self.to_server).unwrap().into_iter().find(|rail| rail.name == name);
        loop {
            self.client.post(&self.to_server, payload(0, LARGE)).unwrap();
            let place = self.server.receive().unwrap().as_ptr();
            if self.rail(name).received_bytes > sent().unwrap().sent_bytes {
                return place;
            }
        }
    }

    /// Runs `meanwhile` while small and large messages stream to the server, which checks each.
    pub fn streaming(&self, meanwhile: impl FnOnce()) {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let message = |number: usize| payload(number, [8, LARGE, 4096, 70_000][number % 4]);
        let stopped = AtomicBool::new(false);
        thread::scope(|scope| {
            let sender = scope.spawn(|| {
                let numbers = (0..).take_while(|_| !stopped.load(Relaxed));
                let count =
                    numbers.map(|number| self.client.post(&self.to_server, message(number)).unwrap()).count();
                self.client.send(&self.to_server, b"").unwrap();
                count
            });
            let receiver = scope.spawn(|| {
                let messages = std::iter::repeat_with(|| self.server.receive().unwrap());
                let checks = messages.take_while(|got| !got.is_empty()).enumerate();
                checks.filter(|(number, got)| **got == message(*number)).count()
            });
            let stop = Stop(&stopped);
            meanwhile();
            drop(stop);
            assert_eq!(receiver.join().unwrap(), sender.join().unwrap());
        });
    }
}
