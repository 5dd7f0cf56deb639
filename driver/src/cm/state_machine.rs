//! One side of a handshake. It has no socket, clock or queue pair.
//!
//! Its caller hands it messages, the program's decisions and the time, and pulls messages to send, events and the next
//! deadline.
//!
//! ```text
//! active   RequestSent --Reply--> ReplyReceived --establish()--> Established --disconnect()--> TimeWait --> Closed
//! passive  AwaitingRequest --Request--> RequestReceived --accept()--> ReplySent --ReadyToUse--> Established
//! ```

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use super::message::{ConnectInfo, Message, Reject};
use crate::error::{ConnectError, Error};

/// From a request that found no listener to the next.
const RETRY_DELAY: Duration = Duration::from_millis(20);
/// From a disconnection until none of the connection's packets can still be on its way.
const TIME_WAIT: Duration = Duration::from_secs(1);

/// Which messages make a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A request, a reply, and the active side's word that it is ready.
    Connected,
    /// Both sides are active. Each takes the other's request for the reply, and both say that they are ready.
    Symmetric,
    /// A request and a reply, which resolve a datagram service and make no connection.
    Datagram,
}

/// The choices that shape a handshake.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Its messages.
    pub mode: Mode,
    /// The limit on the whole handshake, or if there is a `response_timeout`, on the wait for the first message.
    pub timeout: Duration,
    /// The limit on each later wait for the peer. With it, this side's program may take as long as it likes.
    pub response_timeout: Option<Duration>,
    /// How often a request that finds no listener is sent again.
    pub retries: u32,
}

impl Config {
    /// The usual `timeout`.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

    /// One limit on the whole handshake, and no retries.
    pub fn new(mode: Mode, timeout: Duration) -> Self {
        Self { mode, timeout, response_timeout: None, retries: 0 }
    }
}

/// How far a handshake has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The passive side's first state.
    AwaitingRequest,
    /// The program is to accept or reject.
    RequestReceived,
    /// It waits to hear that the peer is ready.
    ReplySent,
    /// The active side's first state.
    RequestSent,
    /// Nobody was listening. The request goes again at the deadline.
    Backoff,
    /// The program is to ready its queue pair and establish, or to reject.
    ReplyReceived,
    /// Both queue pairs are ready.
    Established,
    /// Disconnected, but packets may still be on their way.
    TimeWait,
    /// Nothing more happens.
    Closed,
}

/// What a handshake tells its caller.
#[derive(Debug)]
pub enum Event {
    /// The peer asks to connect.
    Request(ConnectInfo),
    /// The peer has accepted.
    Reply(ConnectInfo),
    /// The peer is ready.
    Established,
    /// The request is about to go again, so the carrier must be opened again.
    Retry,
    /// The handshake ended in this state, with no connection.
    Failed(State, Failure),
    /// The connection has ended.
    Disconnected,
    /// None of its packets is still on its way.
    TimeWaitExit,
}

/// Why a handshake failed.
#[derive(Debug)]
pub enum Failure {
    /// The peer refused.
    Rejected(Reject),
    /// The deadline passed, or the carrier failed, closed or brought nonsense.
    Carrier(ConnectError),
    /// The peer's endpoint is invalid.
    Endpoint(Error),
    /// A message came out of turn, or is for another kind of service.
    Unexpected,
}

impl From<ConnectError> for Failure {
    fn from(error: ConnectError) -> Self {
        Self::Carrier(error)
    }
}

impl Failure {
    /// As the Rust interface reports it.
    pub(crate) fn with(self, peer: impl ToString) -> Error {
        match self {
            Self::Rejected(reject) => ConnectError::Rejected(String::from_utf8_lossy(&reject.private).into()),
            Self::Carrier(error) => error,
            Self::Endpoint(error) => return error,
            Self::Unexpected => ConnectError::Nonsense,
        }
        .with(peer)
    }

    /// Whether nothing listens at the peer's address.
    pub fn is_no_listener(&self) -> bool {
        matches!(self, Self::Carrier(ConnectError::Io(error)) if error.kind() == ErrorKind::ConnectionRefused)
    }
}

/// The state machine.
pub struct Handshake {
    config: Config,
    state: State,
    /// When the timer was started, and for how long.
    timer: Option<(Instant, Duration)>,
    /// The active side's, to send again.
    request: Option<ConnectInfo>,
    /// A packet has established the connection, and the peer's `ReadyToUse` is still to come.
    ready_is_due: bool,
    /// The client of a datagram service has gone. The service is not told, and may still answer.
    abandoned: bool,
    transmits: VecDeque<Message>,
    events: VecDeque<Event>,
}

impl Handshake {
    pub(crate) fn passive(config: Config, now: Instant) -> Self {
        let (request, ready_is_due, abandoned, transmits, events) = Default::default();
        let (state, timer) = (State::AwaitingRequest, Some((now, config.timeout)));
        Self { config, state, timer, request, ready_is_due, abandoned, transmits, events }
    }

    /// The side that sends `request`.
    pub fn active(config: Config, request: ConnectInfo, now: Instant) -> Self {
        let mut handshake = Self { request: Some(request), ..Self::passive(config, now) };
        handshake.send_request();
        handshake
    }

    /// How far it has come.
    pub fn state(&self) -> State {
        self.state
    }

