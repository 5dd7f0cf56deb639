//! The way out of a fabric: which peer a MAC lies behind, and sending to peers that may be full or absent.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use hwmodel::Mac;
use rustix::event::{EventfdFlags, eventfd};

use super::medium::Medium;
use super::options::{LinkOptions, Listen, each_port};
use super::reader::Reader;
use crate::{Config, Error, FabricPort, LinkLayer, Stats};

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

pub(super) struct Uplink {
    reader: Arc<Reader>,
    thread: Option<JoinHandle<()>>,
    peers: Vec<Peer>,
    mapped: HashMap<Mac, usize>,
    /// The first so many peers were given with no MAC, and get the frames for unknown ones.
    unmapped: usize,
    pub(super) window: u32,
    now: Duration,
    sent_frames: u64,
    sent_bytes: u64,
    send_errors: u64,
}

fn listen(config: &Config) -> Result<Option<&Listen>, Error> {
    let LinkOptions { listen, peers, window, .. } = &config.link;
    let (option, expected) = match listen.as_slice() {
        [] if peers.is_empty() && window.is_none() => return Ok(None),
        [] => (if peers.is_empty() { "window" } else { "peer" }, "it needs a link, such as udp=ADDRESS:PORT"),
        _ if config.link_layer == LinkLayer::InfiniBand => ("ib", "only Ethernet leaves the fabric"),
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
fn peers(config: &Config, listen: &Listen) -> Result<Vec<(Option<Mac>, String)>, Error> {
    let mut peers = Vec::new();
    for (mac, endpoint) in &config.link.peers {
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

impl Uplink {
    pub(super) fn open(config: &Config, port: &mut FabricPort) -> Result<Option<Self>, Error> {
        let Some(listen) = listen(config)? else { return Ok(None) };
        let (mut endpoints, mut mapped, mut unmapped) = (Vec::new(), HashMap::new(), 0);
        let given = peers(config, listen)?;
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
        let (reader, thread) = start(medium, port).map_err(Error::system("start the link's thread"))?;
        Ok(Some(Self {
            reader,
            thread: Some(thread),
            peers: (0..endpoints.len().max(1)).map(|_| Peer::default()).collect(),
            mapped,
            unmapped: if endpoints.is_empty() { 1 } else { unmapped },
            window: config.link.window.unwrap_or(DEFAULT_WINDOW),
            now: Duration::ZERO,
            sent_frames: 0,
            sent_bytes: 0,
            send_errors: 0,
        }))
    }

    /// The peers that get a frame, or `None` if it belongs on the fabric.
    pub(super) fn route(&self, to: Mac, port: &mut FabricPort) -> Option<Range<usize>> {
        match self.mapped.get(&to).copied().or_else(|| self.reader.learnt().get(&to).copied()) {
            Some(peer) => Some(peer..peer + 1),
            None => (!port.reaches(to)).then_some(0..self.unmapped),
        }
    }

    pub(super) fn has_room(&self, peers: Range<usize>) -> bool {
        self.peers[peers].iter().all(|peer| peer.waiting.is_empty())
    }

    pub(super) fn send(&mut self, place: usize, frame: &[u8]) {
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
            Err(error) => {
                if self.send_errors == 0 {
                    crate::outlet::warn(format_args!(
                        "the link cannot send to a peer, and loses such frames: {error}"
                    ));
                }
                self.send_errors += 1;
            }
        }
        true
    }

    /// Sets the time, and offers full peers their frames again.
    pub(super) fn tick(&mut self, now: Duration) {
        self.now = now;
        for place in 0..self.peers.len() {
            let mut waiting = std::mem::take(&mut self.peers[place].waiting);
            while waiting.pop_front_if(|frame| self.offer(place, frame)).is_some() {}
            self.peers[place].waiting = waiting;
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        (!self.has_room(0..self.peers.len())).then_some(self.now + RETRY_AFTER)
    }

    pub(super) fn descriptors(&self) -> [RawFd; 2] {
        [self.reader.medium.as_fd().as_raw_fd(), self.reader.stop.as_raw_fd()]
    }

    pub(super) fn count_into(&self, stats: &mut Stats) {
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

fn start(medium: Medium, port: &mut FabricPort) -> io::Result<(Arc<Reader>, JoinHandle<()>)> {
    let (stop, inlet) = (eventfd(0, EventfdFlags::CLOEXEC)?, port.inlet()?);
    let mac = Mac::from_ipv4(port.address());
    let reader =
        Arc::new(Reader { medium, mac, arrivals: Default::default(), learnt: Default::default(), stop });
    let for_thread = Arc::clone(&reader);
    let thread = std::thread::Builder::new().name("nicsim-link".into()).spawn(move || {
        crate::embedded::block_signals();
        if let Err(error) = for_thread.run(inlet) {
            tracing::warn!(target: "nicsim", "the link takes no more frames: {error}");
        }
    })?;
    Ok((reader, thread))
}

impl Drop for Uplink {
    fn drop(&mut self) {
        if let (Ok(_), Some(thread)) =
            (rustix::io::write(&self.reader.stop, &1u64.to_ne_bytes()), self.thread.take())
        {
            // A panic in the thread has been reported already.
            let _ = thread.join();
        }
    }
}
