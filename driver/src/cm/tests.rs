//! Dialogues between two handshakes, through memory and on virtual time.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use super::endpoint::SAMPLE;
use super::message::{ConnParams, ConnectInfo, Reject};
use super::state_machine::{Config, Event, Failure, Handshake, Mode, State};
use super::tcp::{Encoding, Session};
use crate::error::ConnectError;

const TIMEOUT: Duration = Duration::from_secs(30);
const RDMA_CM: Encoding = Encoding::RdmaCm { space: 0x106, port: Some(SAMPLE) };

/// A stream that moves one byte at a time.
#[derive(Default)]
struct Pipe {
    incoming: VecDeque<u8>,
    outgoing: Vec<u8>,
    /// What writes give, and reads once nothing is left.
    error: Option<ErrorKind>,
}

impl Read for Pipe {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        room[0] = self.incoming.pop_front().ok_or(self.error.unwrap_or(ErrorKind::WouldBlock))?;
        Ok(1)
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.error.map_or(Ok(1), |kind| Err(kind.into())).inspect(|_| self.outgoing.push(bytes[0]))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Side {
    session: Session,
    pipe: Pipe,
    now: Instant,
}

/// The side's next event, or lack of one, must match.
macro_rules! expect {
    ($side:expr, $pattern:pat $(if $guard:expr)?) => {
        match $side.session.poll(&mut $side.pipe, $side.now) {
            $pattern $(if $guard)? => {}
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}

impl Side {
    fn active(config: Config, encoding: Encoding) -> Self {
        let now = Instant::now();
        let session = Session::new(Handshake::active(config, info(b"ask"), now), encoding);
        Self { session, pipe: Pipe::default(), now }
    }

    fn passive(config: Config, encoding: Encoding) -> Self {
        let now = Instant::now();
        Self { session: Session::new(Handshake::passive(config, now), encoding), pipe: Pipe::default(), now }
    }

    /// Returns the bytes that crossed.
    fn send(&mut self, to: &mut Self) -> Vec<u8> {
        self.session.flush(&mut self.pipe).unwrap();
        to.pipe.incoming.extend(&self.pipe.outgoing);
        std::mem::take(&mut self.pipe.outgoing)
    }

    fn accept(&mut self) {
        self.session.handshake.accept(info(b"yes"), self.now);
    }

    fn establish(&mut self) {
        self.session.handshake.establish(self.now);
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.session.handshake.handle_timeout(self.now);
    }

    fn status(&self) -> (State, Option<Duration>) {
        let handshake = &self.session.handshake;
        (handshake.state(), handshake.deadline().map(|deadline| deadline - self.now))
    }
}

fn info(private: &[u8]) -> ConnectInfo {
    ConnectInfo { endpoint: SAMPLE, params: ConnParams::default(), private: private.to_vec() }
}

fn frame(payload: &[u8], then: &[u8]) -> Vec<u8> {
    [b"BVRB\x01\0", &[payload.len() as u8][..], &SAMPLE.to_bytes(), payload, then].concat()
}

fn rdma_cm(mode: Mode) -> Config {
    Config { response_timeout: Some(2 * TIMEOUT), retries: 2, ..Config::new(mode, TIMEOUT) }
}

/// A client, and a server that has its request.
fn requested(config: Config, encoding: Encoding) -> (Side, Side) {
    let (mut client, mut server) = (Side::active(config, encoding), Side::passive(config, encoding));
    client.send(&mut server);
    expect!(server, Some(Event::Request(request)) if request == info(b"ask"));
    (client, server)
}

/// An rdma_cm client that has the reply, and its server.
fn replied() -> (Side, Side) {
    let (mut client, mut server) = requested(rdma_cm(Mode::Connected), RDMA_CM);
    server.accept();
    assert_eq!(server.send(&mut client), frame(b"CM\x01\x01\x06\0\0\0\0\0\0\0yes", b""));
    expect!(client, Some(Event::Reply(reply)) if reply == info(b"yes"));
    (client, server)
}

#[test]
fn either_kind_of_client_meets_a_listener() {
    for mode in [Mode::Connected, Mode::Symmetric] {
        let mut client = Side::active(Config::new(mode, TIMEOUT), Encoding::Native);
        let mut server = Side::passive(Config::new(Mode::Connected, TIMEOUT), Encoding::Native);
        assert_eq!(client.send(&mut server), frame(b"ask", b""));
        expect!(server, Some(Event::Request(request)) if request == info(b"ask"));
        server.accept();
        assert_eq!(server.send(&mut client), frame(b"yes", b"R"));
        expect!(client, Some(Event::Reply(reply)) if reply == info(b"yes"));
        expect!(server, None);
        client.establish();
        assert_eq!(client.send(&mut server), b"R");
        expect!(server, Some(Event::Established));
        if mode == Mode::Symmetric {
            expect!(client, Some(Event::Established));
        }
        assert_eq!([client.status(), server.status()], [(State::Established, None); 2]);
    }
}

#[test]
fn a_symmetric_side_waits_until_its_peer_is_ready_and_reads_no_further() {
    let [mut one, mut other] =
        [(); 2].map(|()| Side::active(Config::new(Mode::Symmetric, TIMEOUT), Encoding::Native));
    assert_eq!(one.send(&mut other), other.send(&mut one));
    expect!(one, Some(Event::Reply(_)));
    expect!(other, Some(Event::Reply(_)));
    one.establish();
    expect!(one, None);
    other.establish();
    other.send(&mut one);
    one.pipe.incoming.extend(b"the program's");
    expect!(one, Some(Event::Established));
    assert_eq!(one.pipe.incoming, b"the program's");
}

#[test]
fn a_rejection_carries_its_reason() {
    let (mut client, mut server) = requested(Config::new(Mode::Connected, TIMEOUT), Encoding::Native);
    server.session.handshake.reject(Reject::text("no"));
    assert_eq!(server.send(&mut client), b"BVRN\x01\0\x02no");
    expect!(client, Some(Event::Failed(State::RequestSent, Failure::Rejected(it))) if it.private == b"no");

    let (mut client, mut server) = replied();
    let reject = Reject { reason: Reject::VENDOR_OPTION, private: b"no".into() };
    client.session.handshake.reject(reject.clone());
    assert_eq!(client.send(&mut server), frame(b"CM\x03\x01\x06\0\0\0\0\0\0\x23no", b""));
    expect!(server, Some(Event::Failed(State::ReplySent, Failure::Rejected(it))) if it == reject);
    assert_eq!([client.status(), server.status()], [(State::Closed, None); 2]);
}

#[test]
fn one_timeout_covers_a_whole_handshake() {
    let (_, mut server) = requested(Config::new(Mode::Connected, TIMEOUT), Encoding::Native);
    server.wait(TIMEOUT / 3);
    server.accept();
    assert_eq!(server.status(), (State::ReplySent, Some(TIMEOUT * 2 / 3)));
    server.wait(TIMEOUT * 2 / 3);
    expect!(server, Some(Event::Failed(_, Failure::Carrier(ConnectError::TimedOut(TIMEOUT)))));
    let unlimited = Side::passive(Config::new(Mode::Connected, Duration::MAX), Encoding::Native);
    assert_eq!(unlimited.status(), (State::AwaitingRequest, None));
}

#[test]
fn a_response_timeout_runs_only_while_the_peer_owes_a_message() {
    let (_, mut server) = requested(rdma_cm(Mode::Connected), RDMA_CM);
    server.wait(9 * TIMEOUT);
    server.accept();
    assert_eq!(server.status(), (State::ReplySent, Some(2 * TIMEOUT)));
    assert_eq!(replied().0.status(), (State::ReplyReceived, None));
}

#[test]
fn a_request_that_finds_no_listener_goes_again_until_the_retries_are_spent() {
    let [mut lucky, mut unlucky] = [(); 2].map(|()| Side::active(rdma_cm(Mode::Connected), RDMA_CM));
    for client in [&mut lucky, &mut unlucky] {
        client.pipe.error = Some(ErrorKind::ConnectionRefused);
        for _ in 0..2 {
            expect!(client, None);
            let (State::Backoff, Some(delay)) = client.status() else { panic!("{:?}", client.status()) };
            client.wait(delay);
            expect!(client, Some(Event::Retry));
        }
    }
    expect!(unlucky, Some(Event::Failed(State::RequestSent, failure)) if failure.is_no_listener());
    lucky.pipe.error = None;
    assert_eq!(lucky.send(&mut unlucky), frame(b"CM\0\x01\x06\0\0\0\0\0\0\0ask", b""));
    assert_eq!(lucky.status(), (State::RequestSent, Some(TIMEOUT)));
}

#[test]
fn a_packet_may_overtake_the_word_that_the_client_is_ready() {
    let (mut client, mut server) = replied();
    server.session.handshake.handle_first_packet();
    expect!(server, Some(Event::Established));
    client.establish();
    let ready = client.send(&mut server);
    assert_eq!(ready, frame(b"CM\x02\x01\x06\0\0\0\0\0\0\0", b""));
    expect!(server, None);
    server.pipe.incoming.extend(ready);
    expect!(server, Some(Event::Disconnected));
}

#[test]
fn both_sides_of_a_disconnection_pass_through_time_wait() {
    let (mut client, mut server) = replied();
    client.establish();
    client.send(&mut server);
    expect!(server, Some(Event::Established));
    client.session.handshake.disconnect(client.now);
    server.pipe.error = Some(ErrorKind::ConnectionReset);
    for mut side in [client, server] {
        expect!(side, Some(Event::Disconnected));
        assert!(!side.session.handshake.needs_carrier());
        side.wait(Duration::from_millis(999));
        expect!(side, None);
        side.wait(Duration::from_millis(1));
        expect!(side, Some(Event::TimeWaitExit));
    }
}

#[test]
fn a_datagram_service_is_resolved_by_one_reply_and_never_hears_that_a_client_left() {
    let (mut client, mut server) = requested(rdma_cm(Mode::Datagram), RDMA_CM);
    server.pipe.error = Some(ErrorKind::ConnectionReset);
    expect!(server, None);
    assert!(!server.session.handshake.needs_carrier());
    server.pipe.error = None;
    server.accept();
    server.send(&mut client);
    expect!(client, Some(Event::Reply(reply)) if reply == info(b"yes"));
    assert_eq!([client.status(), server.status()], [(State::Closed, None); 2]);
}

#[test]
fn a_message_out_of_turn_or_for_another_service_is_refused() {
    let config = Config::new(Mode::Connected, TIMEOUT);
    let (_, mut server) = requested(config, Encoding::Native);
    server.pipe.incoming.extend(b"R");
    expect!(server, Some(Event::Failed(State::RequestReceived, Failure::Unexpected)));
    for encoding in [Encoding::Native, Encoding::RdmaCm { space: 0x111, port: Some(SAMPLE) }] {
        let mut server = Side::passive(config, RDMA_CM);
        Side::active(config, encoding).send(&mut server);
        expect!(server, Some(Event::Failed(State::AwaitingRequest, Failure::Unexpected)));
    }
}
