//! The real rails, as the protocol's [`Net`].

mod rdma;
mod tcp;
mod watch;

use std::ops::Range;
use std::sync::Arc;

use self::rdma::RdmaRail;
use self::tcp::TcpRail;
pub use self::watch::{Watch, Watched};
use super::Rail;
use super::memory::{Source, Spares, Target};
use super::options::Interface;
use super::protocol::frame::EAGER_LIMIT;
use super::protocol::net::{Event, LinkId, Net, RailId};
use super::protocol::{Limits, STRIPE};
use super::topology::Topology;
use crate::{Remote, Result};

/// How often a lingering look polls, all told: for about a microsecond.
const LINGERING_POLLS: usize = 64;

/// How hard to look for news.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// It may skip system calls, and stop at the first frame.
    Quick,
    /// The same, but it polls for a moment if there is nothing.
    Lingering,
    Thorough,
}

/// What a rail does in its own way. A link goes by its serial number.
trait Provider: Send {
    /// What peers dial.
    fn address(&self) -> Vec<u8>;
    fn dial(&mut self, address: &[u8]) -> Option<LinkId>;
    fn send(&mut self, link: u64, head: &[u8], body: &[u8]) -> bool;
    fn close(&mut self, link: u64);
    /// True if there was anything to do.
    fn poll(&mut self, look: Look, events: &mut Vec<Event>) -> bool;
    fn as_rdma(&mut self) -> Option<&mut RdmaRail> {
        None
    }
}

/// Called, with the bond locked, when a rail will not work again until its device is reopened.
pub type Alarm = Box<dyn FnOnce() + Send>;

/// A peer has one link on a rail, and may be dialling the next.
fn most_links(limits: &Limits) -> usize {
    2 * limits.max_peers
}

pub struct OpenRail {
    pub id: RailId,
    node: Option<u32>,
    longest_body: usize,
    provider: Box<dyn Provider>,
}

impl OpenRail {
    pub fn open(
        id: RailId,
        rail: &Rail,
        node: Option<u32>,
        limits: &Limits,
        watch: &Arc<Watch>,
        alarm: Alarm,
    ) -> Result<Self> {
        let (provider, longest_body): (Box<dyn Provider>, _) = match &rail.interface {
            Interface::Device(spec) => {
                (Box::new(RdmaRail::open(id, spec, limits, watch, alarm)?), EAGER_LIMIT)
            }
            Interface::Tcp(address) => (Box::new(TcpRail::open(id, *address, limits, watch)?), STRIPE),
        };
        Ok(Self { id, node, longest_body, provider })
    }

    pub fn address(&self) -> Vec<u8> {
        self.provider.address()
    }
}

pub struct Rails {
    pub open: Vec<OpenRail>,
    pub topology: Topology,
    pub spares: Spares,
}

impl Rails {
    fn rail(&self, id: RailId) -> Option<&OpenRail> {
        self.open.iter().find(|rail| rail.id == id)
    }

    #[inline]
    fn provider(&mut self, id: RailId) -> Option<&mut Box<dyn Provider>> {
        self.open.iter_mut().find(|rail| rail.id == id).map(|rail| &mut rail.provider)
    }

    fn rdma(&mut self, id: RailId) -> Option<&mut RdmaRail> {
        self.provider(id)?.as_rdma()
    }

    #[inline(always)]
    pub fn poll(&mut self, look: Look, events: &mut Vec<Event>) -> bool {
        match &mut self.open[..] {
            [rail] => rail.provider.poll(look, events),
            _ => self.poll_each(look, events),
        }
    }

    /// The only rail, if there is no other and it is not TCP.
    #[inline]
    pub fn sole_rdma(&mut self) -> Option<&mut RdmaRail> {
        let [rail] = &mut self.open[..] else { return None };
        rail.provider.as_rdma()
    }

    /// No rail may linger at the others' cost.
    #[inline(never)]
    fn poll_each(&mut self, look: Look, events: &mut Vec<Event>) -> bool {
        let (rounds, look) = match look {
            Look::Lingering => (LINGERING_POLLS / (2 * self.open.len()).max(1), Look::Quick),
            look => (1, look),
        };
        (0..rounds)
            .any(|_| self.open.iter_mut().fold(false, |busy, rail| rail.provider.poll(look, events) | busy))
    }

    /// Has the next completion on any rail wake the [`Watch`].
    pub fn arm(&mut self) {
        self.open.iter_mut().filter_map(|rail| rail.provider.as_rdma()).for_each(RdmaRail::arm);
    }
}

impl Net for Rails {
    type Source = Source;
    type Target = Target;

    fn dial(&mut self, rail: RailId, address: &[u8]) -> Option<LinkId> {
        self.provider(rail)?.dial(address)
    }

    #[inline(always)]
    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> bool {
        self.provider(link.rail).is_some_and(|provider| provider.send(link.serial, head, body))
    }

    fn longest_body(&self, rail: RailId) -> usize {
        self.rail(rail).map_or(EAGER_LIMIT, |rail| rail.longest_body)
    }

    fn close(&mut self, link: LinkId) {
        if let Some(provider) = self.provider(link.rail) {
            provider.close(link.serial);
        }
    }

    fn expose(&mut self, rail: RailId, source: &mut Source) -> Option<Remote> {
        source.expose(rail, self.rdma(rail)?.domain())
    }

    fn allocate(&mut self, len: usize) -> Option<Target> {
        self.spares.target(len)
    }

    fn prepare(&mut self, rail: RailId, target: &mut Target) -> bool {
        self.rdma(rail).is_some_and(|rdma| target.prepare(rail, rdma.domain()))
    }

    fn read(&mut self, link: LinkId, target: &mut Target, range: Range<usize>, from: Remote) -> bool {
        self.rdma(link.rail).is_some_and(|rdma| rdma.read(link.serial, target, range, from))
    }

    fn fill(target: &mut Target, offset: usize, bytes: &[u8]) {
        target.fill(offset, bytes);
    }

    fn distance(&self, rail: RailId, node: usize) -> u32 {
        self.topology.distance(node, self.rail(rail).and_then(|rail| rail.node))
    }
}
