//! A rail on a ConnectX function, real or simulated. Each link is an RC queue pair.
//!
//! The two ends of a link find each other by datagrams on the same port, so a rail needs no other rail, and no TCP,
//! to come back.

use std::ops::Range;

use super::{Alarm, LINGERING_POLLS, Look, Provider, Watch, most_links};
use crate::rails::memory::Target;
use crate::rails::protocol::Limits;
use crate::rails::protocol::frame::{self, Bytes, EAGER_LIMIT, OVERHEAD, Reader};
use crate::rails::protocol::net::{Event, LinkId, RailId};
use crate::rails::table::Table;
use crate::{
    Buffer, Channel, Completion, CompletionQueue, Device, DeviceSpec, Endpoint, GRH_LEN, Operation,
    ProtectionDomain, QpOptions, QueuePair, Remote, Request, Result, Status, Transport,
};

const SEND_DEPTH: u32 = 64;
const RECEIVES: u32 = 48;
const SEND_BUFFERS: usize = 16;
const INLINE: usize = 64;
/// One inline frame in this many is signalled, or in twice as many if they are bare. The completions then fall in
/// the round trips that a header slows anyway.
const SIGNAL_EVERY: u32 = 12;
const COMPLETIONS_A_POLL: usize = 64;
/// An empty poll steps a simulated device, and only the next one sees what came of that.
const MISSES_A_POLL: usize = 2;

/// The id of the datagram queue pair's requests. Links count from 1.
const DATAGRAM: u64 = 0;
/// A kind, the dialler's serial number, and the sender's datagram and RC endpoints.
const DATAGRAM_BYTES: usize = 9 + 2 * Endpoint::BYTES;
const REQUEST: u8 = b'?';
const REPLY: u8 = b'!';

struct Link {
    pair: QueuePair,
    connected: bool,
    buffers: Vec<Buffer>,
    /// The inline frames since the last that was signalled.
    unsignalled: u32,
    /// It has refused something since its last completion.
    refused: bool,
}

/// What a rail reads of a completion. Passing on the whole would have every field decoded.
struct Outcome {
    serial: u64,
    operation: Operation,
    status: Status,
    buffer: Option<Buffer>,
}

impl From<Completion> for Outcome {
    #[inline(always)]
    fn from(completion: Completion) -> Self {
        let (serial, operation, status) = (completion.id(), completion.operation(), completion.status());
        Self { serial, operation, status, buffer: completion.into_buffer() }
    }
}

pub struct RdmaRail {
    id: RailId,
    links: Table<u64, Link>,
    /// The buffer of the last frame, and its link. Offering it again can wait until the frame has been answered.
    spent: Option<(u64, Buffer)>,
    last_serial: u64,
    most_links: usize,
    options: QpOptions,
    datagrams: QueuePair,
    cq: CompletionQueue,
    notices: Channel<u32>,
    events: Channel<crate::Event>,
    alarm: Option<Alarm>,
}

impl RdmaRail {
    pub fn open(id: RailId, spec: &DeviceSpec, limits: &Limits, watch: &Watch, alarm: Alarm) -> Result<Self> {
        let device = Device::open(spec)?;
        let (domain, notices, events) =
            (device.protection_domain()?, device.completion_channel()?, device.events()?);
        watch
            .add(&notices)
            .and_then(|()| watch.add(&events))
            .map_err(crate::Error::system("watch a device"))?;
        let most_links = most_links(limits);
        let cq = device.completion_queue_on((most_links as u32 + 1) * (SEND_DEPTH + RECEIVES), &notices)?;

        let queues = QpOptions::default().send_depth(SEND_DEPTH).receive_depth(RECEIVES);
        let options = queues.clone().transport(Transport::Ud).max_inline(DATAGRAM_BYTES as u32);
        let mut datagrams = domain.queue_pair(&cq, &options)?;
        for buffer in domain.buffers(RECEIVES as usize, GRH_LEN + DATAGRAM_BYTES)? {
            datagrams.receive_with_id(buffer, DATAGRAM)?;
        }
        datagrams.activate()?;

        // The device gets two to four tries at a lost packet before the bond gives the link up.
        let exponent = (limits.timeout.as_nanos() / 4096 / 4).max(2).ilog2().min(30) as u8 + 1;
        let options = queues.max_inline(INLINE as u32).timeout(exponent);
        Ok(Self {
            id,
            links: Table::new(),
            spent: None,
            last_serial: 0,
            most_links,
            options,
            datagrams,
            cq,
            notices,
            events,
            alarm: Some(alarm),
        })
    }

    fn fail(&mut self, events: &mut Vec<Event>) {
        if let Some(alarm) = self.alarm.take() {
            events.push(Event::Port { rail: self.id, up: false });
            alarm();
        }
    }

    pub fn domain(&self) -> &ProtectionDomain {
        self.datagrams.domain()
    }

