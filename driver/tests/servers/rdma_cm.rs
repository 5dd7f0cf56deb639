//! Connections by the InfiniBand CM, blocking and async.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bareverbs::testing::Fabric;
use bareverbs::{
    Applicant, ConnectError, Connection, Connector, Departure, Device, Error, HubOptions, Listener, Notice,
    PeerId, ProtectionDomain, QpOptions, Status,
};

use crate::support::*;

/// Documentation addresses, which the devices have and the host lacks.
const OWN_ADDRESSES: [[&str; 2]; 2] =
    [["203.0.113.1/24", "203.0.113.2/24"], ["2001:db8::1/64", "2001:db8::2/64"]];

fn open(fabric: &Fabric, options: &str) -> ProtectionDomain {
    Device::open(&format!("{},{options}", fabric.spec())).unwrap().protection_domain().unwrap()
}

fn listen(domain: &ProtectionDomain, address: impl std::net::ToSocketAddrs, options: HubOptions) -> Listener {
    Listener::bind(domain, address, &domain.pool(8, 8192).unwrap(), &options.rdma_cm()).unwrap()
}

fn next(listener: &mut Listener) -> Notice {
    listener.wait(PATIENCE).unwrap().expect("no notice came")
}

/// Connects, and has `answer` deal with the applicant.
fn apply<T>(
    connector: Connector,
    listener: &mut Listener,
    answer: impl FnOnce(&mut Listener, Applicant) -> T,
) -> (Result<Connection, Error>, T) {
    let address = listener.local_addr();
    let client = thread::spawn(move || connector.rdma_cm().connect(address));
    let Notice::Applied(applicant) = next(listener) else { panic!("no applicant came") };
    let answered = answer(listener, applicant);
    (client.join().unwrap(), answered)
}

fn join(connector: Connector, listener: &mut Listener) -> (Connection, PeerId) {
    let (client, id) = apply(connector, listener, |listener, it| listener.accept(it, b"welcome").unwrap());
    assert!(matches!(next(listener), Notice::Joined(joined) if joined == id));
    (client.unwrap(), id)
}

fn padded(bytes: &[u8], len: usize) -> Vec<u8> {
    [bytes, &vec![0; len - bytes.len()]].concat()
}

/// A message of several packets each way, and the client's goodbye.
fn converse(near: &ProtectionDomain, listener: &mut Listener) {
    let (mut client, id) = join(Connector::new(near), listener);
    assert_eq!(client.peer_data(), padded(b"welcome", 196));
    let (pool, text) = (near.pool(2, 5000).unwrap(), [7; 5000]);
    client.receive(pool.take().unwrap()).unwrap();
    client.send(holding(&pool, &text)).unwrap();
    let Notice::Received(_, message) = next(listener) else { panic!("no message came") };
    listener.queue_pair(id).unwrap().send(message.into_buffer().unwrap()).unwrap();
    assert_eq!(client.wait_for(|it| it.operation() == bareverbs::Operation::Receive).unwrap().data(), text);
    assert!(matches!(next(listener), Notice::Completed(_, done) if done.is_ok()));
    client.send(b"last").unwrap();
    client.disconnect(PATIENCE).unwrap();
    assert!(matches!(next(listener), Notice::Received(_, message) if message.data() == b"last"));
    assert!(matches!(next(listener), Notice::Left(_, Departure::Goodbye)));
}

#[test]
fn a_device_s_own_address_reaches_it() {
    for [near, far] in OWN_ADDRESSES {
        let (fabric, ip) = (fabric(), far.split('/').next().unwrap().parse().unwrap());
        let [near, far] = [near, far].map(|ip| open(&fabric, &format!("ip={ip}")));
        let mut listener = listen(&far, SocketAddr::new(ip, 7174), small());
        converse(&near, &mut listener);
        converse(&far, &mut listener);
        let again = Listener::bind(&far, (ip, 7174), &far.pool(1, 64).unwrap(), &small().rdma_cm());
        assert_says(again.unwrap_err(), "in use");
        assert_says(Connector::new(&near).rdma_cm().connect((ip, 7175)).unwrap_err(), "nothing listens");
    }
}

