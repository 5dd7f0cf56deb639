//! One side of a handshake. It has no socket, clock or queue pair.
//!
//! Its caller hands it messages, the program's decisions and the time, and pulls messages to send, events and the next
//! deadline.
//!
//! ```text
//! active   RequestSent --Reply--> ReplyReceived --establish()--> Established
//! passive  AwaitingRequest --Request--> RequestReceived --accept()--> ReplySent --ReadyToUse--> Established
//! either   Established --disconnect()--> DisconnectSent --DisconnectReply--> TimeWait --> Closed
//!          Established --DisconnectRequest--> DisconnectReceived --disconnect()--> TimeWait --> Closed
//! ```
//!
//! Over a lossy carrier, a message that needs an answer is repeated, and a repeated message gets its answer again.
//! An established side goes on repeating its last one, slowly. A peer that has given up or restarted answers with a
//! rejection, so neither side stays connected alone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hwmodel::cm::RejectReason;

use super::message::{ConnectInfo, Message, Reject};
use crate::error::{ConnectError, Departure, Error};

/// The wait before a message is repeated doubles from the first to the second, which is about Linux's only one. They are
/// not round, so that repeats cannot keep step with a link that flaps.
const REPEAT_DELAYS: [Duration; 2] = [Duration::from_millis(537), Duration::from_millis(4133)];
/// How often an established side repeats its last message.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_millis(29_873);
/// How often a message is sent again after a rejection that time may mend.
const RETRIES: u32 = 25;
/// perftest's client connects just before its server listens, which works on Linux because finding a route is slower.
const NO_LISTENER_DELAY: Duration = Duration::from_millis(20);
/// Time for the peer to end the connection that this queue pair's number had before a restart.
const STALE_DELAY: Duration = Duration::from_millis(250);
/// What a side asks for while its program decides, as Linux does, and the most that it grants.
pub(super) const EXTENSION: Duration = Duration::from_millis(1 << 16);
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
    pub(super) mode: Mode,
    pub(super) timeout: Duration,
    /// Only a lossy carrier has one.
    program_timeout: Option<Duration>,
}

impl Config {
    pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

    /// For a reliable carrier, with one limit on the whole handshake.
    pub(crate) fn new(mode: Mode, timeout: Duration) -> Self {
        Self { mode, timeout, program_timeout: None }
    }

    /// For a lossy carrier, with a limit on each wait for the peer, and one on each wait for this side's program.
    pub const fn lossy(mode: Mode, timeout: Duration, program_timeout: Duration) -> Self {
        Self { mode, timeout, program_timeout: Some(program_timeout) }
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
    /// The program is to ready its queue pair and establish, or to reject.
    ReplyReceived,
    /// Both queue pairs are ready.
    Established,
    /// It waits to hear that the peer has disconnected too.
    DisconnectSent,
    /// The peer has disconnected, and the program is to do the same.
    DisconnectReceived,
    /// Disconnected, but packets may still be on their way.
    TimeWait,
    /// Nothing more happens.
    Closed,
}

impl State {
    /// Whether nothing more is expected of the peer.
    pub(super) fn is_over(self) -> bool {
        matches!(self, Self::TimeWait | Self::Closed)
    }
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
    /// The handshake ended in this state, with no connection.
    Failed(State, Failure),
    /// The connection has ended.
    Disconnected(Departure),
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
    /// The peer's endpoint is invalid, or cannot be reached.
    Endpoint(Error),
    /// A message came out of turn.
    Unexpected,
}

impl From<ConnectError> for Failure {
    fn from(error: ConnectError) -> Self {
        Self::Carrier(error)
    }
}

impl Failure {
    /// As the Rust interface reports it of the address exchange.
    pub(crate) fn with(self, peer: impl ToString) -> Error {
        match self {
            Self::Rejected(reject) => ConnectError::Rejected(String::from_utf8_lossy(&reject.private).into()),
            Self::Carrier(error) => error,
            Self::Endpoint(error) => return error,
            Self::Unexpected => ConnectError::Nonsense,
        }
        .with(peer)
    }
}

/// When it was started, and for how long.
type Timer = Option<(Instant, Duration)>;

fn take_expired(timer: &mut Timer, now: Instant) -> Option<Duration> {
    let has_passed = |(start, length): &mut _| now.saturating_duration_since(*start) >= *length;
    timer.take_if(has_passed).map(|(_, length)| length)
}

/// The state machine.
pub struct Handshake {
    config: Config,
    state: State,
    /// Ends the present state.
    limit: Timer,
    /// Sends `last` again.
    repeat: Timer,
    last: Option<Message>,
    retries: u32,
    /// The peer has said that it has `last`.
    is_acknowledged: bool,
    transmits: VecDeque<Message>,
    events: VecDeque<Event>,
}

impl Handshake {
    pub(crate) fn passive(config: Config, now: Instant) -> Self {
        let (repeat, last, is_acknowledged, transmits, events) = Default::default();
        let (state, limit) = (State::AwaitingRequest, Some((now, config.timeout)));
        Self { config, state, limit, repeat, last, retries: RETRIES, is_acknowledged, transmits, events }
    }