    pub fn arm(&mut self) {
        // A device that has failed has said so in an event.
        _ = self.cq.arm();
    }

    pub fn read(&mut self, serial: u64, target: &mut Target, range: Range<usize>, from: Remote) -> bool {
        let Some(link) = self.links.get_mut(serial) else { return false };
        // The peer's device judges the range.
        let from =
            Remote::new(from.address().wrapping_add(range.start as u64), range.len() as u64, from.key());
        let posted = target.read((self.id, &mut link.pair), range, from, serial).is_ok();
        link.refused |= !posted;
        posted
    }

    /// Makes a link, and sends its endpoint to `peer`: as the answer to a request, if there is one.
    fn start_link(&mut self, peer: &Endpoint, request: Option<(u64, &Endpoint)>) -> Result<LinkId> {
        crate::verbs::within("number of links", self.links.len() + 1, self.most_links)?;
        self.last_serial += 1;
        let (serial, domain) = (self.last_serial, self.domain());
        let address = domain.address_handle(peer)?;
        let mut pair = domain.queue_pair(&self.cq, &self.options)?;
        let mut buffers = domain.buffers(SEND_BUFFERS + RECEIVES as usize, OVERHEAD + EAGER_LIMIT)?;
        for buffer in buffers.drain(SEND_BUFFERS..) {
            pair.receive_with_id(buffer, serial)?;
        }
        let (kind, number) = match request {
            Some((number, endpoint)) => pair.connect(endpoint).map(|()| (REPLY, number))?,
            None => (REQUEST, serial),
        };
        let [own, new] = [&self.datagrams, &pair].map(|pair| pair.endpoint().to_bytes());
        let datagram = [&[kind][..], &number.to_be_bytes(), &own, &new].concat();
        self.datagrams.post(Request::send(&datagram).id(DATAGRAM).to(
            &address,
            peer.queue_pair(),
            peer.qkey(),
        ))?;
        self.links.insert(
            serial,
            Link { pair, connected: request.is_some(), buffers, unsignalled: 0, refused: false },
        );
        Ok(LinkId { rail: self.id, serial })
    }

    fn take_datagram(&mut self, bytes: &[u8]) -> Option<Event> {
        let mut reader = Reader(bytes.get(GRH_LEN..)?);
        let ([kind], number) = (reader.array()?, reader.u64()?);
        let mut endpoint = || Endpoint::from_bytes(&reader.array::<{ Endpoint::BYTES }>()?).ok();
        let (sender, endpoint) = (endpoint()?, endpoint()?);
        let result = match kind {
            REQUEST => self.start_link(&sender, Some((number, &endpoint))).map(Event::Accepted),
            REPLY => {
                let link = self.links.get_mut(number).filter(|link| !link.connected)?;
                link.connected = true;
                link.pair.connect(&endpoint).map(|()| Event::Opened(LinkId { rail: self.id, serial: number }))
            }
            _ => return None,
        };
        result.inspect_err(|error| tracing::debug!("cannot set up a link: {error}")).ok()
    }

    #[cold]
    fn complete_datagram(
        &mut self,
        Outcome { operation, status, buffer, .. }: Outcome,
        events: &mut Vec<Event>,
    ) {
        match (operation, status) {
            (Operation::Receive, Status::Success) => {
                events.extend(self.take_datagram(buffer.as_deref().unwrap_or_default()))
            }
            (Operation::Receive, Status::Flushed) => self.fail(events),
            (_, Status::Success | Status::Flushed) => {}
            // If this fails, so do the probes.
            _ => _ = self.datagrams.activate(),
        }
        if status != Status::Flushed
            && let Some(buffer) = buffer
        {
            _ = self.datagrams.receive_with_id(buffer, DATAGRAM);
        }
    }

    #[inline(never)]
    fn restock(&mut self, events: &mut Vec<Event>) {
        if let Some((serial, buffer)) = self.spent.take()
            && let Some(link) = self.links.get_mut(serial)
            && link.pair.receive_with_id(buffer, serial).is_err()
        {
            events.push(Event::Broken(LinkId { rail: self.id, serial }));
        }
    }

    /// Polls for a moment. A bare frame that comes before any other news is returned, and the rest is left in `events`.
    #[inline(always)]
    pub fn poll_for_bare(&mut self, events: &mut Vec<Event>) -> Option<(LinkId, &[u8])> {
        if self.spent.is_some() {
            self.restock(events);
        }
        for _ in 0..LINGERING_POLLS {
            let Some(completion) = self.cq.poll() else { continue };
            match Outcome::from(completion) {
                Outcome {
                    serial,
                    operation: Operation::Receive,
                    status: Status::Success,
                    buffer: Some(buffer),
                } if serial != DATAGRAM && frame::is_bare(&buffer) && events.is_empty() => {
                    return Some((LinkId { rail: self.id, serial }, &self.spent.insert((serial, buffer)).1));
                }
                outcome => _ = self.complete(outcome, events),
            }
            if !events.is_empty() {
                break;
            }
        }
        None
    }

