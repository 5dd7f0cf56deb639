//! Functions that share one thread and a clock that moves only when it is told to.
//!
//! Nothing here reads the real time or draws a random number, so the same calls give the same frames at the same
//! times. A frame takes no time to cross: when a doorbell returns, all that can happen without a timer has happened.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use hwmodel::roce::EthernetHeader;
use hwmodel::{Layout, Mac};

use crate::fault::Faults;
use crate::outlet::Outlet;
use crate::probe::Probe;
use crate::{Config, Error, FaultPlan, FrameQueue, Function, Presence, Stats, Wire};

/// What an empty poll costs, so that a program that only polls still reaches its timeouts.
const POLL_TIME: Duration = Duration::from_micros(10);
/// The least that the clock moves towards a deadline, which may lie in the past.
const SHORTEST_STEP: Duration = Duration::from_micros(1);
/// Functions take the lowest free address from here up. The last two bytes are also a LID.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 255, 1, 1);

type Watcher = Box<dyn FnMut(Duration, &[u8]) + Send>;

/// A fabric on virtual time, inside this process. Clones are the same fabric.
#[derive(Clone)]
pub struct VirtualFabric(Arc<Mutex<World>>);

#[derive(Default)]
struct World {
    now: Duration,
    /// In a fixed order, which is the order in which they send.
    members: BTreeMap<Ipv4Addr, Member>,
    wire: VirtualWire,
    /// Functions that have ever joined. An address is not used twice.
    joined: u32,
    serials: u64,
    /// A timer has run since the last [`VirtualFabric::idle`].
    stirred: bool,
    watcher: Option<Watcher>,
    plan: FaultPlan,
}

/// The frames that are crossing, and the addresses that they can reach.
#[derive(Default)]
struct VirtualWire {
    frames: FrameQueue,
    addresses: BTreeSet<Ipv4Addr>,
}

impl Wire for VirtualWire {
    fn reserve(&mut self, to: Mac, len: usize) -> Option<&mut [u8]> {
        self.frames.reserve(to, len)
    }

    fn send(&mut self) {
        self.frames.send();
    }

    fn enqueue(&mut self, frame: &[u8]) {
        self.frames.enqueue(frame);
    }

    fn presence(&mut self, of: Mac) -> Presence {
        let is_here = of.to_ipv4().is_some_and(|address| self.addresses.contains(&address));
        if is_here { Presence::Running } else { Presence::Gone }
    }
}

struct Member {
    function: Function,
    outlet: Outlet,
    name: String,
    faults: Faults,
}

impl Member {
    fn follow(&mut self, plan: &FaultPlan, address: Ipv4Addr, now: Duration) {
        let faults = Faults::new(plan, &[&self.name], address, now);
        std::mem::replace(&mut self.faults, faults).withdraw(&mut self.function);
        self.faults.tick(now, &mut self.function);
    }
}

impl World {
    /// Takes one frame from the function that sent it to the one that it is for. Every frame passes here.
    fn carry(&mut self, frame: &[u8]) {
        if let Some(watcher) = self.watcher.as_mut().filter(|_| Probe::parse(frame).is_none()) {
            watcher(self.now, frame);
        }
        let to: Mac = EthernetHeader::from_prefix(frame).destination();
        if let Some(member) = to.to_ipv4().and_then(|address| self.members.get_mut(&address)) {
            member.faults.receive(frame, &mut member.function);
        }
    }

    /// Moves frames until none can move.
    fn settle(&mut self) {
        loop {
            let transmit = |member: &mut Member| member.faults.transmit(&mut member.function, &mut self.wire);
            let moved: usize = self.members.values_mut().map(transmit).sum();
            let rests = |member: &Member| !member.function.has_output() || member.faults.pushes_back();
            if moved == 0 && self.wire.frames.is_empty() && self.members.values().all(rests) {
                break;
            }
            while let Some(frame) = self.wire.frames.pop() {
                self.carry(&frame);
            }
        }
        for member in self.members.values_mut() {
            member.outlet.drain(&mut member.function);
        }
    }

    fn next_deadline(&self) -> Option<Duration> {
        let deadlines = |member: &Member| [member.function.next_deadline(), member.faults.next_deadline()];
        self.members.values().flat_map(deadlines).flatten().min()
    }

    /// Moves the clock to the next deadline or to `end`, whichever is sooner, and runs the timers.
    fn step_towards(&mut self, end: Duration) {
        let due = self.next_deadline().filter(|&deadline| deadline <= end);
        self.stirred |= due.is_some();
        self.now = due.map_or(end, |deadline| deadline.max(self.now + SHORTEST_STEP).min(end));
        for member in self.members.values_mut() {
            member.function.tick(self.now);
            member.faults.tick(self.now, &mut member.function);
        }
        self.settle();
    }

    fn advance(&mut self, time: Duration) {
        self.settle();
        let end = self.after(time);
        while self.now < end {
            self.step_towards(end);
        }
    }

    /// The device's clock has 64 bits of nanoseconds, and must keep room to add a timeout.
    fn after(&self, time: Duration) -> Duration {
        self.now.saturating_add(time).min(Duration::from_nanos(u64::MAX / 2))
    }
}

