//! A link out of the fabric: which peer a MAC lies behind, and sending to peers that may be full or absent.

mod medium;
mod options;
mod reader;

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use hwmodel::neighbour::{Frame, is_discovery};
use hwmodel::roce::EthernetHeader;
use hwmodel::{Layout, Mac};
use rustix::event::{EventfdFlags, eventfd};

use self::medium::Medium;
pub(crate) use self::options::LinkOptions;
use self::options::{Listen, each_port};
use self::reader::Reader;
use super::shm::ShmPort;
use crate::error::Error;
use crate::port::frame::{is_group, seal};
use crate::port::probe::Probe;
use crate::port::{LinkLayer, Port, Presence, Stats};
use crate::sys::{self, lock};

/// Twice this many frames of 4 KiB fit the socket buffer that Linux allows by default.
const DEFAULT_WINDOW: u32 = 24;
const RETRY_AFTER: Duration = Duration::from_micros(100);
/// A peer that has been full for this long loses its frames until it takes one again.
const STALLED_AFTER: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Peer {
    /// Frames for which the peer had no room.
    waiting: VecDeque<Vec<u8>>,
    full_since: Option<Duration>,
}

pub(crate) struct Link {
    reader: Arc<Reader>,
    thread: Option<JoinHandle<()>>,
    peers: Vec<Peer>,
    mapped: HashMap<Mac, usize>,
    /// The first so many peers were given with no MAC, and get the frames for unknown ones.
    unmapped: usize,
    window: u32,
    /// The frame that is being built.
    reserved: Vec<u8>,
    now: Duration,
    sent_frames: u64,
    sent_bytes: u64,
    send_errors: u64,
}

fn listen(options: &LinkOptions, link_layer: LinkLayer) -> Result<Option<&Listen>, Error> {
    let LinkOptions { listen, peers, window, .. } = options;
    let (option, expected) = match listen.as_slice() {
        [] if peers.is_empty() && window.is_none() => return Ok(None),
        [] => (if peers.is_empty() { "window" } else { "peer" }, "it needs a link, such as udp=ADDRESS:PORT"),
        _ if link_layer == LinkLayer::InfiniBand => ("ib", "only Ethernet leaves the fabric"),
        [Listen::Tap(_)] if !peers.is_empty() => ("peer", "a TAP interface has no peers"),
        [Listen::Udp(_) | Listen::Unix(_)] if peers.is_empty() => {
            ("peer", "a socket link needs at least one")
        }
        [only] => return Ok(Some(only)),
        _ => ("udp, unix or tap", "a function has one link; give it more peers"),
    };
    Err(Error::bad_option(option, expected))
}

/// One for each port of a range. Those without a MAC come first.
fn peers(options: &LinkOptions, listen: &Listen) -> Result<Vec<(Option<Mac>, String)>, Error> {
    let mut peers = Vec::new();
    for (mac, endpoint) in &options.peers {
        let is_udp = matches!(listen, Listen::Udp(_));
        let ports = if is_udp { each_port("peer", endpoint)? } else { vec![endpoint.clone()] };
        if let (Some(mac), 2..) = (mac, ports.len()) {
            return Err(Error::bad_option(&format!("peer={mac}@{endpoint}"), "a MAC lies behind one port"));
        }
        peers.extend(ports.into_iter().map(|endpoint| (*mac, endpoint)));
    }
    peers.sort_by_key(|(mac, _)| mac.is_some());
    Ok(peers)
}

impl Link {
    pub(crate) fn open(
        options: &LinkOptions,
        link_layer: LinkLayer,
        mac: Option<Mac>,
        port: &mut ShmPort,
    ) -> Result<Option<Self>, Error> {
        let Some(listen) = listen(options, link_layer)? else { return Ok(None) };
        let (mut endpoints, mut mapped, mut unmapped) = (Vec::new(), HashMap::new(), 0);
        let given = peers(options, listen)?;
        for (mac, endpoint) in &given {
            let place = endpoints.iter().position(|known| known == endpoint).unwrap_or_else(|| {
                endpoints.push(endpoint.as_str());
                endpoints.len() - 1
            });
            match mac {
                Some(mac) => drop(mapped.insert(*mac, place)),
                None => unmapped = endpoints.len(),
            }
        }
        let medium = Medium::open(listen, &endpoints)?;
        let (reader, thread) = start(medium, mac, port).map_err(Error::system("start the link's thread"))?;
        Ok(Some(Self {
            reader,
            thread: Some(thread),
            peers: (0..endpoints.len().max(1)).map(|_| Peer::default()).collect(),
            mapped,
            unmapped: if endpoints.is_empty() { 1 } else { unmapped },
            window: options.window.unwrap_or(DEFAULT_WINDOW),
            reserved: Vec::new(),
            now: Duration::ZERO,
            sent_frames: 0,
            sent_bytes: 0,
            send_errors: 0,
        }))
    }

    fn has_room(&self, peers: Range<usize>) -> bool {
        self.peers[peers].iter().all(|peer| peer.waiting.is_empty())
    }

    fn send(&mut self, place: usize, frame: &[u8]) {
        if !self.peers[place].waiting.is_empty() || !self.offer(place, frame) {
            self.peers[place].waiting.push_back(frame.to_vec());
        }
    }

    /// Returns false if the frame should be offered again.
    fn offer(&mut self, place: usize, frame: &[u8]) -> bool {
        let peer = &mut self.peers[place];
        match self.reader.medium.send(place, frame) {
            Ok(_) => {
                peer.full_since = None;
                self.sent_frames += 1;
                self.sent_bytes += frame.len() as u64;
            }
            Err(error)
                if error.kind() == ErrorKind::WouldBlock
                    && self.now < *peer.full_since.get_or_insert(self.now) + STALLED_AFTER =>
            {
                return false;
            }
            // These go to every peer, also to one that has not started yet.
            Err(_) if is_discovery(frame) => {}
            Err(error) => {
                if self.send_errors == 0 {
                    sys::warn(format_args!("the link cannot send to a peer, and loses such frames: {error}"));
                }
                self.send_errors += 1;
            }
        }
        true
    }