#[test]
fn a_host_s_address_reaches_the_device_that_listens_there() {
    for options in ["eth", "ib"] {
        let [near, far] = fabric().options(options).domains().unwrap();
        converse(&near, &mut listen(&far, ANY_PORT, small()));
    }
}

#[test]
fn the_smaller_mtu_holds_whichever_side_has_it() {
    for mtus in [[512, 4096], [4096, 512]] {
        let fabric = fabric();
        let [near, far] = mtus.map(|mtu| open(&fabric, &format!("mtu={mtu}")));
        let mut listener = listen(&far, ANY_PORT, small());
        let (client, id) = join(Connector::new(&near), &mut listener);
        let infos = [client.query(), listener.queue_pair(id).unwrap().query()];
        assert_eq!(infos.map(|info| info.unwrap().attributes.mtu), [Some(512); 2]);
    }
}

#[test]
fn a_rejection_carries_its_reason_and_its_bytes() {
    let [near, far] = fabric().domains().unwrap();
    let (mut listener, connector) =
        (listen(&far, ANY_PORT, small()), Connector::new(&near).private_data(b"hello"));
    let (refused, ()) = apply(connector.clone(), &mut listener, |listener, applicant| {
        assert_eq!(applicant.peer_data(), padded(b"hello", 56));
        listener.reject_with(applicant, &[0, 0, 4]).unwrap();
    });
    let Err(Error::Connect { cause: ConnectError::CmRejected { reason: 28, private_data, .. }, .. }) =
        refused
    else {
        panic!("{refused:?}")
    };
    assert_eq!(private_data, padded(&[0, 0, 4], 148));

    let (refused, ()) =
        apply(connector.clone(), &mut listener, |it, applicant| it.reject(applicant, &"€".repeat(99)));
    assert_says(refused.unwrap_err(), &format!("{:?}", "€".repeat(49)));
    let (refused, error) =
        apply(connector.clone(), &mut listener, |it, applicant| it.accept(applicant, &[1; 197]));
    [refused.unwrap_err(), error.unwrap_err()].into_iter().for_each(|error| assert_says(error, "196"));
    let (refused, ()) = apply(connector.clone(), &mut listener, |listener, _| listener.close());
    assert_says(refused.unwrap_err(), "the listener has closed");
    assert_says(connector.private_data(&[1; 57]).rdma_cm().connect("127.0.0.1:1").unwrap_err(), "56");
}

#[test]
fn a_wait_ends_at_the_peer_s_disconnection_after_its_last_message() {
    let [near, far] = fabric().domains().unwrap();
    let mut listener = listen(&far, ANY_PORT, small());
    let (mut client, id) = join(Connector::new(&near), &mut listener);
    (0..2).for_each(|_| client.receive(near.buffer(8).unwrap()).unwrap());
    listener.queue_pair(id).unwrap().send(b"last").unwrap();
    listener.disconnect(id);
    while !matches!(next(&mut listener), Notice::Left(_, Departure::Closed)) {}
    assert_eq!(client.wait().unwrap().data(), b"last");
    assert!(matches!(client.wait().unwrap_err().error(), Error::Disconnected(Departure::Goodbye)));
    assert_eq!(client.wait().unwrap_err().status(), Some(Status::Flushed));
}

#[test]
fn a_connection_lasts_as_long_as_its_queue_pair() {
    let [near, far] = fabric().domains().unwrap();
    let mut listener = listen(&far, ANY_PORT, small());
    let (mut pair, _cq) = join(Connector::new(&near), &mut listener).0.into_queues();
    assert!(listener.wait(Duration::from_millis(50)).unwrap().is_none());
    pair.send(b"still here").unwrap();
    assert!(matches!(next(&mut listener), Notice::Received(..)));
    drop(pair);
    assert!(matches!(next(&mut listener), Notice::Left(_, Departure::Goodbye)));
}

