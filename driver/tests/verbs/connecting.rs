//! The address exchange, and waits on a peer that has gone.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use bareverbs::{
    Connection, Connector, Endpoint, MAX_PRIVATE_DATA, ProtectionDomain, QpOptions, Status, Transport,
};

use crate::support::*;

fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

fn meet(server: Connector, client: Connector) -> [bareverbs::Result<Connection>; 2] {
    let listener = listener();
    let address = listener.local_addr().unwrap();
    let accepted = thread::spawn(move || server.accept(&listener));
    let connected = client.connect(address);
    [accepted.join().unwrap(), connected]
}

fn two_devices() -> [ProtectionDomain; 2] {
    let fabric = private_fabric();
    [domain_on(&fabric), domain_on(&fabric)]
}

#[test]
fn both_sides_are_ready_at_once_and_have_the_private_data() {
    let [first, second] = two_devices();
    // With no retries, a packet that came too early would be fatal.
    let options = QpOptions::default().retries(0).timeout(22);
    let server = Connector::new(&first).queues(options.clone().mtu(512)).private_data(&[7; MAX_PRIVATE_DATA]);
    let [mut server, mut client] = meet(server, Connector::new(&second).queues(options)).map(Result::unwrap);
    assert_eq!((client.peer_data(), server.peer_data()), (&[7; MAX_PRIVATE_DATA][..], &[][..]));
    assert_eq!(client.query().unwrap().attributes.mtu, Some(512));
    client.send(holding(&second, &[1; 2000])).unwrap();
    server.receive(first.buffer(2000).unwrap()).unwrap();
    assert_eq!(server.wait().unwrap().data(), [1; 2000]);
    client.wait().unwrap();
}

#[test]
fn a_client_that_misbehaves_gets_a_named_error() {
    let domain = domain();
    let endpoint = domain.loopback().unwrap().0.endpoint().to_bytes();
    let greeting = |head: &[u8], endpoint: &[u8], tail: &[u8]| [head, endpoint, tail].concat();
    let cases = [
        (b"GET / HTTP/1.1\r\n".to_vec(), "not a bareverbs address exchange"),
        (b"BVRB\x09".to_vec(), "version 9"),
        (b"BVRB\x01\xff\xff".to_vec(), "not a bareverbs address exchange"),
        (greeting(b"BVRB\x01\0\0", &[1; Endpoint::BYTES], b""), "invalid endpoint"),
        (greeting(b"BVRB\x01\0\0", &endpoint, b"X"), "not a bareverbs address exchange"),
        (greeting(b"BVRB\x01\0\x05", &endpoint, b"1234"), "hung up"),
    ];
    let listener = listener();
    for (bytes, words) in cases {
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        client.write_all(&bytes).unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        assert_says(domain.accept(&listener, b"").unwrap_err(), words);
    }
    let _silent = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let impatient = Connector::new(&domain).timeout(Duration::from_millis(50));
    assert_says(impatient.accept(&listener).unwrap_err(), "no answer within 50ms");
    assert_says(domain.accept(&listener, &[0; MAX_PRIVATE_DATA + 1]).unwrap_err(), "4096");
    assert_says(domain.connect("no port", b"").unwrap_err(), "cannot connect");
}

#[test]
fn ends_that_do_not_match_say_how() {
    let fabric = private_fabric();
    let (ethernet, infiniband) = (domain_on(&fabric), domain_on(&format!("{fabric},ib")));
    for result in meet(Connector::new(&ethernet), Connector::new(&infiniband)) {
        assert_says(result.unwrap_err(), "InfiniBand");
    }
    let unreliable = Connector::new(&ethernet).queues(QpOptions::default().transport(Transport::Uc));
    assert_says(unreliable.loopback().unwrap_err(), "must be RC");
}

#[test]
fn a_wait_for_a_receive_ends_when_the_peer_has_gone() {
    let [first, second] = two_devices();
    let hasty = Connector::new(&first).queues(QpOptions::default().timeout(10).retries(1));
    let [mut server, client] = meet(hasty, Connector::new(&second)).map(Result::unwrap);
    server.receive(first.buffer(8).unwrap()).unwrap();
    drop((client, second));
    let mut failures = [(); 2].map(|()| server.wait().unwrap_err().into_completion().unwrap());
    failures.sort_by_key(|failure| failure.operation() as u8);
    let [receive, ping] = failures;
    assert_eq!((receive.status(), ping.status()), (Status::Flushed, Status::RetryExceeded));
    assert_eq!(receive.into_buffer().unwrap().capacity(), 8);
    // With nothing posted, it is the next ping that ends the wait.
    assert_eq!(server.wait().unwrap_err().status(), Some(Status::Flushed));
}

#[test]
fn a_long_wait_on_a_live_peer_sleeps_and_reports_nothing() {
    let busy_ticks = || {
        let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
    };
    let [first, second] = two_devices();
    let [mut server, _client] = meet(Connector::new(&first), Connector::new(&second)).map(Result::unwrap);
    let (before, sent) = (busy_ticks(), first.device().port_counters().unwrap());
    assert!(server.wait_timeout(Duration::from_millis(1500)).unwrap().is_none());
    assert!(busy_ticks() - before < 15, "the wait was busy for a tenth of its time");
    assert!(first.device().port_counters().unwrap().since(&sent).packets_sent > 0, "no ping went out");
}

/// `cargo test` builds the examples, and puts them beside the tests' own folder.
#[test]
fn the_example_runs_as_two_processes_and_is_short() {
    assert!(include_str!("../../examples/hello.rs").lines().count() <= 40);
    let example = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join("hello");
    let fabric = private_fabric();
    let hello = || {
        let mut command = Command::new(&example);
        command.env("BAREVERBS_DEVICE", &fabric).stdout(Stdio::piped());
        command
    };
    let mut server = hello().spawn().expect("build it first, with `cargo build --example hello`");
    let (mut output, mut line) = (BufReader::new(server.stdout.take().unwrap()), String::new());
    output.read_line(&mut line).unwrap();
    let client = hello().arg(line.trim().trim_start_matches("listening on ")).output().unwrap();
    if !client.status.success() {
        server.kill().unwrap();
    }
    line.clear();
    output.read_to_string(&mut line).unwrap();
    assert!(server.wait().unwrap().success() && client.status.success(), "{client:?}");
    assert_eq!(
        (line.trim(), &client.stdout[..]),
        ("received: hello, server", &b"read: hello, client!\n"[..])
    );
}