impl VirtualFabric {
    /// The fabric of this name. It starts at time zero, and lasts while it has a handle or a function.
    pub fn named(name: &str) -> Self {
        static FABRICS: Mutex<BTreeMap<String, Weak<Mutex<World>>>> = Mutex::new(BTreeMap::new());
        let mut fabrics = FABRICS.lock().unwrap_or_else(PoisonError::into_inner);
        fabrics.retain(|_, world| world.strong_count() > 0);
        let world = fabrics.get(name).and_then(Weak::upgrade).unwrap_or_default();
        fabrics.insert(name.to_owned(), Arc::downgrade(&world));
        Self(world)
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The time since the fabric began.
    pub fn now(&self) -> Duration {
        self.world().now
    }

    /// Lets `time` pass, and runs every timer that falls in it.
    pub fn advance(&self, time: Duration) {
        self.world().advance(time);
    }

    /// For a caller that would sleep: lets up to `longest` pass, but stops after the first timer. If one has run
    /// since the last call, no time passes, so that the caller can look at what it did.
    pub fn idle(&self, longest: Duration) {
        let mut world = self.world();
        if !world.stirred {
            let end = world.after(longest);
            world.step_towards(end);
        }
        world.stirred = false;
    }

    /// Counts up from zero, for a driver to use in place of random numbers and of counters that the process shares.
    pub fn serial(&self) -> u64 {
        let mut world = self.world();
        world.serials += 1;
        world.serials - 1
    }

    /// Gives every function this plan in place of its last, and also those that join later with none of their own.
    /// Frames that the last plan was holding back are lost.
    pub fn set_faults(&self, plan: &FaultPlan) {
        let world = &mut *self.world();
        world.plan = plan.clone();
        world.members.iter_mut().for_each(|(&address, member)| member.follow(plan, address, world.now));
        world.settle();
    }

    /// What each function has counted, in the order of their addresses.
    pub fn stats(&self) -> Vec<Stats> {
        let stats = |member: &Member| Stats { faults: member.faults.counts(), ..member.function.stats() };
        self.world().members.values().map(stats).collect()
    }

    /// Shows `watcher` each frame that a function sends, with the time. It must not call the fabric or a function.
    pub fn watch(&self, watcher: impl FnMut(Duration, &[u8]) + Send + 'static) {
        self.world().watcher = Some(Box::new(watcher));
    }
}

/// A [`Function`] on a [`VirtualFabric`]. It leaves when it is dropped, as if its machine had lost power.
pub struct VirtualFunction {
    fabric: VirtualFabric,
    address: Ipv4Addr,
}

impl VirtualFunction {
    /// Joins the fabric that `config` names, under the address that it names or the next free one.
    pub fn start(config: &Config) -> Result<Self, Error> {
        if config.link != Default::default() {
            return Err(Error::bad_option("virtual", "on virtual time there is no udp, unix, tap or pcap"));
        }
        let name = config.fabric.as_deref().unwrap_or("default");
        let fabric = VirtualFabric::named(name);
        let mut world = fabric.world();
        let address = loop {
            let address = config.address.unwrap_or((FIRST_ADDRESS.to_bits() + world.joined).into());
            world.joined += 1;
            match config.address {
                _ if !world.members.contains_key(&address) => break address,
                Some(_) => return Err(Error::AddressTaken { address, fabric: name.to_owned() }),
                None => {}
            }
        };
        let mut function = Function::new(config, address);
        function.tick(world.now);
        let name = config.name.clone().unwrap_or_else(|| address.to_string());
        let mut member = Member { function, outlet: Outlet::new(address), name, faults: Faults::default() };
        member.follow(config.plan.as_ref().unwrap_or(&world.plan), address, world.now);
        world.members.insert(address, member);
        world.wire.addresses.insert(address);
        drop(world);
        Ok(Self { fabric, address })
    }

    /// The fabric that it is on.
    pub fn fabric(&self) -> &VirtualFabric {
        &self.fabric
    }

    fn member<'a>(&self, world: &'a mut World) -> &'a mut Member {
        world.members.get_mut(&self.address).expect("only the drop removes a member")
    }

    /// Reaches the function's registers and mappings. No frame moves and no time passes, so a driver's own threads
    /// may do this without changing the trace.
    pub fn with<R>(&self, access: impl FnOnce(&mut Function) -> R) -> R {
        let mut world = self.fabric.world();
        let Member { function, outlet, .. } = self.member(&mut world);
        let result = access(function);
        outlet.drain(function);
        result
    }

    /// Sets or clears the eventfd that a vector signals.
    pub fn set_interrupt(&self, vector: u16, eventfd: Option<OwnedFd>) {
        self.member(&mut self.fabric.world()).outlet.set_interrupt(vector, eventfd);
    }

    /// One 64-bit store to a doorbell page, and all the traffic that follows from it.
    #[cold]
    pub fn doorbell(&self, offset: u64, value: [u8; 8]) {
        let mut world = self.fabric.world();
        self.member(&mut world).function.doorbell(offset, value);
        world.settle();
    }

    /// An empty poll, which takes 10 µs.
    #[cold]
    pub fn progress(&self) {
        self.fabric.advance(POLL_TIME);
    }
}

impl Drop for VirtualFunction {
    fn drop(&mut self) {
        let mut world = self.fabric.world();
        world.wire.addresses.remove(&self.address);
        world.members.remove(&self.address);
    }
}