    pub(crate) fn active(config: Config, request: ConnectInfo, now: Instant) -> Self {
        let mut handshake = Self::passive(config, now);
        handshake.ask(Message::Request(request), State::RequestSent, now);
        handshake
    }

    /// How far it has come.
    pub fn state(&self) -> State {
        self.state
    }

    pub(super) fn mode(&self) -> Mode {
        self.config.mode
    }

    /// Whether the request has yet to meet a listener.
    pub(super) fn is_unheard(&self) -> bool {
        self.state == State::RequestSent && !self.is_acknowledged
    }

    pub(super) fn poll_transmit(&mut self) -> Option<Message> {
        self.transmits.pop_front()
    }

    pub(super) fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub(crate) fn deadline(&self) -> Option<Instant> {
        [self.limit, self.repeat]
            .into_iter()
            .flatten()
            .filter_map(|(start, time)| start.checked_add(time))
            .min()
    }

    /// Answers a request. This side's queue pair must be ready.
    pub fn accept(&mut self, reply: ConnectInfo, now: Instant) {
        match (self.state, self.config.mode) {
            (State::RequestReceived, Mode::Datagram) => self.tell(Message::Reply(reply), State::Closed, now),
            (State::RequestReceived, _) => self.ask(Message::Reply(reply), State::ReplySent, now),
            _ => {}
        }
    }

    /// Ends the handshake, and tells the peer why. It may follow a failure.
    pub fn reject(&mut self, reject: Reject, now: Instant) {
        self.tell(Message::Reject(reject), State::Closed, now);
    }

    /// Answers a reply. This side's queue pair must be ready.
    pub fn establish(&mut self, now: Instant) {
        match (self.state, self.config.mode) {
            (State::ReplyReceived, Mode::Symmetric) => self.ask(Message::ReadyToUse, State::ReplySent, now),
            (State::ReplyReceived, _) => self.tell(Message::ReadyToUse, State::Established, now),
            _ => {}
        }
    }

    /// Ends a connection that is made or half made, or answers a peer that has ended it.
    pub fn disconnect(&mut self, now: Instant) {
        match self.state {
            State::ReplySent | State::ReplyReceived | State::Established => {
                self.ask(Message::DisconnectRequest, State::DisconnectSent, now);
            }
            State::DisconnectReceived => self.tell(Message::DisconnectReply, State::TimeWait, now),
            _ => {}
        }
    }

    /// The program has no more use for it, whatever its state.
    pub(super) fn abandon(&mut self, now: Instant) {
        match self.state {
            State::RequestSent if self.config.mode == Mode::Datagram => self.close(now),
            State::RequestSent => self.reject(RejectReason::TIMEOUT.into(), now),
            State::RequestReceived | State::ReplyReceived | State::ReplySent => {
                self.reject(RejectReason::CONSUMER_DEFINED.into(), now);
            }
            _ => self.disconnect(now),
        }
    }

    /// Ends it with no message and no event.
    pub(super) fn close(&mut self, now: Instant) {
        self.last = None;
        self.enter(State::Closed, now);
    }

    /// A packet has reached the queue pair, which shows that the peer is ready.
    pub fn handle_first_packet(&mut self, now: Instant) {
        if self.state == State::ReplySent {
            self.report(Event::Established, State::Established, now);
        }
    }

