//! Many wakes, many queue pairs and many processes.

use std::collections::HashMap;
use std::sync::mpsc;
use std::thread;

use bareverbs::testing::Fabric;
use bareverbs::tokio::{Connection, Connector, Listener};
use bareverbs::{Access, HubOptions, Operation, ProtectionDomain, QpOptions, QueuePair, Remote, Request};

use crate::support::*;

fn join(first: &mut QueuePair, second: &mut QueuePair) {
    first.connect(&second.endpoint()).unwrap();
    second.connect(&first.endpoint()).unwrap();
}

/// Each completion is caused by another thread while its queue is being armed, and nothing but its notice leads to
/// a poll. So one lost notice stops its queue for good, and one too many finds the queue empty.
fn arm_and_wake(cycles: u64) {
    const QUEUES: usize = 16;
    let domain = Fabric::new().domain().unwrap();
    let channel = domain.device().completion_channel().unwrap();
    let (mut queues, mut pairs) = (HashMap::new(), HashMap::new());
    for _ in 0..QUEUES {
        let cq = domain.device().completion_queue_on(4, &channel).unwrap();
        let mut pair = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
        pair.connect(&pair.endpoint()).unwrap();
        pairs.insert(cq.number(), pair);
        queues.insert(cq.number(), cq);
    }
    let (orders, ordered) = mpsc::channel();
    let poster = thread::spawn(move || {
        for (queue, id) in ordered {
            pairs.get_mut(&queue).unwrap().post(Request::write(&[], Remote::default()).id(id)).unwrap();
        }
    });
    let (mut expected, mut ids) = (HashMap::new(), 0..cycles);
    let mut idle: Vec<u32> = queues.keys().copied().collect();
    for cycle in 0..cycles {
        for (queue, id) in idle.drain(..).zip(&mut ids) {
            expected.insert(queue, id);
            orders.send((queue, id)).unwrap();
            queues.get_mut(&queue).unwrap().arm().unwrap();
        }
        let queue = channel.wait(PATIENCE).unwrap_or_else(|| panic!("a notice was lost by cycle {cycle}"));
        let completion = queues.get_mut(&queue).unwrap().poll().expect("a notice came with no completion");
        assert_eq!((completion.is_ok(), Some(completion.id())), (true, expected.remove(&queue)));
        idle.push(queue);
    }
    drop(orders);
    poster.join().unwrap();
    assert!(expected.is_empty() && channel.try_next().is_none());
}

#[test]
fn a_few_wakes_lose_no_event() {
    arm_and_wake(5000);
}

#[test]
#[ignore = "long"]
fn a_million_wakes_lose_no_event() {
    arm_and_wake(1_000_000);
}

/// In each round, every queue pair of both functions has a receive, a send, a write and a read outstanding.
#[test]
#[ignore = "long"]
fn a_function_keeps_4096_queue_pairs_busy() {
    const PAIRS: usize = 4096;
    let options = QpOptions::default().send_depth(4).receive_depth(1);
    let mut sides = Fabric::new().domains::<2>().unwrap().map(|domain| {
        let cq = domain.device().completion_queue(4 * PAIRS as u32).unwrap();
        let pairs: Vec<_> = (0..PAIRS).map(|_| domain.queue_pair(&cq, &options).unwrap()).collect();
        let export = domain.region(8 * PAIRS).unwrap().export(.., Access::all()).unwrap();
        (pairs, cq, domain.pool(2 * PAIRS, 8).unwrap(), export)
    });
    let [(near, ..), (far, ..)] = &mut sides;
    near.iter_mut().zip(far).for_each(|(near, far)| join(near, far));
    let remotes = [1, 0].map(|other| sides[other].3.remote());

    for round in 0..8 {
        let stamp = |id: u64| (id << 8 | round).to_be_bytes();
        for (pairs, _, pool, _) in &mut sides {
            (0..).zip(pairs).for_each(|(id, pair)| pair.receive_with_id(pool.take().unwrap(), id).unwrap());
        }
        for ((pairs, _, pool, _), remote) in sides.iter_mut().zip(remotes) {
            for (id, pair) in (0..).zip(pairs) {
                let word = remote.slice(8 * id..).unwrap();
                pair.post(Request::write(&stamp(id), word).id(id)).unwrap();
                pair.post(Request::read(pool.take().unwrap(), word).id(id)).unwrap();
                pair.post(Request::send(&stamp(id)).id(id)).unwrap();
            }
        }
        for (pairs, cq, pool, _) in &mut sides {
            let mut counts = vec![0; PAIRS];
            for _ in 0..4 * PAIRS {
                let completion = cq.wait(PATIENCE).unwrap().expect("a completion is missing");
                let id = completion.id();
                completion.check().unwrap();
                assert_eq!(completion.queue_pair(), pairs[id as usize].number());
                if matches!(completion.operation(), Operation::Read | Operation::Receive) {
                    assert_eq!(completion.data(), stamp(id));
                }
                counts[id as usize] += 1;
            }
            assert!(counts == [4; PAIRS] && pool.available() == pool.count());
        }
    }
}

