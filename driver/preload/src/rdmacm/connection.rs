//! An id's handshake: the program's calls become the state machine's input, and its events become rdma_cm's.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use bareverbs::exchange::{
    self, Config, ConnParams, ConnectInfo, Encoding, Failure, Handshake, Kind, Mode, Reject, Session, State,
};
use bareverbs::{ConnectError, Endpoint};

use super::abi::*;
use super::channel::Event;
use super::id::{Id, Peer, Stage, public};
use super::reactor::Reactor;
use super::socket::Socket;
use crate::abi::*;
use crate::ffi::guard::{Errno, Result};
use crate::settings;

/// How long a side waits for the other's next message. Linux gives up after about as long.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
/// A refused client tries again for half a second. perftest's client connects just before its server listens, which
/// works on a card because resolving a route is slower there.
const RETRIES: u32 = 25;

/// The statuses of a datagram service's `UNREACHABLE` event.
const DATAGRAM_NO_LISTENER: u8 = 1;
const DATAGRAM_REJECTED: u8 = 2;

/// The arguments of `rdma_connect` or `rdma_accept`.
pub struct Proposal<'a> {
    pub numbers: Option<rdma_conn_param>,
    pub private: &'a [u8],
}

impl Id {
    fn endpoint(&self, queue_pair: u32) -> Result<Endpoint> {
        let qkey = if self.is_datagram() { RDMA_UDP_QKEY } else { 0 };
        Ok(exchange::endpoint(self.adapter()?.device(), self.transport(), queue_pair, self.first_psn, qkey))
    }

    fn private(&self, kind: Kind, data: &[u8]) -> Result<Vec<u8>> {
        Errno::INVALID.unless(data.len() <= kind.capacity(self.is_datagram())).map(|()| data.to_vec())
    }

    /// Under `--wait-for-stopped` there is no limit on a response, since the peer may be at a breakpoint.
    fn config(&self) -> Config {
        let is_patient = settings::devices().iter().any(|spec| spec.has_option("wait-for-stopped"));
        let timeout = if is_patient { Duration::MAX } else { RESPONSE_TIMEOUT };
        let mode = if self.is_datagram() { Mode::Datagram } else { Mode::Connected };
        Config { mode, timeout, response_timeout: Some(timeout), retries: RETRIES }
    }

    fn encoding(&self, port: Option<Endpoint>) -> Encoding {
        Encoding::RdmaCm { space: public!(self => ps) as u16, port }
    }

    /// The id must have its device by now.
    pub fn start(&mut self, handshake: Handshake) -> Result {
        self.stage = Stage::Started(Session::new(handshake, self.encoding(Some(self.endpoint(0)?))));
        Ok(())
    }

    fn require(&self, states: &[State]) -> Result {
        Errno::INVALID.unless(self.state().is_some_and(|state| states.contains(&state)))
    }

    /// Gives the handshake an input, and acts on what follows.
    pub fn input(&mut self, reactor: &mut Reactor, input: impl FnOnce(&mut Handshake, Instant)) {
        if let Stage::Started(session) = &mut self.stage {
            input(&mut session.handshake, Instant::now());
            // `serve` does not write a handshake's last message. If this fails, the peer has gone.
            if let Some(socket) = self.socket.as_ref().filter(|_| !session.handshake.needs_carrier()) {
                _ = session.flush(&*socket.stream);
            }
        }
        self.serve(reactor);
    }

    /// Checks a proposal, and gives the request or reply for it. `most` has the depths for one that asks for the maximum.
    fn info(&self, kind: Kind, proposal: &Proposal, most: ConnParams) -> Result<ConnectInfo> {
        let qp = public!(self => qp);
        // SAFETY: `rdma_destroy_qp` clears the field.
        let qp = unsafe { qp.as_ref() }.map(|qp| (qp.qp_num, u8::from(!qp.srq.is_null())));
        let given = proposal.numbers.map(|given| (given.qp_num, given.srq));
        let (queue_pair, srq) =
            qp.or(given).or(self.is_datagram().then_some((0, 0))).ok_or(Errno::INVALID)?;
        let limit = self.adapter()?.max_reads();
        let depth = |asked, most| match asked {
            RDMA_MAX_RESP_RES => Ok(most),
            _ => Errno::INVALID.unless(asked <= limit || self.is_datagram()).map(|()| asked),
        };
        let params = match proposal.numbers {
            None => ConnParams { retry_count: 7, rnr_retry_count: 7, srq, ..most },
            Some(given) => ConnParams {
                responder_resources: depth(given.responder_resources, most.responder_resources)?,
                initiator_depth: depth(given.initiator_depth, most.initiator_depth)?,
                flow_control: given.flow_control,
                retry_count: given.retry_count.min(7),
                rnr_retry_count: given.rnr_retry_count.min(7),
                srq,
            },
        };
        Ok(ConnectInfo {
            endpoint: self.endpoint(queue_pair)?,
            params,
            private: self.private(kind, proposal.private)?,
        })
    }