    pub(super) fn mode(&self) -> Mode {
        self.config.mode
    }

    /// Once it does not, the carrier can be closed. That is how the peer learns of a disconnection.
    pub fn needs_carrier(&self) -> bool {
        !self.abandoned && !matches!(self.state, State::TimeWait | State::Closed)
    }

    pub(super) fn poll_transmit(&mut self) -> Option<Message> {
        self.transmits.pop_front()
    }

    /// Takes the next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn deadline(&self) -> Option<Instant> {
        self.timer.and_then(|(start, length)| start.checked_add(length))
    }

    /// Answers a request. This side's queue pair must be ready.
    pub fn accept(&mut self, reply: ConnectInfo, now: Instant) {
        if self.state == State::RequestReceived {
            self.transmits.push_back(Message::Reply(reply));
            match self.config.mode {
                Mode::Datagram => self.finish(State::Closed),
                _ => self.await_peer(State::ReplySent, now),
            }
        }
    }

    /// Ends the handshake, and tells the peer why. It may follow a failure.
    pub fn reject(&mut self, reject: Reject) {
        self.transmits.push_back(Message::Reject(reject));
        self.finish(State::Closed);
    }

    /// Answers a reply. This side's queue pair must be ready.
    pub fn establish(&mut self, now: Instant) {
        if self.state == State::ReplyReceived {
            self.transmits.push_back(Message::ReadyToUse);
            match self.config.mode {
                Mode::Symmetric => self.await_peer(State::ReplySent, now),
                _ => self.finish(State::Established),
            }
        }
    }

    /// Ends a connection that is made or half made.
    pub fn disconnect(&mut self, now: Instant) {
        if matches!(self.state, State::ReplySent | State::ReplyReceived | State::Established) {
            (self.state, self.timer) = (State::TimeWait, Some((now, TIME_WAIT)));
            self.events.push_back(Event::Disconnected);
        }
    }

    /// A packet has reached the queue pair, which shows that the peer is ready.
    pub fn handle_first_packet(&mut self) {
        if self.state == State::ReplySent {
            self.ready_is_due = true;
            self.finish(State::Established);
            self.events.push_back(Event::Established);
        }
    }

    pub(super) fn handle_message(&mut self, message: Message, now: Instant) {
        match (self.state, message, self.config.mode) {
            (State::AwaitingRequest, Message::Request(request), _) => {
                self.await_program(State::RequestReceived, Event::Request(request));
            }
            (State::RequestSent, Message::Reply(reply), Mode::Datagram) => {
                self.await_program(State::Closed, Event::Reply(reply));
            }
            (State::RequestSent, Message::Reply(reply), Mode::Connected)
            | (State::RequestSent, Message::Request(reply), Mode::Symmetric) => {
                self.await_program(State::ReplyReceived, Event::Reply(reply));
            }
            (State::ReplySent, Message::ReadyToUse, _) => {
                self.finish(State::Established);
                self.events.push_back(Event::Established);
            }
            (State::Established, Message::ReadyToUse, _) if self.ready_is_due => self.ready_is_due = false,
            (State::RequestSent | State::ReplyReceived | State::ReplySent, Message::Reject(reject), _) => {
                self.handle_failure(Failure::Rejected(reject), now);
            }
            _ => self.handle_failure(Failure::Unexpected, now),
        }
    }

    /// No more messages will come.
    pub fn handle_failure(&mut self, failure: Failure, now: Instant) {
        match self.state {
            State::TimeWait | State::Closed => {}
            State::Established => self.disconnect(now),
            State::RequestReceived if self.config.mode == Mode::Datagram => self.abandoned = true,
            State::RequestSent if failure.is_no_listener() && self.config.retries > 0 => {
                self.config.retries -= 1;
                self.transmits.clear();
                (self.state, self.timer) = (State::Backoff, Some((now, RETRY_DELAY)));
            }
            state => {
                self.finish(State::Closed);
                self.events.push_back(Event::Failed(state, failure));
            }
        }
    }

    /// It does nothing before the deadline.
    pub fn handle_timeout(&mut self, now: Instant) {
        let has_passed = |(start, length): &mut _| now.saturating_duration_since(*start) >= *length;
        let Some((_, length)) = self.timer.take_if(has_passed) else { return };
        match self.state {
            State::Backoff => {
                self.timer = Some((now, self.config.timeout));
                self.events.push_back(Event::Retry);
                self.send_request();
            }
            State::TimeWait => {
                self.state = State::Closed;
                self.events.push_back(Event::TimeWaitExit);
            }
            _ => self.handle_failure(ConnectError::TimedOut(length).into(), now),
        }
    }

    fn send_request(&mut self) {
        self.transmits.extend(self.request.clone().map(Message::Request));
        self.state = State::RequestSent;
    }

    fn await_peer(&mut self, state: State, now: Instant) {
        self.state = state;
        self.timer = self.config.response_timeout.map(|length| (now, length)).or(self.timer);
    }

    fn await_program(&mut self, state: State, event: Event) {
        self.state = state;
        self.timer.take_if(|_| self.config.response_timeout.is_some() || state == State::Closed);
        self.events.push_back(event);
    }

    fn finish(&mut self, state: State) {
        (self.state, self.timer) = (state, None);
    }
}
