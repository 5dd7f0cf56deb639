//! The listener, with clients that behave and clients that do not.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use bareverbs::testing::Fabric;
use bareverbs::{
    ConnectError, Connection, Connector, Departure, Error, HubOptions, Listener, Notice, PeerId, Pool,
    ProtectionDomain, Request, Status, Transport,
};

use crate::support::*;

const RECEIVES: usize = 4;

struct Server {
    listener: Listener,
    receives: Pool,
    /// For clients.
    far: ProtectionDomain,
    fabric: Fabric,
}

/// Takes the next notice, which must match.
macro_rules! expect {
    ($server:expr, $pattern:pat $(if $guard:expr)? $(=> $value:expr)?) => {
        match $server.listener.wait(PATIENCE).unwrap() {
            Some($pattern) $(if $guard)? => { $($value)? }
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}

impl Server {
    fn new(options: &HubOptions) -> Self {
        let fabric = fabric();
        let [near, far] = fabric.domains().unwrap();
        let receives = near.pool(RECEIVES, 64).unwrap();
        Self { listener: Listener::bind(&near, ANY_PORT, &receives, options).unwrap(), receives, far, fabric }
    }

    fn dial(&self) -> thread::JoinHandle<bareverbs::Result<Connection>> {
        let (connector, address) = (Connector::new(&self.far), self.listener.local_addr());
        thread::spawn(move || connector.private_data(b"from client").connect(address))
    }

    fn admit(&mut self) -> PeerId {
        let applicant = expect!(self, Notice::Applied(applicant) => applicant);
        assert_eq!(applicant.peer_data(), b"from client");
        let id = self.listener.accept(applicant, b"from server").unwrap();
        expect!(self, Notice::Joined(joined) if joined == id);
        id
    }

    fn connect(&mut self) -> (PeerId, Connection) {
        let client = self.dial();
        (self.admit(), client.join().unwrap().unwrap())
    }

    /// A client that says `bytes` and no more.
    fn stranger(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.listener.local_addr()).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    fn request(&self) -> Vec<u8> {
        [&b"BVRB\x01\0\0"[..], &self.far.loopback().unwrap().0.endpoint().to_bytes()].concat()
    }

    /// Runs the listener, which must have nothing to report, until it hangs up. Returns what it said.
    fn read_until_closed(&mut self, mut stream: TcpStream) -> String {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let reader = thread::spawn(move || {
            let mut said = Vec::new();
            let result = stream.read_to_end(&mut said);
            assert!(result.err().is_none_or(|error| error.kind() == std::io::ErrorKind::ConnectionReset));
            String::from_utf8_lossy(&said).into_owned()
        });
        while !reader.is_finished() {
            assert!(self.listener.wait(Duration::from_millis(5)).unwrap().is_none());
        }
        reader.join().unwrap()
    }

    fn assert_receives_return(self) {
        drop(self.listener);
        assert_eq!(self.receives.available(), RECEIVES);
    }
}

#[test]
fn clients_share_the_queues_and_each_hears_its_own_answer() {
    let mut server = Server::new(&small());
    let mut clients: Vec<_> = (0..10).map(|_| server.connect()).collect();
    for (id, client) in &mut clients {
        assert_eq!(client.peer_data(), b"from server");
        client.receive(server.far.buffer(64).unwrap()).unwrap();
        client.send(&id.to_string()).unwrap();
    }
    for _ in 0..2 * clients.len() {
        match server.listener.wait(PATIENCE).unwrap().unwrap() {
            Notice::Received(id, message) => {
                assert_eq!(message.data(), id.to_string().as_bytes());
                server.listener.queue_pair(id).unwrap().send(message.into_buffer().unwrap()).unwrap();
            }
            Notice::Completed(_, completion) => completion.check().unwrap(),
            other => panic!("{other:?}"),
        }
    }
    for (id, client) in &mut clients {
        let data = [(); 2].map(|()| client.wait().unwrap().data().to_vec()).concat();
        assert_eq!(data, id.to_string().as_bytes());
    }
    server.assert_receives_return();
}

#[test]
fn a_rejected_client_sees_why() {
    let mut server = Server::new(&small().max_connections(1));
    let client = server.dial();
    let applicant = expect!(server, Notice::Applied(applicant) => applicant);
    server.listener.reject(applicant, "not today");
    let error = client.join().unwrap().unwrap_err();
    assert!(matches!(error, Error::Connect { cause: ConnectError::Rejected(why), .. } if why == "not today"));

    let (_first, second) = (server.connect(), server.dial());
    let applicant = expect!(server, Notice::Applied(applicant) => applicant);
    assert_says(server.listener.accept(applicant, b"").unwrap_err(), "there are 1 connections already");
    assert_says(second.join().unwrap().unwrap_err(), "there are 1 connections already");
}

#[test]
fn nonsense_and_silence_hold_nobody_up() {
    let mut server = Server::new(&small().timeout(Duration::MAX));
    let _silent = [&b""[..], b"BV", b"BVRB\x01\0\x09half"].map(|bytes| server.stranger(bytes));
    let bad_endpoint = [&b"BVRB\x01\0\0"[..], &[1; 42]].concat();
    for bytes in [&b"G"[..], b"BVRB\x09", b"BVRB\x01\xff\xff", b"BVRN\x01\0\0", &bad_endpoint] {
        let stranger = server.stranger(bytes);
        assert_says(server.read_until_closed(stranger), "could not read");
    }
    server.connect();
}

#[test]
fn stalled_clients_make_way_when_there_are_too_many() {
    let mut server = Server::new(&small().max_handshakes(2).timeout(Duration::MAX));
    let [oldest, _second, _third] = [(); 3].map(|()| server.stranger(b"B"));
    let _client = server.connect();
    assert_says(server.read_until_closed(oldest), "this client was slow");
}

#[test]
fn a_client_that_is_slow_to_request_or_to_confirm_keeps_its_place() {
    let mut server = Server::new(&small().max_handshakes(1));
    let (mut late_requester, mut late_confirmer) = (server.stranger(b""), server.stranger(&server.request()));
    let applicant = expect!(server, Notice::Applied(applicant) => applicant);
    let id = server.listener.accept(applicant, b"").unwrap();
    let _newcomer = server.stranger(&server.request());
    assert!(server.listener.wait(Duration::from_millis(1200)).unwrap().is_none());
    late_requester.write_all(&server.request()).unwrap();
    late_confirmer.write_all(b"R").unwrap();
    expect!(server, Notice::Joined(joined) if joined == id);
    let newcomer = expect!(server, Notice::Applied(applicant) => applicant);
    server.listener.reject(newcomer, "");
    expect!(server, Notice::Applied(applicant) if applicant.address() == late_requester.local_addr().unwrap());
}

#[test]
fn an_exchange_that_stalls_is_ended_by_either_side() {
    let mut server = Server::new(&small().timeout(Duration::from_millis(50)));
    let stranger = server.stranger(b"BVRB");
    assert_says(server.read_until_closed(stranger), "took too long");
    let impatient = Connector::new(&server.far).timeout(Duration::from_millis(50));
    assert_says(impatient.connect(server.listener.local_addr()).unwrap_err(), "no answer within 50ms");
}

#[test]
fn an_accepted_client_that_never_confirms_leaves() {
    let mut server = Server::new(&small());
    let stranger = server.stranger(&server.request());
    let applicant = expect!(server, Notice::Applied(applicant) => applicant);
    let id = server.listener.accept(applicant, b"").unwrap();
    assert!(server.listener.queue_pair(id).is_none());
    drop(stranger);
    expect!(server, Notice::Left(left, Departure::Unconfirmed) if left == id);
    assert_eq!(server.listener.connections(), 0);
}

#[test]
fn held_buffers_make_a_client_wait_and_its_goodbye_comes_last() {
    let mut server = Server::new(&small());
    let (id, mut client) = server.connect();
    (0..10).for_each(|number| client.send(&[number]).unwrap());
    let leaving = thread::spawn(move || client.disconnect(PATIENCE));
    let held = [(); RECEIVES].map(|()| expect!(server, Notice::Received(_, message) => message));
    assert!(server.listener.wait(Duration::from_millis(30)).unwrap().is_none());
    assert!(!leaving.is_finished());
    assert_eq!(held.each_ref().map(|message| message.data()[0]), [0, 1, 2, 3]);
    // From another thread, while the listener sleeps.
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(20));
        drop(held);
    });
    (4..10).for_each(|number| expect!(server, Notice::Received(_, message) if message.data() == [number]));
    expect!(server, Notice::Left(left, Departure::Goodbye) if left == id);
    assert_eq!(leaving.join().unwrap().unwrap().len(), 10);
    server.assert_receives_return();
}

