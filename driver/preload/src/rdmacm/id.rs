//! An id, and its way from nothing to a route or to listening.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use bareverbs::exchange::{Bell, Reception, Terms};
use bareverbs::{Endpoint, Transport};

use super::abi::*;
use super::adapter::{Adapter, Adapters};
use super::addresses::{self, with_port};
use super::channel::{Channel, Event};
use super::message::Offer;
use super::ports::PortSpace;
use super::socket::{Sharing, Socket, source_for};
use crate::abi::*;
use crate::ffi::guard::{Errno, Result};

/// The address of an id's public part.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(pub *mut rdma_cm_id);

pub enum Stage {
    Idle,
    Bound,
    Listening(Reception),
    AddressResolved,
    RouteResolved,
    /// The client's socket is connecting.
    Dialling(Call),
    /// Nobody was listening, and it dials again at its deadline.
    Redialling(Call),
    AwaitingReply,
    /// The client has the reply, and its queue pair is yet to be made ready.
    Replied,
    /// The server is to accept or reject.
    Requested,
    Accepted,
    /// `rdma_notify` may have come before the client's confirmation.
    Connected {
        confirmed: bool,
    },
    Disconnected,
    /// It was rejected or failed, or has resolved a datagram service.
    Done,
}

/// A client's attempts to reach a listener.
#[derive(Clone)]
pub struct Call {
    pub request: Vec<u8>,
    /// The socket's address, which a refusal may take from it.
    pub origin: SocketAddr,
    pub redials: u32,
}

/// The other side, once it has spoken.
#[derive(Clone, Copy)]
pub struct Peer {
    pub endpoint: Endpoint,
    pub terms: Terms,
    pub offer: Offer,
}

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub sharing: Sharing,
    pub traffic_class: Option<u8>,
    pub ack_timeout: Option<u8>,
}

pub struct Id {
    pub key: Key,
    pub space: PortSpace,
    /// A request has none until the program has been told of it.
    pub channel: Option<Arc<Channel>>,
    /// The channel is its own, and calls wait for their events.
    pub synchronous: bool,
    pub stage: Stage,
    pub socket: Option<Socket>,
    pub deadline: Option<Instant>,
    pub adapter: Option<Adapter>,
    pub options: Options,
    pub first_psn: u32,
    /// What this side's queue pair is to be given, as far as that is known.
    pub settled: Offer,
    pub peer: Option<Peer>,
    /// What `rdma_create_ep` was given for the queue pairs of a listener's requests.
    pub queues_of_requests: Option<ibv_qp_init_attr>,
}

/// What the program sees.
#[repr(C)]
#[derive(Default)]
struct Visible {
    id: rdma_cm_id,
    path: ibv_sa_path_rec,
}

/// Reads or writes a field of an id's public part. The program may be using the others, so it makes no reference.
macro_rules! public {
    ($id:expr => $($field:ident).+ = $value:expr) => {{
        let (id, value) = ($id.key.0, $value);
        // SAFETY: an `Id` keeps its public part alive.
        unsafe { (*id).$($field).+ = value }
    }};
    ($id:expr => $($field:ident).+) => {{
        let id = $id.key.0;
        // SAFETY: an `Id` keeps its public part alive.
        unsafe { (*id).$($field).+ }
    }};
}
pub(super) use public;

