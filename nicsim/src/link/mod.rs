//! What stands between a function and its fabric when it has faults, a capture or a link out of the fabric.
//!
//! A frame that is sent meets the faults, then the capture, and then a ring or the uplink.

mod capture;
mod medium;
mod options;
mod reader;
mod uplink;

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use hwmodel::roce::{EthernetHeader, ICRC_BYTES};
use hwmodel::{Layout, Mac};

use self::capture::Capture;
pub(crate) use self::options::LinkOptions;
use self::uplink::Uplink;
use crate::fault::Faults;
use crate::probe::Probe;
use crate::{Config, Error, FabricPort, Function, Presence, Stats, Wire, frame};

/// Beyond this many, what is known about senders' captures is forgotten.
const MAX_SENDERS: usize = 4096;

pub(crate) struct Link {
    name: String,
    faults: Faults,
    uplink: Option<Uplink>,
    capture: Option<Capture>,
    /// For each sender, whether it writes its frames to the same capture.
    captured_by_sender: HashMap<Mac, bool>,
    /// A frame on its way to being given its CRC.
    scratch: Vec<u8>,
}

impl Link {
    /// `None` if the function needs only its fabric.
    pub(crate) fn open(
        config: &Config,
        name: String,
        port: &mut FabricPort,
    ) -> Result<Option<Box<Self>>, Error> {
        if config.plan.is_none() && config.link == LinkOptions::default() {
            return Ok(None);
        }
        if config.plan.as_ref().is_some_and(|plan| plan.rules().is_empty()) {
            tracing::warn!(target: "nicsim", "{name}: the fault plan has no rules");
        }
        let names = [config.name.as_deref().unwrap_or_default(), &name];
        let faults =
            config.plan.as_ref().map(|plan| Faults::new(plan, &names, port.address(), Duration::ZERO));
        let uplink = Uplink::open(config, port)?;
        let capture = config.link.capture.as_deref().map(|path| {
            Capture::open(path, config.link.appends_capture)
                .map_err(Error::system(format!("capture to {}", path.display())))
        });
        let capture = capture.transpose()?.inspect(|capture| port.show_capture(capture.inode));
        let (faults, captured_by_sender) = (faults.unwrap_or_default(), HashMap::new());
        Ok(Some(Box::new(Self { name, faults, uplink, capture, captured_by_sender, scratch: Vec::new() })))
    }

    /// Hands the function up to `budget` frames, and returns how many.
    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        epoch: Instant,
        budget: usize,
        function: &mut Function,
        port: &mut FabricPort,
    ) -> usize {
        let released = self.faults.tick(epoch.elapsed(), function);
        let Some(capture) = &mut self.capture else {
            return released + port.receive(budget, |frame| self.faults.receive(frame, function));
        };
        let mut frames = Vec::new();
        port.receive(budget, |frame| frames.push(frame.to_vec()));
        for frame in &mut frames {
            let sender = frame::header::<EthernetHeader>(frame, 0).unwrap_or_default().source();
            if self.captured_by_sender.len() >= MAX_SENDERS {
                self.captured_by_sender.clear();
            }
            let shares =
                || sender.to_ipv4().and_then(|address| port.capture_of(address)) == Some(capture.inode);
            if Probe::parse(frame).is_none() && !*self.captured_by_sender.entry(sender).or_insert_with(shares)
            {
                frame::seal(frame);
                capture.write(frame);
            }
            self.faults.receive(frame, function);
        }
        released + frames.len()
    }

    /// Follows the faults' schedules, and sends what is due or waiting. Returns the number of frames moved.
    #[inline(never)]
    pub(crate) fn transmit(
        &mut self,
        epoch: Instant,
        function: &mut Function,
        port: &mut FabricPort,
    ) -> usize {
        let Self { faults, uplink, capture, scratch, .. } = self;
        let now = epoch.elapsed();
        let released = faults.tick(now, function);
        uplink.iter_mut().for_each(|uplink| uplink.tick(now));
        let sent = faults.transmit(function, &mut Outward { port, uplink, capture, scratch, in_ring: false });
        port.flush();
        released + sent
    }

    /// When [`transmit`](Self::transmit) next has something to do.
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        self.faults
            .next_deadline()
            .into_iter()
            .chain(self.uplink.as_ref().and_then(Uplink::next_deadline))
            .min()
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.uplink.iter().flat_map(Uplink::descriptors).chain(self.capture.iter().map(Capture::descriptor))
    }

    pub(crate) fn count_into(&self, stats: &mut Stats) {
        self.uplink.iter().for_each(|uplink| uplink.count_into(stats));
        stats.faults = self.faults.counts();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let mut stats = Stats::default();
        self.count_into(&mut stats);
        for (counter, value) in stats.counters {
            tracing::info!(target: "nicsim", "{}: {counter} {value}", self.name);
        }
        for (rule, count) in stats.faults {
            tracing::info!(target: "nicsim", "{}: the fault rule {rule} fired {count} times", self.name);
        }
    }
}

struct Outward<'a> {
    port: &'a mut FabricPort,
    uplink: &'a mut Option<Uplink>,
    capture: &'a mut Option<Capture>,
    scratch: &'a mut Vec<u8>,
    /// The reserved frame lies in the ring already, and not in `scratch`.
    in_ring: bool,
}

impl Outward<'_> {
    fn send_scratch(&mut self) {
        frame::seal(self.scratch);
        // Before it is sent, so that no answer comes before it in a shared file.
        self.capture.iter_mut().for_each(|capture| capture.write(self.scratch));
        let to = EthernetHeader::from_prefix(self.scratch).destination();
        if let Some(uplink) = self.uplink
            && let Some(peers) = uplink.route(to, self.port)
        {
            peers.for_each(|peer| uplink.send(peer, self.scratch));
        } else {
            self.port.enqueue(self.scratch);
        }
    }

    fn leaves_fabric(&mut self, to: Mac) -> bool {
        self.uplink.as_ref().is_some_and(|uplink| uplink.route(to, self.port).is_some())
    }
}

impl Wire for Outward<'_> {
    fn reserve(&mut self, to: Mac, len: usize) -> Option<&mut [u8]> {
        let route = self.uplink.as_ref().and_then(|uplink| Some((uplink, uplink.route(to, self.port)?)));
        self.in_ring = route.is_none() && self.capture.is_none();
        match route {
            Some((uplink, peers)) => uplink.has_room(peers).then_some(())?,
            None if self.in_ring => return self.port.reserve(to, len),
            None => self.port.reserve(to, len + ICRC_BYTES).map(drop)?,
        }
        self.scratch.resize(len, 0);
        Some(self.scratch)
    }

    fn send(&mut self) {
        if self.in_ring { self.port.send() } else { self.send_scratch() }
    }

    fn enqueue(&mut self, frame: &[u8]) {
        let to = EthernetHeader::from_prefix(frame).destination();
        if Probe::parse(frame).is_some() || self.capture.is_none() && !self.leaves_fabric(to) {
            return self.port.enqueue(frame);
        }
        frame.clone_into(self.scratch);
        self.send_scratch();
    }

    fn presence(&mut self, of: Mac) -> Presence {
        if self.leaves_fabric(of) { Presence::Unknown } else { self.port.presence(of) }
    }

    fn peer_acks_unasked(&self) -> bool {
        self.uplink.is_none()
    }

    fn window(&self) -> Option<u32> {
        self.uplink.as_ref().map(|uplink| uplink.window)
    }
}
