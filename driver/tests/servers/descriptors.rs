//! The descriptors of listeners and connectors: when there are too few, and when the process forks.
//! Each test runs in a process of its own.

#![expect(unsafe_code, reason = "forks, and sets a limit")]

use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use bareverbs::testing::{Action, Fabric, FaultPlan, Rule};
use bareverbs::{Listener, Notice, ProtectionDomain, QpOptions};

use crate::support::*;

const LIMIT: i32 = 256;

/// Takes every descriptor that is left.
fn hoard() -> Vec<File> {
    let limit = libc::rlimit { rlim_cur: LIMIT as _, rlim_max: LIMIT as _ };
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) }, 0);
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// Clients that have sent their greetings. The thread gives what each was told.
fn crowd(domain: &ProtectionDomain, address: SocketAddr) -> thread::JoinHandle<Vec<(String, TcpStream)>> {
    let request = [&b"BVRB\x01\0\0"[..], &domain.loopback().unwrap().0.endpoint().to_bytes()].concat();
    let streams = [(); 3].map(|()| TcpStream::connect(address).unwrap());
    streams.iter().for_each(|mut stream| stream.write_all(&request).unwrap());
    let hear = |mut stream: TcpStream| {
        stream.set_read_timeout(Some(PATIENCE / 2)).unwrap();
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        (String::from_utf8_lossy(&bytes).into_owned(), stream)
    };
    thread::spawn(move || streams.map(hear).into())
}

fn assert_told_why(answers: Vec<(String, TcpStream)>) {
    for (said, _) in answers {
        assert_says(&said, "BVRN");
        assert_says(&said, "no free file descriptor");
    }
}

#[test]
fn a_listener_with_no_descriptor_says_so_and_recovers() {
    if !is_alone() {
        return;
    }
    let domain = fabric().domain().unwrap();
    let mut listener = Listener::bind(&domain, ANY_PORT, &domain.pool(4, 8).unwrap(), &small()).unwrap();
    let (address, clients) = (listener.local_addr(), crowd(&domain, listener.local_addr()));
    let hoard = hoard();
    while !clients.is_finished() {
        assert!(listener.wait(Duration::from_millis(5)).unwrap().is_none());
    }
    assert_told_why(clients.join().unwrap());
    drop(hoard);
    let _clients = crowd(&domain, address);
    assert!(matches!(listener.wait(PATIENCE).unwrap(), Some(Notice::Applied(_))));
}

#[tokio::test]
async fn so_does_an_async_one() {
    if !is_alone() {
        return;
    }
    let domain = fabric().domain().unwrap();
    let pool = domain.pool(4, 8).unwrap();
    let mut listener = bareverbs::tokio::Listener::bind(&domain, ANY_PORT, &pool, &small()).unwrap();
    let (clients, hoard) = (crowd(&domain, listener.local_addr()), hoard());
    until(|| clients.is_finished()).await;
    assert_told_why(clients.join().unwrap());
    drop(hoard);
    let _clients = crowd(&domain, listener.local_addr());
    in_time(listener.accept()).await.unwrap();
}

#[test]
fn a_half_filled_shared_receive_comes_back_with_no_descriptor_free() {
    if !is_alone() {
        return;
    }
    let fabric = Fabric::virtual_time().options("mtu=1024");
    let [near, far] = fabric.domains().unwrap();
    let mut shared = far.shared_receive_queue(1, 1).unwrap();
    shared.receive(far.buffer(1 << 16).unwrap()).unwrap();
    let (near_cq, mut cq) =
        (near.device().completion_queue(4).unwrap(), far.device().completion_queue(4).unwrap());
    let mut sender = near.queue_pair(&near_cq, &QpOptions::default()).unwrap();
    let mut receiver = far.queue_pair(&cq, &QpOptions::default().shared_receives(&shared)).unwrap();
    sender.connect(&receiver.endpoint()).unwrap();
    receiver.connect(&sender.endpoint()).unwrap();
    fabric.set_faults(&FaultPlan::new(1).rule(Rule::new(Action::Drop).after(2)));
    sender.send(near.buffer(1 << 16).unwrap()).unwrap();
    assert!(cq.poll().is_none());

    let _hoard = hoard();
    drop(receiver);
    assert!(cq.poll().and_then(|flushed| flushed.into_buffer()).is_some());
}

/// How many descriptors a forked child has.
fn kept_by_a_child() -> i32 {
    let mut status = 0;
    // SAFETY: the child makes only system calls, and is this test's own.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((0..LIMIT).filter(|&fd| libc::fcntl(fd, libc::F_GETFD) >= 0).count() as i32),
            child => assert_eq!(libc::waitpid(child, &raw mut status, 0), child),
        }
    }
    assert!(libc::WIFEXITED(status));
    libc::WEXITSTATUS(status)
}

#[tokio::test]
async fn a_forked_child_keeps_none() {
    if !is_alone() {
        return;
    }
    let domain = fabric().domain().unwrap();
    let (pool, plain) = (|| domain.pool(4, 8).unwrap(), TcpListener::bind(ANY_PORT).unwrap());
    let (address, before) = (plain.local_addr().unwrap(), kept_by_a_child());
    let mut kept = Vec::new();
    let mut count = |what, own: i32| kept.push((what, kept_by_a_child() - before - own));

    let listener = Listener::bind(&domain, ANY_PORT, &pool(), &small()).unwrap();
    count("a listener", 0);
    drop(listener);

    let mut listener = bareverbs::tokio::Listener::bind(&domain, ANY_PORT, &pool(), &small()).unwrap();
    let connector = bareverbs::tokio::Connector::new(&domain, &pool(), &small()).unwrap();
    let listening = listener.local_addr();
    tokio::select! {
        _ = connector.connect(listening, b"") => unreachable!("nobody has accepted it"),
        () = async { _ = listener.accept().await.inspect(|_| count("both async sides", 0)).unwrap() } => {}
    }
    drop(connector);
    listener.close().await;

    // The test plays the other side, and hangs up once it has been greeted.
    let mut mid_exchange = |what, mut stream: TcpStream| {
        stream.read_exact(&mut [0]).unwrap();
        count(what, 1);
    };
    thread::scope(|scope| {
        let connecting = scope.spawn(|| domain.connect(address, b"").unwrap_err());
        mid_exchange("connect", plain.accept().unwrap().0);
        connecting.join().unwrap();
        scope.spawn(|| domain.accept(&plain, b"").unwrap_err());
        mid_exchange("accept", TcpStream::connect(address).unwrap());
    });
    assert!(kept.iter().all(|(_, count)| *count == 0), "{kept:?}");
}