    pub fn listen(&mut self, reactor: &Reactor) -> Result {
        match self.stage {
            Stage::Idle => self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?,
            Stage::Bound => {}
            _ => return Err(Errno::INVALID),
        }
        let config = Config { timeout: Config::DEFAULT_TIMEOUT, ..self.config() };
        let listener = self.socket.as_ref().ok_or(Errno::INVALID)?.listen(config, self.encoding(None))?;
        reactor.poller.watch(&listener.poller, self.key.token())?;
        self.stage = Stage::Listening(listener);
        Ok(())
    }

    pub fn resolve_route(&mut self) -> Result {
        Errno::INVALID.unless(matches!(self.stage, Stage::AddressResolved))?;
        self.set_path(self.path_record()?);
        self.stage = Stage::RouteResolved;
        self.report(RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
        Ok(())
    }

    pub fn connect(&mut self, proposal: &Proposal, reactor: &mut Reactor) -> Result {
        Errno::INVALID.unless(matches!(self.stage, Stage::RouteResolved))?;
        let limit = self.adapter()?.max_reads();
        let most = ConnParams { responder_resources: limit, initiator_depth: limit, ..Default::default() };
        let request = self.info(Kind::Request, proposal, most)?;
        self.origin = Some(self.socket.as_ref().ok_or(Errno::INVALID)?.stream.local_addr()?);
        self.settled = request.params;
        self.start(Handshake::active(self.config(), request, Instant::now()))?;
        self.dial(reactor).map(|()| self.serve(reactor))
    }

    fn dial(&mut self, reactor: &Reactor) -> Result {
        let socket = self.socket.as_ref().ok_or(Errno::INVALID)?;
        let dialled = socket.dial(self.tcp_address(self.destination()?));
        let dialled = dialled.and_then(|()| reactor.poller.watch_changes(&socket.stream, self.key.token()));
        if let (Err(error), Stage::Started(session)) = (dialled, &mut self.stage) {
            session.handshake.handle_failure(ConnectError::Io(error).into(), Instant::now());
        }
        Ok(())
    }

    fn redial(&mut self, reactor: &Reactor) -> Result {
        self.close_socket(reactor);
        self.socket = Some(Socket::bind(self.origin.ok_or(Errno::INVALID)?, self.options.sharing)?);
        self.dial(reactor)
    }

    /// Takes note of a request or a reply, and gives the event for it.
    pub fn learn_peer(&mut self, kind: Kind, info: ConnectInfo) -> Result<Event> {
        let (ConnectInfo { endpoint, params, private }, adapter) = (info, self.adapter()?);
        let route = exchange::path_params(adapter.device(), &self.endpoint(0)?, &endpoint)?;
        self.peer = Some(Peer { endpoint, route, params });
        self.settled.responder_resources = params.initiator_depth.min(adapter.max_reads());
        self.settled.initiator_depth = params.responder_resources.min(adapter.max_reads());
        if kind == Kind::Request {
            self.settled.retry_count = params.retry_count;
        }
        self.set_path(self.path_record()?);
        let ah_attr = self.address_of_peer()?;

        let event = match kind {
            Kind::Request => RDMA_CM_EVENT_CONNECT_REQUEST,
            _ if self.is_datagram() => RDMA_CM_EVENT_ESTABLISHED,
            _ => RDMA_CM_EVENT_CONNECT_RESPONSE,
        };
        let (mut event, qp_num, qkey) =
            (Event::new(self.key, event, 0), endpoint.queue_pair(), endpoint.qkey());
        if self.is_datagram() {
            event.public.param.ud = rdma_ud_param { ah_attr, qp_num, qkey, ..Default::default() };
        } else {
            // What one side initiates, the other responds to.
            event.public.param.conn = rdma_conn_param {
                responder_resources: params.initiator_depth,
                initiator_depth: params.responder_resources,
                flow_control: params.flow_control,
                retry_count: params.retry_count,
                rnr_retry_count: params.rnr_retry_count,
                srq: params.srq,
                qp_num,
                ..Default::default()
            };
        }
        Ok(event.carrying(private, kind.capacity(self.is_datagram())))
    }

    pub fn accept(&mut self, proposal: &Proposal, reactor: &mut Reactor) -> Result {
        self.require(&[State::RequestReceived])?;
        let reply = self.info(Kind::Reply, proposal, self.settled)?;
        if !self.is_datagram() {
            // The rights follow from what the client asked for, and the depths from what is granted.
            self.advance(&[IBV_QPS_INIT])?;
            self.settled = ConnParams { retry_count: self.settled.retry_count, ..reply.params };
            self.advance(&[IBV_QPS_RTR, IBV_QPS_RTS])?;
        }
        self.input(reactor, |handshake, now| handshake.accept(reply, now));
        Ok(())
    }

    pub fn reject(&mut self, reason: u8, private: &[u8], reactor: &mut Reactor) -> Result {
        self.require(&[State::RequestReceived, State::ReplyReceived, State::ReplySent])?;
        let private = self.private(Kind::Reject, private)?;
        self.input(reactor, |handshake, _| handshake.reject(Reject { reason, private }));
        Ok(())
    }

    /// Readies the client's queue pair, if the id has it, and tells the server.
    pub fn establish(&mut self, reactor: &mut Reactor) -> Result {
        self.require(&[State::ReplyReceived])?;
        self.advance(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]).inspect_err(|_| {
            _ = self.advance(&[IBV_QPS_ERR]);
            self.close(reactor);
        })?;
        self.input(reactor, Handshake::establish);
        Ok(())
    }

