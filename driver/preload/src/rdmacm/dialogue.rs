//! An id's way from a route, or a request, to a connection and to its end.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use bareverbs::Endpoint;
use bareverbs::exchange::{self, Bell};

use super::abi::*;
use super::channel::Event;
use super::id::{Call, Id, Peer, Stage, public};
use super::message::{Kind, Message, Offer, reason};
use super::socket::{Silence, Socket};
use crate::abi::*;
use crate::ffi::guard::{Errno, Result};
use crate::settings;

/// How long a side waits for the other's next message. Linux gives up after about as long.
const PATIENCE: Duration = Duration::from_secs(60);
/// From a disconnection to the event which says that no packet of the connection is still on its way.
const TIME_WAIT: Duration = Duration::from_secs(1);

/// A refused client tries again for half a second. perftest's connects while its server is only about to listen, and
/// relies on a card's slower resolution of routes to come second.
const REDIALS: u32 = 25;
const REDIAL_PAUSE: Duration = Duration::from_millis(20);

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

    fn compose(
        &self,
        kind: Kind,
        queue_pair: u32,
        offer: Offer,
        reason: u8,
        private: &[u8],
    ) -> Result<Vec<u8>> {
        Errno::INVALID.unless(private.len() <= kind.capacity(self.is_datagram()))?;
        let message = Message { kind, space: public!(self => ps), offer, reason, private: private.to_vec() };
        Ok(exchange::greeting(&self.endpoint(queue_pair)?, &message.to_bytes())?)
    }

    /// If it cannot be sent, the socket's end is about to be noticed.
    fn say(&self, bytes: &[u8]) {
        self.socket.iter().for_each(|socket| _ = socket.send(bytes));
    }

    fn wait_for(&mut self, time: Duration, bell: &mut Bell) {
        bell.ring_by(*self.deadline.insert(Instant::now() + time));
    }

    /// Under `--wait-for-stopped` there is no limit, since the peer may be at a breakpoint.
    fn wait_for_answer(&mut self, bell: &mut Bell) {
        if !settings::devices().iter().any(|spec| spec.has_option("wait-for-stopped")) {
            self.wait_for(PATIENCE, bell);
        }
    }

    /// Checks a proposal, and gives the message for it. `most` has the depths for one that asks for the maximum.
    fn offer(&self, kind: Kind, proposal: &Proposal, most: Offer) -> Result<(Offer, Vec<u8>)> {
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
        let offer = match proposal.numbers {
            None => Offer { retry_count: 7, rnr_retry_count: 7, srq, ..most },
            Some(given) => Offer {
                responder_resources: depth(given.responder_resources, most.responder_resources)?,
                initiator_depth: depth(given.initiator_depth, most.initiator_depth)?,
                flow_control: given.flow_control,
                retry_count: given.retry_count.min(7),
                rnr_retry_count: given.rnr_retry_count.min(7),
                srq,
            },
        };
        Ok((offer, self.compose(kind, queue_pair, offer, 0, proposal.private)?))
    }

    pub fn connect(&mut self, proposal: &Proposal, bell: &mut Bell) -> Result {
        Errno::INVALID.unless(matches!(self.stage, Stage::RouteResolved))?;
        let limit = self.adapter()?.max_reads();
        let most = Offer { responder_resources: limit, initiator_depth: limit, ..Offer::default() };
        let (offer, request) = self.offer(Kind::Request, proposal, most)?;
        let origin = self.socket.as_ref().ok_or(Errno::INVALID)?.local()?;
        self.settled = offer;
        self.dial(Call { request, origin, redials: 0 }, bell)
    }

    fn dial(&mut self, call: Call, bell: &mut Bell) -> Result {
        let socket = self.socket.as_ref().ok_or(Errno::INVALID)?;
        let dialled = socket.dial(self.tcp_address(self.destination()?));
        let dialled = dialled.and_then(|()| bell.watch_changes(socket, self.token()));
        self.stage = Stage::Dialling(call);
        self.wait_for_answer(bell);
        match dialled {
            Ok(()) => self.serve(bell),
            Err(error) => self.end(error.into(), bell),
        }
        Ok(())
    }

    fn redial(&mut self, call: Call, bell: &mut Bell) -> Result {
        self.close(Stage::RouteResolved, bell);
        self.socket = Some(Socket::bind(call.origin, self.options.sharing)?);
        self.dial(Call { redials: call.redials + 1, ..call }, bell)
    }

    /// Takes note of a request or a reply, and gives the event for it.
    pub fn meet(&mut self, endpoint: Endpoint, message: Message, kind: u32) -> Result<Event> {
        let adapter = self.adapter()?;
        let terms = exchange::terms(adapter.device(), &self.endpoint(0)?, &endpoint)?;
        let offer = message.offer;
        self.peer = Some(Peer { endpoint, terms, offer });
        self.settled.responder_resources = offer.initiator_depth.min(adapter.max_reads());
        self.settled.initiator_depth = offer.responder_resources.min(adapter.max_reads());
        if message.kind == Kind::Request {
            self.settled.retry_count = offer.retry_count;
        }
        self.show_path()?;
        let ah_attr = self.address_of_peer()?;

        let mut event = Event::new(self.key, kind, 0);
        let (qp_num, qkey) = (endpoint.queue_pair(), endpoint.qkey());
        if self.is_datagram() {
            event.public.param.ud = rdma_ud_param { ah_attr, qp_num, qkey, ..Default::default() };
        } else {
            event.public.param.conn = offer.received(qp_num);
        }
        Ok(event.carrying(message.private, message.kind.capacity(self.is_datagram())))
    }

    pub fn accept(&mut self, proposal: &Proposal, bell: &mut Bell) -> Result {
        Errno::INVALID.unless(matches!(self.stage, Stage::Requested))?;
        let (offer, reply) = self.offer(Kind::Reply, proposal, self.settled)?;
        if self.is_datagram() {
            self.say(&reply);
            self.close(Stage::Done, bell);
            return Ok(());
        }
        // The rights follow from what the client asked for, and the depths from what is granted.
        self.advance(&[IBV_QPS_INIT])?;
        self.settled = Offer { retry_count: self.settled.retry_count, ..offer };
        self.advance(&[IBV_QPS_RTR, IBV_QPS_RTS])?;
        self.say(&reply);
        self.stage = Stage::Accepted;
        self.wait_for_answer(bell);
        Ok(())
    }

    pub fn reject(&mut self, reason: u8, private: &[u8], bell: &Bell) -> Result {
        Errno::INVALID.unless(matches!(self.stage, Stage::Requested | Stage::Replied | Stage::Accepted))?;
        self.say(&self.compose(Kind::Rejection, 0, Offer::default(), reason, private)?);
        self.close(Stage::Done, bell);
        Ok(())
    }

    /// Readies the client's queue pair, if the id has it, and tells the server.
    pub fn establish(&mut self, bell: &Bell) -> Result {
        Errno::INVALID.unless(matches!(self.stage, Stage::Replied))?;
        self.advance(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]).inspect_err(|_| {
            _ = self.advance(&[IBV_QPS_ERR]);
            self.close(Stage::Done, bell);
        })?;
        self.say(&self.compose(Kind::Ready, 0, Offer::default(), 0, &[])?);
        self.stage = Stage::Connected { confirmed: true };
        Ok(())
    }

    /// The server learns that the client is ready, from a message or from a packet.
    pub fn confirm(&mut self, by_message: bool) {
        (self.stage, self.deadline) = (Stage::Connected { confirmed: by_message }, None);
        self.report(RDMA_CM_EVENT_ESTABLISHED, 0);
    }

    pub fn disconnect(&mut self, bell: &mut Bell) -> Result {
        self.adapter().and_then(|_| self.advance(&[IBV_QPS_ERR]))?;
        // The client's confirmation may be waiting, behind data that the program has already answered.
        self.serve(bell);
        match self.stage {
            Stage::Idle
            | Stage::Bound
            | Stage::Listening(_)
            | Stage::AddressResolved
            | Stage::RouteResolved => {
                return Err(Errno::INVALID);
            }
            Stage::Accepted | Stage::Replied | Stage::Connected { .. } => self.part(bell),
            _ => {}
        }
        Ok(())
    }

    fn part(&mut self, bell: &mut Bell) {
        self.close(Stage::Disconnected, bell);
        self.report(RDMA_CM_EVENT_DISCONNECTED, 0);
        self.wait_for(TIME_WAIT, bell);
    }

    /// Does all that the socket allows now.
    pub fn serve(&mut self, bell: &mut Bell) {
        if let Err(silence) = self.converse(bell) {
            self.end(silence, bell);
        }
    }

    fn converse(&mut self, bell: &Bell) -> Result<(), Silence> {
        while let Some(socket) = &mut self.socket {
            match &self.stage {
                Stage::Dialling(call) => match socket.send(&call.request) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    sent => self.stage = sent.map(|()| Stage::AwaitingReply)?,
                },
                Stage::AwaitingReply
                | Stage::Replied
                | Stage::Requested
                | Stage::Accepted
                | Stage::Connected { .. } => {
                    let Some((endpoint, bytes)) = socket.receive()? else { break };
                    let message = Message::from_bytes(&bytes, self.is_datagram()).ok_or(Silence::Refused)?;
                    self.hear(endpoint, message, bell)?;
                }
                _ => break,
            }
        }
        Ok(())
    }

    fn hear(&mut self, endpoint: Endpoint, message: Message, bell: &Bell) -> Result<(), Silence> {
        match (message.kind, &self.stage) {
            (Kind::Reply, Stage::AwaitingReply) if self.is_datagram() => {
                let event = self.meet(endpoint, message, RDMA_CM_EVENT_ESTABLISHED);
                self.post(event.map_err(|_| Silence::Refused)?);
                self.close(Stage::Done, bell);
            }
            (Kind::Reply, Stage::AwaitingReply) => {
                let event = self.meet(endpoint, message, RDMA_CM_EVENT_CONNECT_RESPONSE);
                self.post(event.map_err(|_| Silence::Refused)?);
                (self.stage, self.deadline) = (Stage::Replied, None);
            }
            (Kind::Ready, Stage::Accepted) => self.confirm(true),
            (Kind::Ready, Stage::Connected { confirmed: false }) => {
                self.stage = Stage::Connected { confirmed: true }
            }
            (Kind::Rejection, Stage::AwaitingReply | Stage::Replied | Stage::Accepted) => {
                self.rejected(message.reason, message.private, bell);
            }
            _ => return Err(Silence::Refused),
        }
        Ok(())
    }

    fn rejected(&mut self, reason: u8, private: Vec<u8>, bell: &Bell) {
        let (kind, status) = match (self.is_datagram(), reason) {
            (false, _) => (RDMA_CM_EVENT_REJECTED, reason),
            (true, reason::NO_LISTENER) => (RDMA_CM_EVENT_UNREACHABLE, reason::DATAGRAM_NO_LISTENER),
            (true, _) => (RDMA_CM_EVENT_UNREACHABLE, reason::DATAGRAM_REJECTED),
        };
        let capacity = Kind::Rejection.capacity(self.is_datagram());
        self.fail(Event::new(self.key, kind, status.into()).carrying(private, capacity), bell);
    }

    fn fail(&mut self, event: Event, bell: &Bell) {
        // A reply that the program has not seen is void.
        let is_reply =
            |event: &Event| event.owner() == self.key && event.public.event == RDMA_CM_EVENT_CONNECT_RESPONSE;
        self.channel.iter().for_each(|channel| _ = channel.withdraw(is_reply));
        self.close(Stage::Done, bell);
        self.post(event);
    }

    fn end(&mut self, silence: Silence, bell: &mut Bell) {
        match (&self.stage, silence) {
            (Stage::Connected { .. }, _) => self.part(bell),
            // A datagram service is not told what becomes of a client.
            (Stage::Requested, _) if self.is_datagram() => self.close(Stage::Requested, bell),
            (_, Silence::Failed(error)) => {
                self.fail(Event::new(self.key, RDMA_CM_EVENT_UNREACHABLE, -Errno::from(error).0), bell);
            }
            (Stage::Requested, _) => self.rejected(reason::TIMEOUT, Vec::new(), bell),
            (Stage::Dialling(call), Silence::Refused) if call.redials < REDIALS => {
                self.stage = Stage::Redialling(call.clone());
                self.wait_for(REDIAL_PAUSE, bell);
            }
            (Stage::Dialling(_), _) | (Stage::AwaitingReply, Silence::Refused) => {
                self.rejected(reason::NO_LISTENER, Vec::new(), bell);
            }
            _ => self.rejected(reason::CONSUMER, Vec::new(), bell),
        }
    }

    /// Its deadline has passed.
    pub fn expire(&mut self, bell: &mut Bell) {
        match &self.stage {
            Stage::Disconnected => self.report(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
            Stage::Redialling(call) => {
                if self.redial(call.clone(), bell).is_err() {
                    self.rejected(reason::NO_LISTENER, Vec::new(), bell);
                }
            }
            _ => self.end(Silence::Failed(std::io::Error::from_raw_os_error(libc::ETIMEDOUT)), bell),
        }
    }
}
