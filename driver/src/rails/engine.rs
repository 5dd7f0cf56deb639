//! Who runs the protocol: a thread that is waiting in the bond, or else the bond's own thread.

use std::net::TcpListener;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::protocol::Protocol;
use super::protocol::net::Event;
use super::provider::{Rails, Watch, Watched};
use super::{Result, discovery};
use crate::Error;
use crate::bus::Origin;
use crate::sync::lock;

/// How long a caller spins after the last traffic, and how long it goes on by yielding.
const SPIN: Duration = Duration::from_micros(20);
const YIELD: Duration = Duration::from_micros(500);
/// How often a spinning caller polls for each reading of the clock.
const POLLS_A_TURN: u32 = 32;
/// How often a busy caller looks at sockets and device events.
const LOOK_EVERY: Duration = Duration::from_micros(200);
/// How often the bond's thread checks that the application is still calling.
const NAP: Duration = Duration::from_millis(1);

pub type Machine = Protocol<Rails>;

struct State {
    machine: Machine,
    primary: Option<Watched<TcpListener>>,
    events: Vec<Event>,
    next_look: Duration,
    /// The bond's thread is asleep until a rail or the machine's next timer wakes it.
    parked: bool,
    sleepers: usize,
    wakers: Vec<Waker>,
    stopping: bool,
}

type Guard<'a> = MutexGuard<'a, State>;

pub struct Engine {
    state: Mutex<State>,
    changed: Condvar,
    /// A caller has run the machine since the bond's thread last looked.
    attended: AtomicBool,
    /// The threads that are waiting for the lock. A caller that spins with it makes way for them.
    contenders: AtomicU32,
    thread: OnceLock<Thread>,
    start: Instant,
    pub watch: Arc<Watch>,
    pub origin: Origin,
}

impl Engine {
    pub fn new(machine: Machine, watch: Arc<Watch>) -> Self {
        let (primary, events, next_look, parked, sleepers, wakers, stopping) = Default::default();
        let state = State { machine, primary, events, next_look, parked, sleepers, wakers, stopping };
        let (changed, attended, contenders, thread) = Default::default();
        Self {
            state: state.into(),
            changed,
            attended,
            contenders,
            thread,
            start: Instant::now(),
            watch,
            origin: Origin::current(),
        }
    }

    pub fn answer_at(&self, primary: Option<Watched<TcpListener>>) -> Result<()> {
        self.lock().map(|mut state| state.primary = primary)
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    #[inline(always)]
    fn lock(&self) -> Result<Guard<'_>> {
        if self.origin.is_inherited() {
            return Err(Error::Inherited.into());
        }
        Ok(self.acquire())
    }

