//! Opens a bond's rails, and opens one again, for as long as it takes, when its device has failed.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;

use super::Rail;
use super::engine::{Engine, Machine};
use super::protocol::card::Port;
use super::protocol::net::RailId;
use super::protocol::{FIRST_BACKOFF, Limits};
use super::provider::{Closing, OpenRail, Reactor};
use crate::sys::thread::spawn;

/// It does not keep its bond open.
#[derive(Clone)]
pub struct Opener {
    engine: Weak<Engine>,
    reactor: Arc<Reactor>,
    limits: Limits,
    last_rail: Arc<AtomicU32>,
}

/// Begins to close a rail that has no links left. Its keys go too, since each would keep its device open.
pub fn retire(machine: &mut Machine, id: RailId) -> Option<Closing> {
    machine.visit_memory(|source| source.forget(id), |target| target.forget(id));
    machine.net().open.extract_if(.., |rail| rail.id == id).next().map(|mut rail| rail.close())
}

impl Opener {
    pub fn new(engine: &Arc<Engine>, limits: Limits) -> Self {
        Self {
            engine: Arc::downgrade(engine),
            reactor: engine.reactor.clone(),
            limits,
            last_rail: Arc::default(),
        }
    }

    pub fn open(&self, rail: &Rail, node: Option<u32>) -> crate::Result<OpenRail> {
        let (id, opener, same) = (self.last_rail.fetch_add(1, Relaxed), self.clone(), rail.clone());
        let alarm = move || {
            if let Err(error) = spawn("bareverbs-open", move || opener.reopen(id, &same, node)) {
                tracing::warn!("a rail's device has failed, and no thread can reopen it: {error}");
            }
        };
        OpenRail::open(id, rail, node, &self.limits, &self.reactor, Box::new(alarm))
    }

    /// Changes the bond, given the place of a rail on its card. None once the rail or the bond has gone.
    fn change<R>(&self, id: RailId, change: impl FnOnce(&mut Machine, usize) -> R) -> Option<R> {
        let find = |machine: &mut Machine| {
            let index = machine.card().rails.iter().position(|rail| rail.id == id)?;
            Some(change(machine, index))
        };
        self.engine.upgrade()?.change(find).ok()?
    }

    /// Closing and opening a card can take long, so neither holds the bond's lock.
    fn reopen(&self, id: RailId, rail: &Rail, node: Option<u32>) -> Option<()> {
        self.change(id, |machine, _| retire(machine, id))??.wait();
        let mut pause = FIRST_BACKOFF;
        let open = loop {
            thread::sleep(pause);
            pause = self.limits.probe_interval.min(pause * 2);
            let name = self.change(id, |machine, index| machine.card().rails[index].name.clone())?;
            match self.open(rail, node) {
                Ok(open) => break open,
                Err(error) => tracing::debug!(rail = name, "cannot reopen its device: {error}"),
            }
        };
        self.change(id, |machine, index| {
            let fresh = (open.id, open.address(), Port::default());
            machine.net().open.push(open);
            machine.change_rails(|rails| {
                let card = &mut rails[index];
                (card.id, card.address, card.port) = fresh;
            });
            let rail = machine.card().rails[index].name.clone();
            machine.defer(move || tracing::info!(rail, "device reopened"));
        })
    }
}