impl Id {
    pub fn new(ps: i32, qp_type: u32) -> Result<Self> {
        let space = PortSpace::new(ps)?;
        Errno::UNSUPPORTED.unless([IBV_QPT_RC, IBV_QPT_UD].contains(&qp_type))?;
        let visible = Visible { id: rdma_cm_id { ps, qp_type, ..Default::default() }, ..Default::default() };
        Ok(Self {
            key: Key(Box::into_raw(Box::new(visible)).cast()),
            space,
            channel: None,
            synchronous: false,
            stage: Stage::Idle,
            socket: None,
            deadline: None,
            adapter: None,
            options: Options::default(),
            first_psn: std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) as u32,
            settled: Offer::default(),
            peer: None,
            queues_of_requests: None,
        })
    }

    pub fn is_datagram(&self) -> bool {
        public!(self => qp_type) == IBV_QPT_UD
    }

    pub fn transport(&self) -> Transport {
        if self.is_datagram() { Transport::Ud } else { Transport::Rc }
    }

    pub fn adapter(&self) -> Result<Adapter> {
        self.adapter.ok_or(Errno::INVALID)
    }

    pub fn token(&self) -> u64 {
        self.key.0.addr() as u64
    }

    pub fn post(&self, event: Event) {
        self.channel.iter().zip([event]).for_each(|(channel, event)| channel.push(event));
    }

    pub fn report(&self, kind: u32, status: i32) {
        self.post(Event::new(self.key, kind, status));
    }

    pub fn attach(&mut self, adapter: Adapter) {
        self.adapter = Some(adapter);
        public!(self => verbs = adapter.context);
        public!(self => pd = adapter.pd);
        public!(self => port_num = 1);
        public!(self => route.addr.sgid.raw = adapter.endpoint(Transport::Rc).gid().0);
        public!(self => route.addr.pkey = u16::MAX);
    }

    fn rdma_address(&self, tcp: SocketAddr) -> SocketAddr {
        with_port(tcp, self.space.rdma_port(tcp.port()))
    }

    pub fn tcp_address(&self, rdma: SocketAddr) -> SocketAddr {
        with_port(rdma, self.space.tcp_port(rdma.port()))
    }

    pub fn source(&self) -> Result<SocketAddr> {
        let storage = public!(self => route.addr.src_storage);
        // SAFETY: a storage has room for any address.
        unsafe { addresses::read((&raw const storage).cast()) }
    }

    pub fn destination(&self) -> Result<SocketAddr> {
        let storage = public!(self => route.addr.dst_storage);
        // SAFETY: a storage has room for any address.
        unsafe { addresses::read((&raw const storage).cast()) }
    }

    pub fn set_source(&mut self, address: SocketAddr) {
        public!(self => route.addr.src_storage = addresses::storage(address));
    }

    pub fn set_destination(&mut self, address: SocketAddr) {
        public!(self => route.addr.dst_storage = addresses::storage(address));
        public!(self => route.addr.dgid.raw = addresses::gid(address.ip()));
    }

    /// Takes the socket of a client that has come to the listener at `port`.
    pub fn adopt(&mut self, socket: Socket, port: u16) -> Result {
        self.set_source(with_port(addresses::canonical(socket.local()?), port));
        self.set_destination(self.rdma_address(addresses::canonical(socket.peer()?)));
        self.socket = Some(socket);
        Ok(())
    }

    /// Takes the address and the port. It chooses no device.
    pub fn bind(&mut self, address: SocketAddr) -> Result {
        Errno::INVALID.unless(matches!(self.stage, Stage::Idle))?;
        let socket = Socket::bind(self.tcp_address(address), self.options.sharing)?;
        self.set_source(if address.port() == 0 { self.rdma_address(socket.local()?) } else { address });
        (self.socket, self.stage) = (Some(socket), Stage::Bound);
        Ok(())
    }

    pub fn listen(&mut self, bell: &Bell) -> Result {
        match self.stage {
            Stage::Idle => self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?,
            Stage::Bound => {}
            _ => return Err(Errno::INVALID),
        }
        let reception = self.socket.as_ref().ok_or(Errno::INVALID)?.listen()?;
        bell.watch(&reception, self.token())?;
        self.stage = Stage::Listening(reception);
        Ok(())
    }

    pub fn resolve_address(
        &mut self,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
        adapters: &mut Adapters,
    ) -> Result {
        let source = match self.stage {
            Stage::Idle => source,
            Stage::Bound => Some(self.source()?),
            _ => return Err(Errno::INVALID),
        };
        Errno::INVALID.unless(source.is_none_or(|source| source.is_ipv4() == destination.is_ipv4()))?;
        if destination.ip().is_unspecified() {
            destination.set_ip(addresses::localhost(destination.ip()));
        }
        let routed = match source_for(self.tcp_address(destination)) {
            Ok(routed) => with_port(routed, source.map_or(0, |source| source.port())),
            Err(error) => {
                self.report(RDMA_CM_EVENT_ADDR_ERROR, -Errno::from(error).0);
                return Ok(());
            }
        };
        let source = source.filter(|source| !source.ip().is_unspecified()).unwrap_or(routed);
        if self.adapter.is_none() {
            self.attach(adapters.choose(&[source.ip(), destination.ip()], |_| true)?);
        }
        match self.stage {
            Stage::Idle => self.bind(source)?,
            _ => self.set_source(source),
        }
        self.set_destination(destination);
        self.stage = Stage::AddressResolved;
        self.report(RDMA_CM_EVENT_ADDR_RESOLVED, 0);
        Ok(())
    }

    pub fn resolve_route(&mut self) -> Result {
        Errno::INVALID.unless(matches!(self.stage, Stage::AddressResolved))?;
        self.show_path()?;
        self.stage = Stage::RouteResolved;
        self.report(RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
        Ok(())
    }

    /// Fills in the route's path record from what is known now.
    pub fn show_path(&mut self) -> Result {
        let (record, path) = (self.path_record()?, self.key.0.cast::<Visible>());
        // SAFETY: the key is the address of a `Visible` that this id keeps alive.
        let path = unsafe {
            (*path).path = record;
            &raw mut (*path).path
        };
        public!(self => route.addr.dgid = record.dgid);
        public!(self => route.path_rec = path);
        public!(self => route.num_paths = 1);
        Ok(())
    }

    /// Closes its sockets, which is all the goodbye that a peer needs.
    pub fn close(&mut self, stage: Stage, bell: &Bell) {
        if let Stage::Listening(reception) = std::mem::replace(&mut self.stage, stage) {
            bell.forget(&reception);
        }
        self.socket.take().inspect(|socket| bell.forget(&socket.as_raw_fd()));
        self.deadline = None;
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: `new` made the box, and the program has destroyed the id or never saw it.
        drop(unsafe { Box::from_raw(self.key.0.cast::<Visible>()) });
    }
}