    pub fn disconnect(&mut self, reactor: &mut Reactor) -> Result {
        self.adapter().and_then(|_| self.advance(&[IBV_QPS_ERR]))?;
        Errno::INVALID.unless(matches!(self.stage, Stage::Started(_) | Stage::Done))?;
        // The client's `ReadyToUse` may be unread, though the program has already answered its data.
        self.serve(reactor);
        self.input(reactor, Handshake::disconnect);
        Ok(())
    }

    /// Does all that the socket allows now.
    pub fn serve(&mut self, reactor: &mut Reactor) {
        while let Stage::Started(session) = &mut self.stage {
            let event = match &self.socket {
                Some(socket) => session.poll(&*socket.stream, Instant::now()),
                None => session.handshake.poll_event(),
            };
            let Some(event) = event else {
                reactor.set_deadline(self.key, &mut self.deadline, session.handshake.deadline());
                if !session.handshake.needs_carrier() {
                    self.close_socket(reactor);
                }
                return;
            };
            let was_sent = !session.is_sending();
            if self.handle(event, was_sent, reactor).is_err() {
                self.rejected(Reject::NO_LISTENER, Vec::new(), reactor);
            }
        }
    }

    /// It fails if the server cannot be reached. `was_sent` says that this side's last message was written.
    fn handle(&mut self, event: exchange::Event, was_sent: bool, reactor: &mut Reactor) -> Result {
        match event {
            exchange::Event::Request(_) => unreachable!("the listener reads the request"),
            exchange::Event::Reply(reply) => {
                self.learn_peer(Kind::Reply, reply).map(|event| self.post(event))?
            }
            exchange::Event::Retry => self.redial(reactor)?,
            exchange::Event::Failed(state, failure) => self.failed(state, failure, was_sent, reactor),
            exchange::Event::Established => self.report(RDMA_CM_EVENT_ESTABLISHED, 0),
            exchange::Event::Disconnected => self.report(RDMA_CM_EVENT_DISCONNECTED, 0),
            exchange::Event::TimeWaitExit => self.report(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
        }
        Ok(())
    }

    /// Gives the event that Linux would give for the nearest thing that can happen on InfiniBand.
    fn failed(&mut self, state: State, failure: Failure, was_sent: bool, reactor: &mut Reactor) {
        let unreachable = |Errno(errno)| Event::new(self.key, RDMA_CM_EVENT_UNREACHABLE, -errno);
        let found_listener = match failure {
            Failure::Rejected(Reject { reason, private }) => return self.rejected(reason, private, reactor),
            Failure::Carrier(ConnectError::Closed) => was_sent,
            _ if failure.is_no_listener() => false,
            Failure::Carrier(ConnectError::Io(error)) => {
                return self.fail(unreachable(error.into()), reactor);
            }
            Failure::Carrier(ConnectError::TimedOut(_)) => {
                return self.fail(unreachable(Errno(libc::ETIMEDOUT)), reactor);
            }
            Failure::Carrier(error) => {
                tracing::warn!("rdma_cm cannot connect to a peer: {error}");
                false
            }
            Failure::Endpoint(_) | Failure::Unexpected => false,
        };
        let reason = match state {
            State::RequestReceived => Reject::TIMEOUT,
            State::RequestSent if !found_listener => Reject::NO_LISTENER,
            _ => Reject::CONSUMER,
        };
        self.rejected(reason, Vec::new(), reactor);
    }

    fn rejected(&mut self, reason: u8, private: Vec<u8>, reactor: &mut Reactor) {
        let (kind, status) = match (self.is_datagram(), reason) {
            (false, _) => (RDMA_CM_EVENT_REJECTED, reason),
            (true, Reject::NO_LISTENER) => (RDMA_CM_EVENT_UNREACHABLE, DATAGRAM_NO_LISTENER),
            (true, _) => (RDMA_CM_EVENT_UNREACHABLE, DATAGRAM_REJECTED),
        };
        let capacity = Kind::Reject.capacity(self.is_datagram());
        self.fail(Event::new(self.key, kind, status.into()).carrying(private, capacity), reactor);
    }

    fn fail(&mut self, event: Event, reactor: &mut Reactor) {
        // A reply that the program has not seen is void.
        let is_reply = |event: &Event| event.public.event == RDMA_CM_EVENT_CONNECT_RESPONSE;
        self.channel.iter().for_each(|channel| _ = channel.withdraw(self.key, is_reply));
        self.close(reactor);
        self.post(event);
    }
}