#[test]
fn a_killed_client_is_lost() {
    if let Some((domain, server)) = Process::role() {
        let _connection = Connector::new(&domain).rdma_cm().connect(server).unwrap();
        return thread::sleep(PATIENCE);
    }
    let fabric = fabric();
    let mut listener = listen(&fabric.domain().unwrap(), ANY_PORT, small().ping_after(Duration::MAX));
    let client = Process::start(&fabric, listener.local_addr());
    let Notice::Applied(applicant) = next(&mut listener) else { panic!("no applicant came") };
    listener.accept(applicant, b"").unwrap();
    assert!(matches!(next(&mut listener), Notice::Joined(_)));
    drop(client);
    assert!(matches!(next(&mut listener), Notice::Left(_, Departure::Lost)));
}

#[test]
fn a_request_that_nobody_answers_says_so() {
    let fabric = fabric();
    let [near, far] = OWN_ADDRESSES[0].map(|ip| open(&fabric, &format!("ip={ip}")));
    let (connector, listener) = (Connector::new(&near).rdma_cm(), listen(&far, "203.0.113.2:0", small()));
    assert_says(
        connector.timeout(Duration::from_millis(50)).connect(listener.local_addr()).unwrap_err(),
        "no answer",
    );
}

#[test]
fn a_device_that_fails_ends_a_request() {
    let fabric = fabric();
    // The first completion is that of the request itself.
    let [near, far] = ["fault=removal@cqe:1", "eth"].map(|options| open(&fabric, options));
    let listener = listen(&far, ANY_PORT, small());
    let connector = Connector::new(&near).rdma_cm().queues(QpOptions::default().send_depth(1));
    assert!(matches!(connector.connect(listener.local_addr()), Err(Error::DeviceFailed { .. })));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn more_clients_than_the_backlog_connect_and_leave() {
    const CLIENTS: usize = 40;
    let options = small().max_connections(CLIENTS as u32).max_handshakes(CLIENTS / 2).rdma_cm();
    let mut sides = Sides::new(&options);
    let (connector, address) = (Arc::new(sides.connector.clone()), sides.listener.local_addr());
    let mut tasks = tokio::task::JoinSet::new();
    for number in 0..CLIENTS as u8 {
        let connector = connector.clone();
        tasks.spawn(async move {
            let server = connector.connect(address, &[number]).await.unwrap();
            assert_eq!(server.peer_data(), padded(&[number], 196));
            server.send(&[number]).await.unwrap();
            server.disconnect().await.unwrap();
        });
    }
    for _ in 0..CLIENTS {
        let incoming = in_time(sides.listener.accept()).await.unwrap();
        let number = incoming.peer_data()[0];
        let client = incoming.accept(&[number]).unwrap();
        tasks.spawn(async move {
            assert_eq!(client.receive().await.unwrap().unwrap().data(), [number]);
            assert!(client.receive().await.unwrap().is_none());
        });
    }
    in_time(tasks.join_all()).await;
    drop(connector);
    sides.assert_receives_return().await;
}

#[tokio::test]
async fn a_cancelled_request_leaves_no_connection() {
    let mut sides = Sides::new(&small().rdma_cm());
    let incoming = tokio::select! {
        _ = sides.connector.connect(sides.listener.local_addr(), b"") => panic!("nobody accepted it"),
        incoming = sides.listener.accept() => incoming.unwrap(),
    };
    if let Ok(connection) = incoming.accept(b"") {
        assert_eq!(in_time(connection.ended()).await, Departure::Unconfirmed);
    }
    let (client, server) = sides.connect().await;
    client.abort();
    assert_eq!(in_time(server.ended()).await, Departure::Goodbye);
    drop((client, server));
    sides.assert_receives_return().await;
}