#[test]
fn the_server_s_goodbye_waits_behind_a_full_queue() {
    let mut server = Server::new(&small().queues(|queues| queues.send_depth(2)));
    let (id, mut client) = server.connect();
    let pair = server.listener.queue_pair(id).unwrap();
    (1..=2).for_each(|number| pair.post(Request::send(&[number]).id(number.into())).unwrap());
    server.listener.close();
    assert!(server.listener.queue_pair(id).is_none());
    assert!(server.dial().join().unwrap().is_err());
    server.far.buffers(3, 8).unwrap().into_iter().for_each(|buffer| client.receive(buffer).unwrap());
    (1..=2).for_each(|number| expect!(server, Notice::Completed(_, it) if it.is_ok() && it.id() == number));
    expect!(server, Notice::Left(_, Departure::Closed));
    (1..=2).for_each(|number| assert_eq!(client.wait().unwrap().data(), [number]));
    assert!(matches!(client.wait().unwrap_err().error(), Error::Disconnected(Departure::Goodbye)));
}

#[test]
fn a_goodbye_that_is_not_taken_times_out() {
    let mut server = Server::new(&small().timeout(Duration::from_secs(2)));
    let (id, _deaf) = server.connect();
    server.listener.disconnect(id);
    expect!(server, Notice::Left(_, Departure::TimedOut));
}