const PROCESSES: usize = 64;

/// The processes share two cores, so one may be kept waiting for seconds.
fn crowded() -> HubOptions {
    HubOptions::default()
        .max_connections(PROCESSES as u32)
        .timeout(PATIENCE)
        .ping_after(PATIENCE)
        .queues(|queues| queues.timeout(19))
}

async fn next_text(connection: &Connection) -> String {
    String::from_utf8(connection.receive().await.unwrap().unwrap().data().to_vec()).unwrap()
}

/// Tells the leader where it listens, connects to all who did so before it, and is connected to by the rest.
async fn member(domain: ProtectionDomain, leader: String) {
    let [inbound, outbound] = [(); 2].map(|()| domain.pool(2 * PROCESSES, 2048).unwrap());
    let mut listener = Listener::bind(&domain, ANY_PORT, &inbound, &crowded()).unwrap();
    let connector = Connector::new(&domain, &outbound, &crowded()).unwrap();
    let own = listener.local_addr().to_string();
    let leader = connector.connect(leader, own.as_bytes()).await.unwrap();
    let roll = next_text(&leader).await;
    let earlier: Vec<_> = roll.split(' ').take_while(|address| *address != own).collect();

    let connecting = async {
        let mut peers = Vec::new();
        for address in &earlier {
            peers.push(connector.connect(address, own.as_bytes()).await.unwrap());
        }
        peers
    };
    let accepting = async {
        let mut peers = Vec::new();
        for _ in earlier.len() + 1..roll.split(' ').count() {
            peers.push(listener.accept().await.unwrap().accept(own.as_bytes()).unwrap());
        }
        peers
    };
    let (connected, accepted) = tokio::join!(connecting, accepting);
    let peers: Vec<_> = connected.iter().chain(&accepted).collect();
    for peer in &peers {
        peer.send(&own).await.unwrap();
    }
    for peer in &peers {
        assert_eq!(next_text(peer).await.as_bytes(), peer.peer_data());
    }
    leader.send(&peers.len().to_string()).await.unwrap();
    assert_eq!(leader.receive().await.unwrap().map(drop), None);
}

/// The test's own process leads, and every process has a connection to every other.
#[tokio::test]
#[ignore = "long"]
async fn a_fabric_holds_64_processes() {
    if let Some((domain, leader)) = Process::role() {
        return in_time(member(domain, leader)).await;
    }
    let fabric = Fabric::new();
    let domain = fabric.domain().unwrap();
    let pool = domain.pool(1, 2048).unwrap();
    let mut listener =
        Listener::bind(&domain, ANY_PORT, &domain.pool(PROCESSES, 8).unwrap(), &crowded()).unwrap();
    let processes: Vec<_> = (1..PROCESSES).map(|_| Process::start(&fabric, listener.local_addr())).collect();
    in_time(async {
        let mut members = Vec::new();
        for _ in &processes {
            members.push(listener.accept().await.unwrap().accept(b"").unwrap());
        }
        let roll = members.iter().map(Connection::peer_data).collect::<Vec<_>>().join(&b' ');
        for member in &members {
            member.send(holding(&pool, &roll)).await.unwrap();
        }
        for member in &members {
            assert_eq!(next_text(member).await, (PROCESSES - 2).to_string());
        }
        listener.close().await;
    })
    .await;
    for mut process in processes {
        assert!(process.0.wait().unwrap().success());
    }
}

#[test]
#[ignore = "long"]
fn one_queue_pair_too_many_is_refused_with_the_limit() {
    let domain = Fabric::virtual_time().domain().unwrap();
    let (cq, limit) = (domain.device().completion_queue(1).unwrap(), domain.device().info().max_queue_pairs);
    let options = QpOptions::default().send_depth(1).receive_depth(0);
    let make = || domain.raw_queue_pair(cq.as_ref(), cq.as_ref(), &options);
    let mut pairs: Vec<_> = (0..limit).map(|_| make().unwrap()).collect();
    assert_says(make().unwrap_err(), &format!("its limit is {limit}"));
    pairs.pop();
    make().unwrap();
    // Destroying them one by one would double the time.
    std::mem::forget(pairs);
}