    #[inline(always)]
    fn acquire(&self) -> Guard<'_> {
        self.state.try_lock().ok().unwrap_or_else(|| self.contend())
    }

    #[cold]
    fn contend(&self) -> Guard<'_> {
        self.contenders.fetch_add(1, Relaxed);
        let state = lock(&self.state);
        self.contenders.fetch_sub(1, Relaxed);
        state
    }

    /// Reads the clock, takes in what the rails have, and acts on both. True if they had anything.
    #[inline(never)]
    fn turn(&self, state: &mut State, thorough: bool) -> bool {
        let now = self.now();
        state.machine.set_time(now);
        let thorough = thorough || now >= state.next_look;
        if thorough {
            state.next_look = now + LOOK_EVERY;
            if let Some(listener) = &state.primary {
                discovery::answer(listener, state.machine.card());
            }
        }
        let busy = self.hear(state, thorough);
        self.advance(state);
        busy
    }

    /// Takes in what the rails have. True if they had anything.
    #[inline(always)]
    fn hear(&self, state: &mut State, thorough: bool) -> bool {
        let busy = state.machine.net().poll(thorough, &mut state.events) || !state.events.is_empty();
        if busy {
            // Popping costs less than draining.
            state.events.reverse();
            while let Some(event) = state.events.pop() {
                state.machine.handle(event);
            }
            self.announce(state);
        }
        busy
    }

    #[inline(always)]
    fn advance(&self, state: &mut State) {
        if state.machine.due() <= state.machine.now() {
            state.machine.advance();
            self.announce(state);
        }
    }

    #[inline(always)]
    fn announce(&self, state: &mut State) {
        if state.sleepers > 0 {
            self.changed.notify_all();
        }
        while let Some(waker) = state.wakers.pop() {
            waker.wake();
        }
    }

    /// A caller may have left work, or set an earlier timer than the one that the bond's thread sleeps for.
    #[inline(always)]
    fn rouse(&self, state: &mut State) {
        if std::mem::take(&mut state.parked) {
            self.watch.ring();
        }
    }

    fn attend(&self, state: &mut State) -> bool {
        self.attended.store(true, Relaxed);
        self.turn(state, false)
    }

    /// Leaves the machine to the bond's thread at once.
    fn hand_over(&self) {
        self.attended.store(false, Relaxed);
        self.thread.get().map(Thread::unpark);
    }

    /// Looks at the machine without running it.
    pub fn inspect<R>(&self, look: impl FnOnce(&mut Machine) -> R) -> Result<R> {
        Ok(look(&mut self.lock()?.machine))
    }

    /// Changes the machine in a way that others may be waiting for.
    pub fn change<R>(&self, change: impl FnOnce(&mut Machine) -> R) -> Result<R> {
        let state = &mut *self.lock()?;
        self.turn(state, false);
        let result = change(&mut state.machine);
        self.announce(state);
        self.push(state);
        Ok(result)
    }

    /// Sends what a caller has just made possible. The time stays as it was, so that a receipt can still wait for
    /// an answer to carry it.
    #[inline(always)]
    fn push(&self, state: &mut State) {
        if state.machine.now() >= state.next_look {
            // After a pause the rails must be heard first, or their timers would run out unjustly.
            self.attend(state);
        } else {
            self.advance(state);
        }
        self.rouse(state);
    }

    #[inline(always)]
    fn attempt<R>(&self, state: &mut State, ready: &mut impl Ready<R>) -> Option<Result<R>> {
        let result = ready(&mut state.machine).transpose()?;
        self.push(state);
        Some(result)
    }

    /// Runs the machine until `ready` gives a value or an error, or `timeout` has passed.
    #[inline(always)]
    pub fn wait<R>(&self, timeout: Duration, mut ready: impl Ready<R>) -> Result<Option<R>> {
        let (mut state, mut start, mut active) = (self.lock()?, None, Duration::ZERO);
        loop {
            if let Some(result) = self.attempt(&mut state, &mut ready) {
                return result.map(Some);
            }
            let busy = self.attend(&mut state);
            self.rouse(&mut state);
            if busy || (!timeout.is_zero() && self.spin(&mut state)) || start.is_none() {
                active = state.machine.now();
            }
            if let Some(result) = self.attempt(&mut state, &mut ready) {
                return result.map(Some);
            }
            let now = state.machine.now();
            let left = timeout.saturating_sub(now - *start.get_or_insert(now));
            if left.is_zero() {
                return Ok(None);
            }
            state = self.rest(state, now - active, left);
        }
    }

    /// Polls for a moment, without reading the clock. True if the rails had anything.
    #[inline(always)]
    fn spin(&self, state: &mut State) -> bool {
        (0..POLLS_A_TURN).any(|_| self.hear(state, false))
    }

    /// Goes straight on, yields or sleeps, by how long the rails have been `idle`.
    #[inline(never)]
    fn rest<'a>(&'a self, mut state: Guard<'a>, idle: Duration, longest: Duration) -> Guard<'a> {
        if idle >= YIELD {
            self.hand_over();
            state.sleepers += 1;
            state = self.changed.wait_timeout(state, longest).unwrap_or_else(PoisonError::into_inner).0;
            state.sleepers -= 1;
        } else if idle >= SPIN || self.contenders.load(Relaxed) > 0 {
            drop(state);
            thread::yield_now();
            state = self.acquire();
        }
        state
    }

    #[inline(always)]
    pub fn until<R>(&self, ready: impl Ready<R>) -> Result<R> {
        Ok(self.wait(Duration::MAX, ready)?.expect("no wait lasts that long"))
    }

    /// As [`until`](Self::until), for any async runtime.
    pub async fn until_async<R>(&self, mut ready: impl Ready<R>) -> Result<R> {
        std::future::poll_fn(|context| self.poll(context, &mut ready)).await
    }

    fn poll<R>(&self, context: &Context, ready: &mut impl Ready<R>) -> Poll<Result<R>> {
        let state = &mut *self.lock()?;
        if let Some(result) = self.attempt(state, ready) {
            return Poll::Ready(result);
        }
        // Asking may have made work, as a flush does.
        if state.machine.due() <= state.machine.now() {
            self.rouse(state);
        }
        if !state.wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            state.wakers.push(context.waker().clone());
        }
        self.hand_over();
        Poll::Pending
    }

    pub fn stop(&self) {
        if let Ok(mut state) = self.lock() {
            state.stopping = true;
            self.rouse(&mut state);
            self.hand_over();
        }
    }

    /// The body of the bond's thread.
    pub fn serve(&self) {
        self.thread.get_or_init(thread::current);
        loop {
            while self.attended.swap(false, Relaxed) {
                thread::park_timeout(NAP);
            }
            let Some(mut state) = self.lock().ok().filter(|state| !state.stopping) else { return };
            state.parked = false;
            if self.turn(&mut state, true) || self.turn(&mut state, false) {
                drop(state);
                // A caller that waits for the lock must get it.
                thread::yield_now();
                continue;
            }
            state.machine.net().arm();
            if !self.turn(&mut state, false) {
                state.parked = true;
                let longest = state.machine.due().saturating_sub(self.now());
                drop(state);
                self.watch.sleep(longest);
            }
        }
    }
}

/// Gives a value once a wait is over.
pub trait Ready<R>: FnMut(&mut Machine) -> Result<Option<R>> {}

impl<R, F: FnMut(&mut Machine) -> Result<Option<R>>> Ready<R> for F {}