    /// True if it brought a frame.
    #[inline(never)]
    fn complete(&mut self, outcome: Outcome, events: &mut Vec<Event>) -> bool {
        if outcome.serial == DATAGRAM {
            self.complete_datagram(outcome, events);
            return false;
        }
        let Outcome { serial, operation, status, buffer } = outcome;
        let id = LinkId { rail: self.id, serial };
        let Some(link) = self.links.get_mut(serial) else { return false };
        match (operation, status) {
            (Operation::Receive, Status::Success) => {
                events.push(Event::Frame(id, Bytes::from(buffer.as_deref().unwrap_or_default())));
                self.spent = buffer.map(|buffer| (serial, buffer));
                return true;
            }
            (operation, Status::Success) => {
                if operation == Operation::Read {
                    events.push(Event::ReadDone(id));
                }
                if std::mem::take(&mut link.refused) {
                    events.push(Event::Room(id));
                }
                if let Some(buffer) = buffer {
                    link.buffers.push(buffer);
                }
            }
            (Operation::Read, Status::RemoteAccess) => events.push(Event::KeyRefused(id)),
            // With no error before it, a flush means that this device has refused a request of the peer's.
            (_, Status::Flushed) if link.pair.domain().device().check().is_ok() => {
                events.push(Event::PeerRefused(id))
            }
            _ => events.push(Event::Broken(id)),
        }
        false
    }

    #[cold]
    fn take_notices(&mut self, events: &mut Vec<Event>) {
        while self.notices.try_next().is_some() {}
        while let Some(event) = self.events.try_next() {
            use crate::Event::{CompletionQueueFailed, DeviceFailed, PortDown, PortUp};
            match event {
                PortUp | PortDown => events.push(Event::Port { rail: self.id, up: event == PortUp }),
                DeviceFailed | CompletionQueueFailed { .. } => self.fail(events),
                _ => {}
            }
        }
    }
}

impl Link {
    #[inline(always)]
    fn post(&mut self, serial: u64, head: &[u8], body: &[u8]) -> Option<()> {
        let len = head.len() + body.len();
        let join = |frame: &mut [u8]| {
            frame[..head.len()].copy_from_slice(head);
            frame[head.len()..len].copy_from_slice(body);
        };
        if len <= INLINE {
            let mut joined;
            let frame = if head.is_empty() {
                body
            } else {
                joined = [0; INLINE];
                join(&mut joined);
                &joined[..len]
            };
            let signalled =
                self.unsignalled + 1 >= if head.is_empty() { 2 * SIGNAL_EVERY } else { SIGNAL_EVERY };
            self.pair.post(Request::send(frame).id(serial).signalled(signalled)).ok()?;
            self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
            return Some(());
        }
        let mut buffer = self.buffers.pop()?;
        buffer.set_len(len).expect("no frame is longer than a buffer");
        join(&mut buffer);
        self.pair
            .post(Request::send(buffer).id(serial))
            .map_err(|refused| self.buffers.extend(refused.into_buffer()))
            .ok()
    }
}

impl Provider for RdmaRail {
    fn address(&self) -> Vec<u8> {
        self.datagrams.endpoint().into()
    }

    fn dial(&mut self, address: &[u8]) -> Option<LinkId> {
        let link = Endpoint::from_bytes(address).and_then(|peer| self.start_link(&peer, None));
        link.inspect_err(|error| tracing::debug!("cannot dial: {error}")).ok()
    }

    fn send(&mut self, serial: u64, head: &[u8], body: &[u8]) -> bool {
        let Some(link) = self.links.get_mut(serial) else { return false };
        let posted = link.post(serial, head, body).is_some();
        link.refused |= !posted;
        posted
    }

    /// Dropping a queue pair stops the device first, or else cuts it off from memory.
    fn close(&mut self, serial: u64) {
        self.links.remove(serial);
    }

    fn poll(&mut self, look: Look, events: &mut Vec<Event>) -> bool {
        if look == Look::Thorough {
            self.take_notices(events);
        }
        let (mut completions, mut misses) =
            (0, if look == Look::Lingering { LINGERING_POLLS } else { MISSES_A_POLL });
        while completions < COMPLETIONS_A_POLL {
            if self.spent.is_some() {
                self.restock(events);
            }
            let outcome = loop {
                match self.cq.poll() {
                    Some(completion) => break Outcome::from(completion),
                    None if misses == 1 => return completions > 0,
                    None => misses -= 1,
                }
            };
            completions += 1;
            if self.complete(outcome, events) && look != Look::Thorough {
                break;
            }
            if !events.is_empty() {
                misses = misses.min(MISSES_A_POLL);
            }
        }
        true
    }

    fn as_rdma(&mut self) -> Option<&mut RdmaRail> {
        Some(self)
    }
}