#[test]
fn an_abort_hands_back_requests_and_delivers_what_was_acknowledged() {
    let mut server = Server::new(&small());
    let (id, mut client) = server.connect();
    client.send(b"in time").unwrap();
    client.wait().unwrap();
    server.listener.queue_pair(id).unwrap().send(b"never received").unwrap();
    server.listener.abort(id);
    expect!(server, Notice::Received(_, message) if message.data() == b"in time");
    expect!(server, Notice::Completed(_, completion) if completion.status() == Status::Flushed);
    expect!(server, Notice::Left(_, Departure::Aborted));
    server.assert_receives_return();
}

#[test]
fn a_message_that_is_too_long_ends_only_its_own_connection() {
    let mut server = Server::new(&small());
    let [(id, mut rude), (_, mut polite)] = [(); 2].map(|()| server.connect());
    rude.send(server.far.buffer(65).unwrap()).unwrap();
    expect!(server, Notice::Left(left, Departure::Failed(Status::LocalLength)) if left == id);
    polite.send(b"still here").unwrap();
    expect!(server, Notice::Received(_, message) if message.data() == b"still here");
    server.assert_receives_return();
}

#[test]
fn an_idle_client_that_is_killed_is_noticed_and_a_live_one_is_kept() {
    if let Some((domain, server)) = Process::role() {
        let _connection = domain.connect(server, b"from client").unwrap();
        return thread::sleep(PATIENCE);
    }
    let mut server = Server::new(&hasty());
    let _live = server.connect();
    let process = Process::start(&server.fabric, server.listener.local_addr());
    let id = server.admit();
    assert!(server.listener.wait(Duration::from_millis(100)).unwrap().is_none());
    drop(process);
    let killed = Instant::now();
    expect!(server, Notice::Left(left, Departure::Failed(Status::RetryExceeded)) if left == id);
    assert!(killed.elapsed() < PATIENCE / 2, "only the end of the wait woke the listener");
    assert_eq!(server.listener.connections(), 1);
}

#[test]
fn bad_options_are_refused_before_any_client_comes() {
    let domain = fabric().domain().unwrap();
    let (info, pool) = (domain.device().info(), domain.pool(1, 8).unwrap());
    let cases = [
        (small().max_connections(u32::MAX), info.max_completions.to_string()),
        (small().queues(|queues| queues.max_inline(1 << 20)), info.max_inline.to_string()),
        (small().queues(|queues| queues.transport(Transport::Uc)), "must be RC".into()),
        (small().max_handshakes(0), "max_handshakes".into()),
    ];
    for (options, words) in cases {
        assert_says(Listener::bind(&domain, ANY_PORT, &pool, &options).unwrap_err(), &words);
    }
    let too_many = domain.pool(info.max_queue_depth as usize, 8).unwrap();
    let limit = (info.max_queue_depth - 1).to_string();
    assert_says(Listener::bind(&domain, ANY_PORT, &too_many, &small()).unwrap_err(), &limit);
    assert_says(Listener::bind(&domain, "no port", &pool, &small()).unwrap_err(), "cannot listen");
    let stranger = domain.device().protection_domain().unwrap();
    assert_says(
        Listener::bind(&stranger, ANY_PORT, &pool, &small()).unwrap_err(),
        "another protection domain",
    );
    assert_eq!(pool.available(), 1);
}

#[test]
fn a_taken_address_is_named() {
    let server = Server::new(&small());
    let address = server.listener.local_addr();
    let error = Listener::bind(&server.far, address, &server.far.pool(1, 64).unwrap(), &small()).unwrap_err();
    assert_says(error, &format!("cannot listen on {address}: Address already in use"));
}

#[test]
#[expect(unsafe_code, reason = "forks")]
fn a_forked_child_keeps_no_socket_open() {
    let mut server = Server::new(&small());
    let (address, client) = (server.listener.local_addr(), server.dial());
    let _undecided = expect!(server, Notice::Applied(applicant) => applicant);
    // SAFETY: the child makes only system calls.
    let child = unsafe {
        match libc::fork() {
            0 => libc::_exit(libc::sleep(2 * PATIENCE.as_secs() as u32) as i32),
            child => child,
        }
    };
    assert!(child > 0);

    drop(server.listener);
    let outcome = client.join().unwrap();
    let start = Instant::now();
    while std::net::TcpListener::bind(address).is_err() && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(1));
    }
    // SAFETY: the child is this test's own, and has not been waited for.
    unsafe { (libc::kill(child, libc::SIGKILL), libc::waitpid(child, std::ptr::null_mut(), 0)) };
    assert_says(outcome.unwrap_err(), "it hung up");
    assert!(start.elapsed() < PATIENCE, "the child kept the port");
}
