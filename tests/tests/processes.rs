//! Two processes, one of which is blocked, spinning, idle or dead.

use std::sync::atomic::Ordering::Acquire;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bareverbs::{Completion, Connection, Endpoint, QpOptions, Request, Status};
use bareverbs_tests::{DEADLINE, Peer, eventually};

fn completed(connection: &mut Connection) -> Completion {
    connection.wait_timeout(DEADLINE).unwrap().expect("a completion within the deadline")
}

/// Writes, reads back and adds, all past the region's first word. The peer's program takes no part.
fn one_sided_round(peer: &mut Peer, round: u8) {
    let remote = peer.remote.slice(8..).unwrap();
    let data: Vec<u8> = (0..remote.len()).map(|at| (at % 251) as u8 ^ round).collect();
    let mut buffer = peer.pd.buffer(data.len()).unwrap();
    buffer.set(&data).unwrap();
    peer.connection.write(buffer, remote).unwrap();
    let mut buffer = completed(&mut peer.connection).into_buffer().unwrap();
    buffer.fill(0);
    peer.connection.read(buffer, remote).unwrap();
    assert!(completed(&mut peer.connection).data() == data, "round {round} read something else");
    peer.connection.post(Request::fetch_add(peer.pd.buffer(8).unwrap(), remote, 1)).unwrap();
    assert_eq!(
        completed(&mut peer.connection).fetched(),
        data.first_chunk().copied().map(u64::from_ne_bytes)
    );
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim()
}

/// The peer's context switches so far, if all its threads are asleep. One that spins alone on a core has none.
fn switches_if_asleep(peer: &Peer) -> Option<u64> {
    let switches = |status: &String| {
        let count = |name| field(status, name).parse::<u64>().unwrap();
        let asleep = field(status, "State:").starts_with('S');
        asleep.then(|| count("voluntary_ctxt_switches:") + count("nonvoluntary_ctxt_switches:"))
    };
    peer.thread_statuses().iter().map(switches).sum()
}

/// Timers that traffic started may fire at first. After them, only the driver's look at the health counter is left,
/// once a second.
fn assert_comes_to_rest(peer: &Peer) {
    eventually("a second passes in which the peer's threads wake at most twice", || {
        let before = switches_if_asleep(peer);
        sleep(Duration::from_secs(1));
        before.zip(switches_if_asleep(peer)).is_some_and(|(before, after)| after <= before + 2)
    });
}

#[test]
fn one_sided_operations_complete_while_the_target_is_blocked() {
    let mut peer = Peer::start(|_, connection, _| {
        // A poll makes the device expect another.
        assert!(connection.poll().is_none());
        Peer::block();
    });
    for round in 0..10 {
        eventually("the peer sleeps", || switches_if_asleep(&peer).is_some());
        one_sided_round(&mut peer, round);
    }
    peer.finish();
}

#[test]
fn one_sided_operations_complete_while_the_target_spins_on_memory() {
    let mut peer = Peer::start(|_, connection, region| {
        assert!(connection.poll().is_none());
        let start = Instant::now();
        while region.words()[0].load(Acquire) != u64::MAX {
            assert!(start.elapsed() < DEADLINE, "the write never showed");
        }
        Peer::block();
    });
    (0..10).for_each(|round| one_sided_round(&mut peer, round));
    peer.connection.write(&[0xff; 8], peer.remote).unwrap();
    completed(&mut peer.connection);
    peer.finish();
}

#[test]
fn an_idle_device_uses_no_cpu() {
    let mut peer = Peer::start(|pd, connection, _| {
        connection.receive(pd.buffer(8).unwrap()).unwrap();
        connection.send(b"awake").unwrap();
        completed(connection);
        Peer::block();
    });
    peer.connection.receive(peer.pd.buffer(8).unwrap()).unwrap();
    completed(&mut peer.connection);
    one_sided_round(&mut peer, 0);
    assert_comes_to_rest(&peer);
    one_sided_round(&mut peer, 1);
    peer.finish();
}

#[test]
fn a_wait_on_a_completion_channel_uses_no_cpu() {
    let mut peer = Peer::start(|pd, connection, _| {
        let channel = pd.device().completion_channel().unwrap();
        let mut cq = pd.device().completion_queue_on(4, &channel).unwrap();
        let mut pair = pd.queue_pair(&cq, &QpOptions::default()).unwrap();
        connection.receive(pd.buffer(Endpoint::BYTES).unwrap()).unwrap();
        pair.connect(&Endpoint::from_bytes(completed(connection).data()).unwrap()).unwrap();
        pair.receive(pd.buffer(8).unwrap()).unwrap();
        cq.arm().unwrap();
        connection.send(&pair.endpoint().to_bytes()).unwrap();
        assert_eq!(channel.wait(DEADLINE * 2), Some(cq.number()));
        assert_eq!(cq.poll().unwrap().data(), b"wake up");
    });
    let cq = peer.pd.device().completion_queue(4).unwrap();
    let mut pair = peer.pd.queue_pair(&cq, &QpOptions::default()).unwrap();
    peer.connection.send(&pair.endpoint().to_bytes()).unwrap();
    completed(&mut peer.connection);
    peer.connection.receive(peer.pd.buffer(Endpoint::BYTES).unwrap()).unwrap();
    pair.connect(&Endpoint::from_bytes(completed(&mut peer.connection).data()).unwrap()).unwrap();
    assert_comes_to_rest(&peer);
    pair.send(b"wake up").unwrap();
    peer.finish();
}

#[test]
fn a_listener_that_waits_uses_no_cpu() {
    let peer = Peer::start(|pd, _, _| {
        let (receives, options) = (pd.pool(4, 8).unwrap(), bareverbs::HubOptions::default());
        let mut listener = bareverbs::Listener::bind(pd, "127.0.0.1:0", &receives, &options).unwrap();
        // A visitor that comes and goes leaves no timer ringing.
        drop(std::net::TcpStream::connect(listener.local_addr()).unwrap());
        listener.wait(DEADLINE * 2).unwrap();
    });
    assert_comes_to_rest(&peer);
}

#[test]
fn a_killed_peer_fails_requests_with_retry_exceeded() {
    let mut peer = Peer::start(|_, _, _| Peer::block());
    one_sided_round(&mut peer, 0);
    // With no receive at the peer, the send and what follows it are in flight when the peer dies.
    peer.connection.send(b"waiting").unwrap();
    peer.connection.write(peer.pd.buffer(1 << 16).unwrap(), peer.remote).unwrap();
    peer.kill();
    for status in [Status::RetryExceeded, Status::Flushed] {
        assert_eq!(peer.connection.wait_timeout(DEADLINE).unwrap_err().status(), Some(status));
    }

    let (mut first, mut second) = peer.pd.loopback().unwrap();
    second.receive(peer.pd.buffer(8).unwrap()).unwrap();
    first.send(b"alive").unwrap();
    assert_eq!(completed(&mut second).data(), b"alive");
}

#[test]
fn a_killed_peer_ends_a_wait_for_a_message() {
    let mut peer = Peer::start(|_, _, _| Peer::block());
    peer.connection.receive(peer.pd.buffer(8).unwrap()).unwrap();
    peer.kill();
    assert_eq!(peer.connection.wait_timeout(DEADLINE).unwrap_err().status(), Some(Status::RetryExceeded));
}
