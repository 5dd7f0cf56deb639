//! The process's ids, channels and events under one lock, and the thread that serves their sockets.

use std::collections::{HashMap, VecDeque};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use bareverbs::exchange::{self, ConnectInfo, Handshake, Kind, PendingConnection, Reject, WRONG_CLIENT};
use bareverbs::sys::{Poller, lock};

use super::abi::*;
use super::adapter::{Adapter, Adapters};
use super::channel::{Channel, Event};
use super::id::{Id, Stage, public};
use super::key::Key;
use super::reactor::Reactor;
use super::socket::Socket;
use crate::ffi::guard::{Errno, Result, catch};
use crate::ffi::per_process::PerProcess;
use crate::ffi::threads;

/// The most requests that wait for a listener's program to take them, each with a socket.
const BACKLOG: usize = 1024;
/// How many destroyed channels are remembered, for threads that are about to wait on one.
const RETIRED: usize = 1024;
/// How long destroying an id waits for another thread to take its events.
const READER_GRACE: Duration = Duration::from_millis(200);

pub struct Manager {
    pub ids: HashMap<Key, Id>,
    pub channels: HashMap<*mut rdma_event_channel, Arc<Channel>>,
    /// Where the channels were that the program destroyed last.
    pub retired: VecDeque<*mut rdma_event_channel>,
    /// Those that the program has taken and not acknowledged.
    pub lent: HashMap<*mut rdma_cm_event, Key>,
    pub adapters: Adapters,
    pub reactor: Reactor,
    has_thread: bool,
}

// SAFETY: its pointers lead to objects that belong to no one thread.
unsafe impl Send for Manager {}

pub struct Shared {
    manager: Mutex<Manager>,
    pub acknowledged: Condvar,
}

/// Runs `work` under the lock.
pub fn with<T>(work: impl FnOnce(&mut Manager) -> Result<T>) -> Result<T> {
    catch(|| work(&mut Shared::get()?.lock()))
}

pub fn with_id<T>(id: *mut rdma_cm_id, work: impl FnOnce(&mut Id, &mut Reactor) -> Result<T>) -> Result<T> {
    with(|manager| work(manager.ids.get_mut(&Key(id)).ok_or(Errno::INHERITED)?, &mut manager.reactor))
}

/// Runs `work` under the lock, once the program has acknowledged all the events of `id`.
pub fn when_acknowledged(id: *mut rdma_cm_id, work: impl FnOnce(&mut Manager) -> Result) -> Result {
    catch(|| {
        let shared = Shared::get()?;
        let is_lent = |manager: &mut Manager| manager.id(id).is_ok_and(|id| id.unacknowledged > 0);
        work(
            &mut shared
                .acknowledged
                .wait_while(shared.lock(), is_lent)
                .unwrap_or_else(PoisonError::into_inner),
        )
    })
}

/// Ends all that an id does, and forgets it once the program has acknowledged its events.
///
/// A thread that `poll` has woken for one of those events would block if it were taken back, as rping's does. On busy
/// cores that thread may not have run yet, so it is given a moment.
pub fn destroy(id: *mut rdma_cm_id) -> Result {
    catch(|| {
        let (shared, key) = (Shared::get()?, Key(id));
        let mut manager = shared.lock();
        if let Some(channel) = manager.id(id)?.channel.clone() {
            let is_awaited = |_: &mut Manager| channel.count(key) > 0 && channel.can_strand_reader();
            let waited = shared.acknowledged.wait_timeout_while(manager, READER_GRACE, is_awaited);
            let (guard, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
            manager = guard;
            if outcome.timed_out() {
                channel.reader.set(None);
            }
        }
        manager.close(key);
        Ok(())
    })?;
    when_acknowledged(id, |manager| {
        manager.remove(Key(id));
        Ok(())
    })
}

impl Shared {
    /// A forked child, whose copies of the sockets are closed, starts afresh and never touches its parent's.
    pub fn get() -> Result<&'static Self> {
        static CURRENT: PerProcess<Shared> = PerProcess::new();
        if let Some(shared) = CURRENT.get() {
            return Ok(shared);
        }
        let reactor = Reactor::new(Poller::with_timer()?);
        let (ids, channels, retired, lent, adapters, has_thread) = Default::default();
        let manager = Mutex::new(Manager { ids, channels, retired, lent, adapters, reactor, has_thread });
        Ok(CURRENT.get_or_init(|| Self { manager, acknowledged: Condvar::new() }))
    }

    fn lock(&self) -> MutexGuard<'_, Manager> {
        lock(&self.manager)
    }

    fn run(&self) -> ! {
        let mut poller =
            libc::pollfd { fd: self.lock().reactor.poller.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        loop {
            // SAFETY: the pointer is to one local.
            unsafe { libc::poll(&raw mut poller, 1, -1) };
            if let Err(Errno(errno)) = catch(|| self.lock().serve()) {
                // The likely cause is a program that closes descriptors which are not its own.
                tracing::warn!("rdma_cm cannot serve its sockets: {}", io::Error::from_raw_os_error(errno));
                thread::sleep(Duration::from_secs(1));
            }
        }
    }
}