    /// Also sets the time, and offers full peers their frames again.
    pub(crate) fn wrap<'a>(&'a mut self, now: Duration, fabric: &'a mut dyn Port) -> Bridged<'a> {
        self.now = now;
        for place in 0..self.peers.len() {
            let mut waiting = std::mem::take(&mut self.peers[place].waiting);
            while waiting.pop_front_if(|frame| self.offer(place, frame)).is_some() {}
            self.peers[place].waiting = waiting;
        }
        Bridged { link: self, fabric, on_fabric: false }
    }

    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        (!self.has_room(0..self.peers.len())).then_some(self.now + RETRY_AFTER)
    }

    pub(crate) fn descriptors(&self) -> [RawFd; 2] {
        [self.reader.medium.as_fd().as_raw_fd(), self.reader.stop.as_raw_fd()]
    }

    pub(crate) fn count_into(&self, stats: &mut Stats) {
        let arrivals = &self.reader.arrivals;
        stats.add([
            ("link_sent_frames", self.sent_frames),
            ("link_sent_bytes", self.sent_bytes),
            ("link_send_errors", self.send_errors),
            ("link_received_frames", arrivals.frames.load(Ordering::Relaxed)),
            ("link_received_bytes", arrivals.bytes.load(Ordering::Relaxed)),
            ("link_strangers", arrivals.strangers.load(Ordering::Relaxed)),
            ("link_not_roce", arrivals.foreign.load(Ordering::Relaxed)),
        ]);
    }
}

fn start(medium: Medium, mac: Option<Mac>, port: &mut ShmPort) -> io::Result<(Arc<Reader>, JoinHandle<()>)> {
    let (stop, rx_ring) = (eventfd(0, EventfdFlags::CLOEXEC)?, port.rx_ring()?);
    let mac = mac.unwrap_or(Mac::from_ipv4(port.address()));
    let reader =
        Arc::new(Reader { medium, mac, arrivals: Default::default(), learnt: Default::default(), stop });
    let for_thread = Arc::clone(&reader);
    let thread = sys::spawn("nicsim-link", move || {
        if let Err(error) = for_thread.run(rx_ring) {
            tracing::warn!(target: "nicsim", "the link takes no more frames: {error}");
        }
    })?;
    Ok((reader, thread))
}

impl Drop for Link {
    fn drop(&mut self) {
        if let (Ok(_), Some(thread)) =
            (rustix::io::write(&self.reader.stop, &1u64.to_ne_bytes()), self.thread.take())
        {
            // A panic in the thread has been reported already.
            let _ = thread.join();
        }
    }
}

/// A fabric's port together with a [`Link`]. The link's frames arrive by that port too.
pub(crate) struct Bridged<'a> {
    link: &'a mut Link,
    fabric: &'a mut dyn Port,
    /// The reserved frame lies in the fabric's memory.
    on_fabric: bool,
}

impl Bridged<'_> {
    /// The link's peers that get a frame, or `None` if it belongs on the fabric alone.
    fn route(&mut self, to: Mac) -> Option<Range<usize>> {
        let link = &*self.link;
        match link.mapped.get(&to).copied().or_else(|| lock(&link.reader.learnt).get(&to).copied()) {
            _ if is_group(to) => Some(0..link.peers.len()),
            Some(peer) => Some(peer..peer + 1),
            None => (!self.fabric.reaches(to)).then_some(0..link.unmapped),
        }
    }
}

impl Port for Bridged<'_> {
    fn reserve(&mut self, to: Mac, len: usize) -> Option<&mut [u8]> {
        let route = self.route(to);
        self.on_fabric = route.is_none();
        let Some(peers) = route else { return self.fabric.reserve(to, len) };
        self.link.reserved.resize(len, 0);
        self.link.has_room(peers).then_some(&mut self.link.reserved)
    }

    fn send(&mut self) {
        if self.on_fabric {
            return self.fabric.send();
        }
        let mut frame = std::mem::take(&mut self.link.reserved);
        seal(&mut frame);
        let to = EthernetHeader::from_prefix(&frame).destination();
        let route = self.route(to);
        // The peer may have joined the fabric since the frame was reserved.
        if route.is_none() || is_group(to) {
            self.fabric.enqueue(&frame);
        }
        route.into_iter().flatten().for_each(|peer| self.link.send(peer, &frame));
        self.link.reserved = frame;
    }

    fn enqueue(&mut self, frame: &[u8]) {
        if Probe::parse(frame).is_some()
            || self.route(EthernetHeader::from_prefix(frame).destination()).is_none()
        {
            return self.fabric.enqueue(frame);
        }
        frame.clone_into(&mut self.link.reserved);
        self.on_fabric = false;
        self.send();
    }

    fn receive(&mut self, budget: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        self.fabric.receive(budget, deliver)
    }

    fn answer(&mut self, frame: &[u8]) -> Option<Frame> {
        self.fabric.answer(frame)
    }

    fn presence(&mut self, of: Mac) -> Presence {
        if self.route(of).is_some() { Presence::Unknown } else { self.fabric.presence(of) }
    }

    fn window(&self) -> Option<u32> {
        Some(self.link.window)
    }

    fn capture_of(&self, peer: Mac) -> Option<u64> {
        self.fabric.capture_of(peer)
    }
}
