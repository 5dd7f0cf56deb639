//! Two hosts whose programs act at random, on a network that loses, repeats and delays, and which restart now and then.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use fastrand::Rng;
use hwmodel::Gid;

use super::table::{Id, ListenOptions, Output, Service, Table};
use super::wire::{self, Address, Decoded, Mad, Route};
use crate::cm::endpoint::{Endpoint, SAMPLE};
use crate::cm::message::{ConnParams, ConnectInfo, Reject};
use crate::cm::state_machine::{Config, Event, Failure, Handshake, Mode, PROBE_INTERVAL, State};
use crate::hca::LinkLayer;

const SEEDS: u64 = 300;
const STEP: Duration = Duration::from_millis(100);
const BACKLOG: usize = 8;
const CONFIG: Config = Config::lossy(Mode::Connected, Duration::from_secs(60), Duration::MAX);

/// What a program knows of one connection.
struct Side {
    own: Endpoint,
    peer: Option<Endpoint>,
}

struct Host {
    port: Endpoint,
    table: Table,
    sides: BTreeMap<Id, Side>,
    /// Numbers start again at a restart, as a card's do.
    queue_pairs: u32,
}

struct World {
    rng: Rng,
    now: Instant,
    hosts: [Host; 2],
    /// When each arrives, and at which host.
    frames: Vec<(Instant, usize, Mad)>,
    loss: f64,
    seen: HashMap<String, usize>,
}

fn route(from: usize) -> Route {
    let address = |host: usize| ([10, 0, 0, host as u8 + 1], 7000).into();
    Route { space: 0x106, source: address(from), destination: address(1 - from) }
}

fn info(endpoint: Endpoint) -> ConnectInfo {
    ConnectInfo { endpoint, params: ConnParams::default(), private: Vec::new() }
}

impl Host {
    fn start(index: usize, rng: &mut Rng) -> Self {
        let (address, mut table) = (route(index).source, Table::new(rng.u32(..)));
        let (id, options) =
            (table.new_id(), ListenOptions { config: CONFIG, port: None, mtu: None, backlog: BACKLOG });
        table.listen(id, Service { space: 0x106, address, only_v6: false }, options);
        let (gid, mtu) = (Gid::from(address.ip()), [1024, 4096][index]);
        let port = Endpoint { link_layer: LinkLayer::Ethernet, gid, lid: 0, mtu, ..SAMPLE };
        Self { port, table, sides: BTreeMap::new(), queue_pairs: 0 }
    }

    fn queue_pair(&mut self, rng: &mut Rng) -> Endpoint {
        self.queue_pairs += 1;
        Endpoint { queue_pair: self.queue_pairs, first_psn: rng.u32(..1 << 24), ..self.port }
    }

    fn state(&self, id: Id) -> State {
        self.table.connection(id).unwrap().handshake.state()
    }

    /// Each established connection's two queue pairs, sequence numbers and MTU, this side's first.
    fn established(&self) -> Vec<([(u32, u32); 2], u16)> {
        let established = self.sides.iter().filter(|&(&id, _)| self.state(id) == State::Established);
        let ends = |(_, &Side { own, peer })| {
            let peer = peer.unwrap();
            ([own, peer].map(|end| (end.queue_pair, end.first_psn)), own.mtu.min(peer.mtu))
        };
        established.map(ends).collect()
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (hosts, loss) = ([0, 1].map(|index| Host::start(index, &mut rng)), rng.f64() * 0.6);
        Self { rng, now: Instant::now(), hosts, frames: Vec::new(), loss, seen: HashMap::new() }
    }

    fn transmit(&mut self, to: usize, mad: Mad) {
        for _ in 0..1 + usize::from(self.rng.f64() < self.loss / 2.0) {
            // Some come later than anything is remembered.
            let longest = if self.rng.f64() < self.loss / 4.0 { 20_000 } else { 150 };
            let arrival = self.now + Duration::from_millis(self.rng.u64(..longest));
            self.frames.extend((self.rng.f64() >= self.loss).then_some((arrival, to, mad)));
        }
    }

    fn receive(&mut self, to: usize, mad: &Mad) {
        let (own, peer) = (self.hosts[to].port, self.hosts[1 - to].port);
        if let Decoded::Packet(packet) = wire::decode(mad, &Endpoint { mtu: own.mtu, ..peer }) {
            self.hosts[to].table.receive(0, own.mtu, (&peer).into(), packet, self.now);
        }
    }

    fn take_outputs(&mut self, index: usize) {
        while let Some(output) = self.hosts[index].table.poll_output() {
            let host = &mut self.hosts[index];
            let name = match output {
                Output::Transmit { to, packet, .. } => {
                    let mad = packet.encode(&host.port, to.unwrap());
                    self.transmit(1 - index, mad);
                    continue;
                }
                Output::Event(id, Event::Request(request)) => {
                    let own = host.queue_pair(&mut self.rng);
                    assert!(host.sides.insert(id, Side { own, peer: Some(request.endpoint) }).is_none());
                    continue;
                }
                Output::Event(id, Event::Reply(reply)) => {
                    assert!(host.sides.get_mut(&id).unwrap().peer.replace(reply.endpoint).is_none());
                    continue;
                }
                Output::Event(_, Event::Failed(_, Failure::Rejected(reject))) => reject.reason.to_string(),
                Output::Event(_, Event::Disconnected(departure)) => format!("{departure:?}"),
                _ => continue,
            };
            *self.seen.entry(name).or_default() += 1;
        }
    }