    pub(super) fn handle_message(&mut self, message: Message, now: Instant) {
        match (self.state, message, self.config.mode) {
            (State::AwaitingRequest, Message::Request(request), _) => {
                self.report(Event::Request(request), State::RequestReceived, now);
            }
            (State::RequestSent, Message::Reply(reply), Mode::Datagram) => {
                self.last = None;
                self.report(Event::Reply(reply), State::Closed, now);
            }
            (State::RequestSent, Message::Reply(mut reply), Mode::Connected)
            | (State::RequestSent, Message::Request(mut reply), Mode::Symmetric) => {
                if let Some(Message::Request(request)) = &self.last {
                    reply.endpoint.mtu = reply.endpoint.mtu.min(request.endpoint.mtu);
                }
                self.report(Event::Reply(reply), State::ReplyReceived, now);
            }
            (State::ReplySent, Message::ReadyToUse, _) => self.handle_first_packet(now),
            (State::RequestSent | State::ReplySent, Message::Reject(reject), _)
                if self.retry(&reject, now) => {}
            (_, Message::Reject(reject), _) => self.handle_failure(Failure::Rejected(reject), now),
            (_, Message::DisconnectRequest, _) => self.handle_disconnect_request(now),
            (State::DisconnectSent, Message::DisconnectReply, _) => {
                self.last = None;
                self.report(Event::Disconnected(Departure::Closed), State::TimeWait, now);
            }
            (_, message, _) if self.is_lossy() => self.handle_repeat(&message, now),
            _ => self.handle_failure(Failure::Unexpected, now),
        }
    }

    /// Whether the request or the reply is to go again, in spite of `reject`.
    fn retry(&mut self, reject: &Reject, now: Instant) -> bool {
        let delay = match (self.is_lossy(), &mut self.last, reject.reason, reject.mtu) {
            // Linux's active side goes on waiting for a reply after it has refused one as stale.
            (true, _, RejectReason::STALE_CONN, _) => STALE_DELAY,
            (true, Some(Message::Request(_)), RejectReason::INVALID_SERVICE_ID, _) => NO_LISTENER_DELAY,
            (true, Some(Message::Request(request)), RejectReason::INVALID_MTU, Some(mtu)) => {
                request.endpoint.mtu = request.endpoint.mtu.min(mtu);
                Duration::ZERO
            }
            _ => return false,
        };
        self.repeat = Some((now, delay));
        self.retries.checked_sub(1).map(|left| self.retries = left).is_some()
    }

    fn handle_disconnect_request(&mut self, now: Instant) {
        self.handle_first_packet(now);
        let event = Event::Disconnected(Departure::Goodbye);
        match self.state {
            State::Established => return self.report(event, State::DisconnectReceived, now),
            State::DisconnectReceived => return,
            State::DisconnectSent => self.report(event, State::TimeWait, now),
            _ => self.handle_failure(Failure::Rejected(RejectReason::CONSUMER_DEFINED.into()), now),
        }
        self.transmits.push_back(Message::DisconnectReply);
    }

    /// Takes a message that changes no state.
    fn handle_repeat(&mut self, message: &Message, now: Instant) {
        use Message::*;
        match (self.state, message, &self.last) {
            (State::RequestSent | State::ReplySent, &Received(time), _) if !self.is_acknowledged => {
                self.is_acknowledged = true;
                self.limit = Some((now, self.config.timeout.max(time.min(EXTENSION))));
            }
            (State::RequestReceived, Request(_), _) | (State::ReplyReceived, Reply(_), _)
                if self.config.mode == Mode::Connected =>
            {
                self.transmits.push_back(Received(EXTENSION));
            }
            (State::ReplySent, Request(_), _) | (State::Established, Reply(_), Some(ReadyToUse)) => {
                self.resend()
            }
            (State::Closed, Request(_), _) if self.config.mode == Mode::Datagram => self.resend(),
            _ if self.config.mode == Mode::Datagram => {}
            (State::Closed, Request(_) | Reply(_) | ReadyToUse, Some(Reject(_))) => self.resend(),
            (State::Closed, Request(_) | Reply(_) | ReadyToUse, _) => {
                self.transmits.push_back(Reject(RejectReason::CONSUMER_DEFINED.into()));
            }
            _ => {}
        }
    }