impl Manager {
    /// One that is not known can only have come from before a fork.
    pub fn id(&mut self, id: *mut rdma_cm_id) -> Result<&mut Id> {
        self.ids.get_mut(&Key(id)).ok_or(Errno::INHERITED)
    }

    pub fn start_thread(&mut self) -> Result {
        if !self.has_thread {
            let shared = Shared::get()?;
            threads::starting(|| bareverbs::sys::thread::spawn("bareverbs-cm", || shared.run()))?;
            self.has_thread = true;
        }
        Ok(())
    }

    /// A new channel for the program.
    pub fn open_channel(&mut self) -> Result<Arc<Channel>> {
        let channel = Channel::new()?;
        self.channels.insert(channel.public(), channel.clone());
        Ok(channel)
    }

    pub fn close_channel(&mut self, channel: *mut rdma_event_channel) {
        if self.channels.remove(&channel).is_some() {
            self.retired.truncate(RETIRED - 1);
            self.retired.push_front(channel);
        }
    }

    /// Moves an id and its waiting events to `channel`, or if that is null to one of its own.
    pub fn assign(&mut self, id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> Result {
        let synchronous = channel.is_null();
        Errno::INVALID.unless(!(self.id(id)?.synchronous && synchronous))?;
        let new = match synchronous {
            true => self.open_channel()?,
            false => self.channels.get(&channel).ok_or(Errno::INVALID)?.clone(),
        };
        let events = self.detach(Key(id));
        let id = self.id(id)?;
        public!(id => channel = new.public());
        (id.channel, id.synchronous) = (Some(new), synchronous);
        events.into_iter().for_each(|event| id.post(event));
        Ok(())
    }

    /// Takes an id off its channel, and gives the events that were waiting there.
    fn detach(&mut self, key: Key) -> Vec<Event> {
        let Some(id) = self.ids.get_mut(&key) else { return Vec::new() };
        let Some(channel) = id.channel.take() else { return Vec::new() };
        if id.synchronous {
            self.channels.remove(&channel.public());
        }
        channel.withdraw(key, |_| true)
    }

    /// Ends all that an id does, with the requests that the program has not yet been told of.
    fn close(&mut self, key: Key) {
        for event in self.detach(key).into_iter().filter(|event| event.public.id != key.0) {
            self.remove(Key(event.public.id));
        }
        self.ids.get_mut(&key).into_iter().for_each(|id| id.close(&mut self.reactor));
    }

    pub fn remove(&mut self, key: Key) {
        self.close(key);
        self.ids.remove(&key);
    }

    fn serve(&mut self) -> Result {
        for token in self.reactor.poller.wait(Duration::ZERO)? {
            match self.ids.get_mut(&Key::from_token(token)) {
                Some(Id { stage: Stage::Listening(listener), key, .. }) => {
                    let key = *key;
                    listener
                        .requests()?
                        .into_iter()
                        .for_each(|(client, request)| _ = self.admit(key, client, request));
                }
                Some(id) => id.serve(&mut self.reactor),
                None => {}
            }
        }
        let now = Instant::now();
        while let Some(key) = self.reactor.pop_expired(now) {
            if let Some(id) = self.ids.get_mut(&key) {
                id.input(&mut self.reactor, Handshake::handle_timeout);
            }
        }
        Ok(())
    }

    /// Makes an id for a client, and tells its listener. If this fails the socket is closed, which rejects the client.
    fn admit(&mut self, listener: Key, client: PendingConnection, request: ConnectInfo) -> Result {
        let listener = &self.ids[&listener];
        let (socket, mut session) = (Socket::new(client.stream)?, client.session);
        let mut id = Id::new(public!(listener => ps), public!(listener => qp_type))?;
        let reaches = |adapter: &Adapter| {
            listener.adapter.is_none_or(|own| own.context == adapter.context)
                && exchange::path_params(
                    adapter.device(),
                    &adapter.endpoint(id.transport()),
                    &request.endpoint,
                )
                .is_ok()
        };
        let Ok(adapter) = self.adapters.choose(&[socket.stream.local_addr()?.ip()], reaches) else {
            session.handshake.reject(Reject::text(WRONG_CLIENT));
            _ = session.flush(&*socket.stream);
            return Ok(());
        };
        let waiting = listener.channel.as_ref().map_or(0, |channel| channel.count(listener.key));
        Errno(libc::EBUSY).unless(waiting < BACKLOG)?;

        self.reactor.poller.watch_changes(&socket.stream, id.key.token())?;
        id.options = listener.options;
        id.attach(adapter);
        id.start(session.handshake)?;
        id.adopt(socket, listener.source()?.port())?;
        let mut event = id.learn_peer(Kind::Request, request)?;
        event.public.listen_id = listener.key.0;
        listener.post(event);
        self.ids.insert(id.key, id);
        Ok(())
    }
}