    /// A calm program only does what is asked of it.
    fn act(&mut self, index: usize, is_calm: bool) {
        let (now, Self { rng, hosts, .. }) = (self.now, self);
        let (peer, host) = (Address::from(&hosts[1 - index].port), &mut hosts[index]);
        if !is_calm && rng.u8(..20) == 0 {
            let (id, own) = (host.table.new_id(), host.queue_pair(rng));
            host.table.connect(id, 0, route(index), Some(peer), Handshake::active(CONFIG, info(own), now));
            host.sides.insert(id, Side { own, peer: None });
        }
        for (id, own) in host.sides.iter().map(|(&id, side)| (id, side.own)).collect::<Vec<_>>() {
            match (host.state(id), if is_calm { 99 } else { rng.u16(..600) }) {
                (State::Closed, ..100) | (_, 0) => {
                    host.table.release(id, now);
                    host.sides.remove(&id);
                }
                (_, 1) | (State::DisconnectReceived, ..100) => host.table.input(id, |it| it.disconnect(now)),
                (State::RequestReceived | State::ReplyReceived, ..10) => {
                    host.table.input(id, |it| it.reject(Reject::with_data(b"no"), now));
                }
                (State::RequestReceived, ..100) => host.table.input(id, |it| it.accept(info(own), now)),
                (State::ReplyReceived, ..100) => host.table.input(id, |it| it.establish(now)),
                _ => {}
            }
        }
    }

    fn run(&mut self, time: Duration, is_calm: bool) {
        let (end, step) = (self.now + time, if is_calm { 20 * STEP } else { STEP });
        while self.now < end {
            self.now += step;
            let arrived: Vec<_> = self.frames.extract_if(.., |(arrival, ..)| *arrival <= self.now).collect();
            arrived.iter().for_each(|(_, to, mad)| self.receive(*to, mad));
            for index in [0, 1] {
                self.hosts[index].table.handle_timeout(self.now);
                self.take_outputs(index);
                self.act(index, is_calm);
                self.take_outputs(index);
                if !is_calm && self.rng.u16(..400) == 0 {
                    self.hosts[index] = Host::start(index, &mut self.rng);
                }
            }
        }
    }

    /// Gives the number of connections.
    fn assert_agreement(&self, seed: u64) -> usize {
        let [mut near, mut far] = self.hosts.each_ref().map(Host::established);
        far.iter_mut().for_each(|(ends, _)| ends.reverse());
        near.sort();
        far.sort();
        assert_eq!(near, far, "seed {seed}");
        let sides = self.hosts.iter().map(|host| host.sides.len()).sum::<usize>();
        assert_eq!(sides, 2 * near.len(), "seed {seed}: some are neither connected nor closed");
        near.len()
    }

    fn assert_all_is_forgotten(&mut self, seed: u64) {
        for host in &mut self.hosts {
            std::mem::take(&mut host.sides).into_keys().for_each(|id| host.table.release(id, self.now));
        }
        self.run(PROBE_INTERVAL, true);
        assert_eq!(self.hosts.each_ref().map(|host| host.table.size()), [0; 2], "seed {seed}");
    }
}

#[test]
fn no_side_stays_connected_alone() {
    let (mut connections, mut seen) = (0, HashMap::<_, usize>::new());
    for seed in 0..SEEDS {
        let mut world = World::new(seed);
        world.run(Duration::from_secs(30), false);
        // An outage, which outlasts every repeat in some runs.
        world.loss = 1.0;
        let outage = Duration::from_secs(world.rng.u64(..100));
        world.run(outage, true);
        world.loss = 0.05;
        world.run(12 * PROBE_INTERVAL, true);
        connections += world.assert_agreement(seed);
        world.assert_all_is_forgotten(seed);
        world.seen.into_iter().for_each(|(name, count)| *seen.entry(name).or_default() += count);
    }
    println!("{connections} connections survived; the others ended by {seen:?}");
    assert!(connections > SEEDS as usize);
    for name in [
        "Goodbye",
        "Closed",
        "Lost",
        "TimedOut",
        "TIMEOUT",
        "STALE_CONN",
        "INVALID_COMM_ID",
        "CONSUMER_DEFINED",
    ] {
        assert!(seen.contains_key(name), "no connection ended by {name}");
    }
}

#[test]
fn damaged_messages_neither_panic_nor_fill_the_table() {
    for seed in 0..20 {
        let mut world = World::new(seed);
        while world.frames.is_empty() {
            world.run(Duration::from_secs(5), false);
        }
        let (samples, before) = (world.frames.clone(), world.hosts.each_ref().map(|host| host.sides.len()));
        for _ in 0..500 {
            let (_, to, mut mad) = *world.rng.choice(&samples).unwrap();
            mad[17] = world.rng.u8(0x10..0x1a);
            for _ in 0..world.rng.u8(..6) {
                mad[world.rng.usize(..204)] = world.rng.u8(..);
            }
            world.receive(to, &mad);
            world.take_outputs(to);
        }
        assert!(world.hosts.iter().zip(before).all(|(host, before)| host.sides.len() <= before + BACKLOG));
        world.frames.clear();
        world.loss = 1.0;
        world.assert_all_is_forgotten(seed);
    }
}