    /// No more messages will come.
    pub(super) fn handle_failure(&mut self, failure: Failure, now: Instant) {
        let (event, next) = match self.state {
            State::TimeWait | State::Closed => return,
            // A datagram service is not told that a client has gone, and may still answer.
            State::RequestReceived if self.config.mode == Mode::Datagram => return,
            State::DisconnectReceived => (None, State::TimeWait),
            State::Established => (Some(Event::Disconnected(Departure::Lost)), State::TimeWait),
            State::DisconnectSent => (Some(Event::Disconnected(Departure::Closed)), State::TimeWait),
            state => (Some(Event::Failed(state, failure)), State::Closed),
        };
        self.last = None;
        self.events.extend(event);
        self.enter(next, now);
    }

    /// The peer has given its queue pair to another connection.
    pub(super) fn handle_stale(&mut self, now: Instant) {
        let was_connected =
            matches!(self.state, State::ReplySent | State::ReplyReceived | State::Established);
        self.handle_failure(Failure::Rejected(RejectReason::STALE_CONN.into()), now);
        self.transmits.extend(was_connected.then_some(Message::DisconnectRequest));
    }

    /// It does nothing before the deadline.
    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        if let Some(length) = take_expired(&mut self.limit, now) {
            match self.state {
                State::TimeWait => self.report(Event::TimeWaitExit, State::Closed, now),
                State::DisconnectSent => {
                    self.report(Event::Disconnected(Departure::TimedOut), State::TimeWait, now);
                }
                state => {
                    self.handle_failure(ConnectError::TimedOut(length).into(), now);
                    match (self.is_lossy(), self.config.mode, state) {
                        // Linux looks a timeout's connection up by an id that its active side does not have yet.
                        (true, _, State::RequestReceived) => {
                            self.reject(RejectReason::CONSUMER_DEFINED.into(), now)
                        }
                        (true, Mode::Connected, _) => self.reject(RejectReason::TIMEOUT.into(), now),
                        _ => {}
                    }
                }
            }
        } else if let Some(delay) = take_expired(&mut self.repeat, now) {
            self.resend();
            self.repeat = self.repeat_delay(2 * delay).map(|delay| (now, delay));
        }
    }

    /// Sends the last message again.
    pub(super) fn resend(&mut self) {
        self.transmits.extend(self.last.clone());
    }

    fn is_lossy(&self) -> bool {
        self.config.program_timeout.is_some()
    }

    /// The nearest to `wanted` that suits the state, if it repeats anything.
    fn repeat_delay(&self, wanted: Duration) -> Option<Duration> {
        let [shortest, longest] = REPEAT_DELAYS;
        match self.state {
            _ if !self.is_lossy() => None,
            // Linux gives its program a second request if one crosses the answer.
            State::RequestSent if self.config.mode == Mode::Datagram => Some(longest),
            State::RequestSent | State::ReplySent | State::DisconnectSent => {
                Some(wanted.clamp(shortest, longest))
            }
            State::Established => Some(PROBE_INTERVAL),
            _ => None,
        }
    }

    /// Sends a message that needs an answer.
    fn ask(&mut self, message: Message, state: State, now: Instant) {
        self.is_acknowledged = false;
        self.tell(message, state, now);
    }

    fn tell(&mut self, message: Message, state: State, now: Instant) {
        self.last = Some(message);
        self.resend();
        self.enter(state, now);
    }

    fn report(&mut self, event: Event, state: State, now: Instant) {
        self.events.push_back(event);
        self.enter(state, now);
    }

    fn enter(&mut self, state: State, now: Instant) {
        self.state = state;
        self.repeat = self.repeat_delay(Duration::ZERO).map(|delay| (now, delay));
        self.limit = match (state, self.config.program_timeout) {
            (State::Established | State::DisconnectReceived | State::Closed, _) => None,
            (State::TimeWait, _) => Some((now, TIME_WAIT)),
            (_, None) => self.limit,
            (State::RequestReceived | State::ReplyReceived, Some(time)) => Some((now, time)),
            (_, Some(_)) => Some((now, self.config.timeout)),
        };
    }
}
