//! Dialogues between two handshakes, on virtual time: over a stream, and then over a lossy carrier.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use hwmodel::cm::RejectReason;

use super::endpoint::{Endpoint, SAMPLE};
use super::message::{ConnParams, ConnectInfo, Message, Reject};
use super::state_machine::{Config, Event, Failure, Handshake, Mode, State};
use super::tcp::Session;
use crate::error::{ConnectError, Departure};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A stream that moves one byte at a time.
#[derive(Default)]
struct Pipe {
    incoming: VecDeque<u8>,
    outgoing: Vec<u8>,
}

impl Read for Pipe {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        room[0] = self.incoming.pop_front().ok_or(ErrorKind::WouldBlock)?;
        Ok(1)
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.outgoing.push(bytes[0]);
        Ok(1)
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
    fn active(config: Config) -> Self {
        let now = Instant::now();
        let session = Session::new(Handshake::active(config, info(b"ask"), now));
        Self { session, pipe: Pipe::default(), now }
    }

    fn passive(config: Config) -> Self {
        let now = Instant::now();
        Self { session: Session::new(Handshake::passive(config, now)), pipe: Pipe::default(), now }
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

/// A client, and a server that has its request.
fn requested(config: Config) -> (Side, Side) {
    let (mut client, mut server) = (Side::active(config), Side::passive(config));
    client.send(&mut server);
    expect!(server, Some(Event::Request(request)) if request == info(b"ask"));
    (client, server)
}

#[test]
fn either_kind_of_client_meets_a_listener() {
    for mode in [Mode::Connected, Mode::Symmetric] {
        let mut client = Side::active(Config::new(mode, TIMEOUT));
        let mut server = Side::passive(Config::new(Mode::Connected, TIMEOUT));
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
    let [mut one, mut other] = [(); 2].map(|()| Side::active(Config::new(Mode::Symmetric, TIMEOUT)));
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
    let (mut client, mut server) = requested(Config::new(Mode::Connected, TIMEOUT));
    server.session.handshake.reject(Reject::with_data(b"no"), server.now);
    assert_eq!(server.send(&mut client), b"BVRN\x01\0\x02no");
    expect!(client, Some(Event::Failed(State::RequestSent, Failure::Rejected(it))) if it.private == b"no");
}

#[test]
fn one_timeout_covers_a_whole_handshake() {
    let (_, mut server) = requested(Config::new(Mode::Connected, TIMEOUT));
    server.wait(TIMEOUT / 3);
    server.accept();
    assert_eq!(server.status(), (State::ReplySent, Some(TIMEOUT * 2 / 3)));
    server.wait(TIMEOUT * 2 / 3);
    expect!(server, Some(Event::Failed(_, Failure::Carrier(ConnectError::TimedOut(TIMEOUT)))));
    let unlimited = Side::passive(Config::new(Mode::Connected, Duration::MAX));
    assert_eq!(unlimited.status(), (State::AwaitingRequest, None));
}

#[test]
fn a_message_out_of_turn_is_refused() {
    let (_, mut server) = requested(Config::new(Mode::Connected, TIMEOUT));
    server.pipe.incoming.extend(b"R");
    expect!(server, Some(Event::Failed(State::RequestReceived, Failure::Unexpected)));
}

/// A handshake on a lossy carrier, whose messages the test carries or drops.
struct Lossy {
    handshake: Handshake,
    now: Instant,
}

impl Lossy {
    fn pair(mode: Mode) -> (Self, Self) {
        let (config, now) = (Config::lossy(mode, TIMEOUT, Duration::MAX), Instant::now());
        let side = |handshake| Self { handshake, now };
        (side(Handshake::active(config, info(b"ask"), now)), side(Handshake::passive(config, now)))
    }

    /// A client that has the reply, and its server.
    fn replied() -> (Self, Self) {
        let (mut client, mut server) = Self::pair(Mode::Connected);
        client.send(&mut server);
        server.handshake.accept(info(b"yes"), server.now);
        server.send(&mut client);
        assert!(matches!([server.event(), client.event()], [Some(Event::Request(_)), Some(Event::Reply(_))]));
        (client, server)
    }

    fn established() -> (Self, Self) {
        let (mut client, mut server) = Self::replied();
        client.handshake.establish(client.now);
        client.send(&mut server);
        assert!(matches!(server.event(), Some(Event::Established)));
        (client, server)
    }

    fn sent(&mut self) -> Vec<Message> {
        std::iter::from_fn(|| self.handshake.poll_transmit()).collect()
    }

    fn hear(&mut self, message: Message) {
        self.handshake.handle_message(message, self.now);
    }

    fn send(&mut self, to: &mut Self) -> Vec<Message> {
        let sent = self.sent();
        sent.iter().for_each(|message| to.hear(message.clone()));
        sent
    }

    fn event(&mut self) -> Option<Event> {
        self.handshake.poll_event()
    }

    /// Lets the next deadline come, and says how many milliseconds that took.
    fn wait(&mut self) -> u128 {
        let before = self.now;
        self.now = self.handshake.deadline().unwrap();
        self.handshake.handle_timeout(self.now);
        (self.now - before).as_millis()
    }

    /// Waits for an event, and says after how many milliseconds it came.
    fn wait_for_event(&mut self) -> (u128, Event) {
        let mut waited = 0;
        loop {
            match self.event() {
                Some(event) => return (waited, event),
                None => waited += self.wait(),
            }
        }
    }
}

#[test]
fn a_request_is_repeated_ever_more_slowly_and_then_taken_back() {
    let (mut client, _) = Lossy::pair(Mode::Connected);
    assert_eq!([(); 5].map(|()| client.wait()), [537, 1074, 2148, 4133, 4133]);
    assert_eq!(client.sent(), vec![Message::Request(info(b"ask")); 6]);
    let failed = client.wait_for_event();
    assert!(matches!(failed, (17_975, Event::Failed(_, Failure::Carrier(ConnectError::TimedOut(TIMEOUT))))));
    assert_eq!(client.sent().pop(), Some(Message::Reject(RejectReason::TIMEOUT.into())));
}

#[test]
fn a_slow_program_gets_its_peer_one_extension() {
    let (mut client, mut server) = Lossy::pair(Mode::Connected);
    client.send(&mut server);
    assert_eq!(server.handshake.deadline(), None);
    let mut waited = 0;
    while client.handshake.state() == State::RequestSent {
        waited += client.wait();
        client.send(&mut server);
        server.send(&mut client);
    }
    assert_eq!(waited, 537 + 65_536);
    assert!(matches!(server.event(), Some(Event::Request(_))));
    let given_up = server.event();
    assert!(
        matches!(given_up, Some(Event::Failed(_, Failure::Rejected(it))) if it.reason == RejectReason::TIMEOUT)
    );
}

#[test]
fn a_request_that_finds_no_listener_goes_again_for_half_a_second() {
    let (mut client, _) = Lossy::pair(Mode::Connected);
    let mut waited = 0;
    while let () = client.hear(Message::Reject(RejectReason::INVALID_SERVICE_ID.into()))
        && client.handshake.state() == State::RequestSent
    {
        waited += client.wait();
    }
    assert_eq!((waited, client.sent().len()), (500, 26));
}

#[test]
fn a_request_takes_the_mtu_that_the_listener_names_however_often_it_does() {
    let (mut client, _) = Lossy::pair(Mode::Connected);
    for _ in 0..2 {
        client.hear(Message::Reject(Reject { mtu: Some(512), ..RejectReason::INVALID_MTU.into() }));
        assert_eq!(client.wait(), 0);
    }
    let smaller = ConnectInfo { endpoint: Endpoint { mtu: 512, ..SAMPLE }, ..info(b"ask") };
    assert_eq!(client.sent().pop(), Some(Message::Request(smaller)));
    client.hear(Message::Reply(info(b"yes")));
    assert!(matches!(client.event(), Some(Event::Reply(reply)) if reply.endpoint.mtu == 512));
}

#[test]
fn a_restarted_server_s_reply_goes_again_once_the_client_has_ended_the_stale_connection() {
    let (_, mut server) = Lossy::replied();
    server.hear(Message::Reject(RejectReason::STALE_CONN.into()));
    assert_eq!((server.wait(), server.sent()), (250, vec![Message::Reply(info(b"yes"))]));
    server.hear(Message::ReadyToUse);
    assert!(matches!(server.event(), Some(Event::Established)));
}

#[test]
fn a_lost_confirmation_is_asked_for_again() {
    let (mut client, mut server) = Lossy::replied();
    client.handshake.establish(client.now);
    assert_eq!(client.sent(), [Message::ReadyToUse]);
    server.wait();
    assert_eq!(server.send(&mut client), [Message::Reply(info(b"yes"))]);
    client.send(&mut server);
    assert!(matches!([server.event(), client.event()], [Some(Event::Established), None]));
}

#[test]
fn the_caller_of_disconnect_hears_nothing_until_the_peer_answers() {
    let (mut client, mut server) = Lossy::established();
    client.handshake.disconnect(client.now);
    client.wait();
    assert_eq!(client.send(&mut server), [Message::DisconnectRequest, Message::DisconnectRequest]);
    assert!(matches!(
        [server.event(), server.event()],
        [Some(Event::Disconnected(Departure::Goodbye)), None]
    ));
    assert!(server.sent().is_empty() && client.event().is_none());
    server.handshake.disconnect(server.now);
    server.send(&mut client);
    assert!(matches!(client.event(), Some(Event::Disconnected(Departure::Closed))));
    for mut side in [client, server] {
        assert!(matches!(side.wait_for_event(), (1000, Event::TimeWaitExit)));
    }
}

#[test]
fn the_caller_of_disconnect_times_out_if_the_peer_never_does() {
    let (mut client, _) = Lossy::established();
    client.handshake.disconnect(client.now);
    assert!(matches!(client.wait_for_event(), (30_000, Event::Disconnected(Departure::TimedOut))));
}

#[test]
fn a_datagram_service_answers_a_repeat_without_its_program() {
    let (mut client, mut server) = Lossy::pair(Mode::Datagram);
    client.send(&mut server);
    server.handshake.accept(info(b"yes"), server.now);
    assert_eq!((server.sent().len(), client.wait()), (1, 4133));
    client.send(&mut server);
    server.send(&mut client);
    assert!(matches!([server.event(), server.event()], [Some(Event::Request(_)), None]));
    assert!(matches!(client.event(), Some(Event::Reply(reply)) if reply == info(b"yes")));
}
