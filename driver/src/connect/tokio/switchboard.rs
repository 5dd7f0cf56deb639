//! The task that drives a hub, and hands each notice to the future that waits for it.
//!
//! Requests and messages belong to the switchboard until a future returns them, which is why any future can be
//! dropped: a completion that nobody waits for is dropped too, and its buffer goes back to its pool.
//!
//! Dropping a completion may drop an adopted owner, and using a channel calls a waker. Either is the program's code,
//! and may use a connection, so neither happens under the lock.

use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, SetOnce, mpsc, oneshot};

use super::Connection;
use crate::connect::hub::Hub;
use crate::sys::{CloseOnFork, Postponing, contain_panic, lock};
use crate::{Applicant, Completion, Departure, Error, HubOptions, Notice, PeerId, Result};

/// Notices that are handed out before other tasks get the thread.
const NOTICES_PER_TURN: usize = 128;

pub(super) struct Switchboard {
    state: Mutex<State>,
    pub(super) options: HubOptions,
    /// Set once the hub has gone, and its receives with it.
    pub(super) stopped: SetOnce<()>,
}

pub(super) struct State {
    hub: Option<Hub>,
    pub(super) lines: HashMap<PeerId, Line>,
    applicants: Option<mpsc::Sender<Applicant>>,
    /// Whether more connections may come.
    owned: bool,
}

/// The switchboard's end of a connection.
pub(super) struct Line {
    inbox: mpsc::UnboundedSender<Completion>,
    /// One for each outstanding request. Requests complete in order.
    pub(super) waiters: VecDeque<oneshot::Sender<Completion>>,
    gauges: Arc<Gauges>,
}

/// What both ends of a line can see.
pub(super) struct Gauges {
    /// Room in the send queue. There is none until the peer has joined.
    pub(super) room: Semaphore,
    pub(super) unread: AtomicUsize,
    pub(super) departure: SetOnce<Departure>,
}

impl Line {
    fn hang_up(self, departure: Departure) {
        // Before the channels close, so that whoever sees that finds the reason.
        _ = self.gauges.departure.set(departure);
        self.gauges.room.close();
    }
}

impl State {
    pub(super) fn hub(&mut self) -> Result<&mut Hub> {
        self.hub.as_mut().ok_or(Error::Disconnected(Departure::Stopped))
    }
}

/// The state, under its lock. What the hub logs meanwhile waits until the lock is free.
pub(super) struct Locked<'a> {
    state: MutexGuard<'a, State>,
    _logs: Postponing,
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Switchboard {
    pub(super) fn lock(&self) -> Locked<'_> {
        Locked { state: lock(&self.state), _logs: Postponing::new() }
    }

    /// Takes what it needs of a line, and gives the lock back.
    fn line<T>(&self, id: PeerId, take: impl FnOnce(&mut Line) -> T) -> Option<T> {
        self.lock().lines.get_mut(&id).map(take)
    }

    /// Only the task calls this, so notices keep their order though the lock is free between them.
    fn dispatch(&self, notice: Notice) -> Option<()> {
        match notice {
            Notice::Applied(applicant) => {
                let applicants = self.lock().applicants.clone()?;
                let applicant = applicants.try_send(applicant).err()?.into_inner();
                self.lock()
                    .hub
                    .as_mut()?
                    .reject(&applicant, "the listener is not accepting clients just now");
            }
            Notice::Joined(id) => {
                let gauges = self.line(id, |line| line.gauges.clone())?;
                gauges.room.add_permits(self.options.queues.send_depth as usize);
            }
            Notice::Received(id, message) => {
                let count = |line: &mut Line| line.gauges.unread.fetch_add(1, Ordering::Relaxed);
                let (unread, inbox) = self.line(id, |line| (count(line), line.inbox.clone()))?;
                inbox.send(message).ok()?;
                if unread >= self.options.max_unread {
                    self.lock().hub.as_mut()?.end(id, Departure::Flooded);
                }
            }
            Notice::Completed(id, completion) => {
                let (gauges, waiter) =
                    self.line(id, |line| (line.gauges.clone(), line.waiters.pop_front()))?;
                gauges.room.add_permits(1);
                waiter?.send(completion).ok()?;
            }
            Notice::Left(id, departure) => {
                let line = self.lock().lines.remove(&id)?;
                line.hang_up(departure);
            }
        }
        Some(())
    }

    /// Makes the connection for the peer that `join` adds to the hub. No notice can come in between.
    pub(super) fn open(
        self: &Arc<Self>,
        peer_data: Vec<u8>,
        join: impl FnOnce(&mut Hub) -> Result<PeerId>,
    ) -> Result<Connection> {
        let mut state = self.lock();
        let id = join(state.hub()?)?;
        let (inbox, messages) = mpsc::unbounded_channel();
        let gauges =
            Arc::new(Gauges { room: Semaphore::new(0), unread: 0.into(), departure: SetOnce::new() });
        state.lines.insert(id, Line { inbox, waiters: VecDeque::new(), gauges: gauges.clone() });
        state.hub()?.wake();
        Ok(Connection::new(self.clone(), id, gauges, messages, peer_data))
    }

    fn turn(&self) -> Result<Turn> {
        for _ in 0..NOTICES_PER_TURN {
            let mut state = self.lock();
            let Some(notice) = state.hub()?.try_next()? else {
                return Ok(if state.owned || !state.lines.is_empty() { Turn::Sleep } else { Turn::Finish });
            };
            drop(state);
            contain_panic(|| _ = self.dispatch(notice));
        }
        Ok(Turn::Again)
    }
}

enum Turn {
    Again,
    Sleep,
    Finish,
}

/// Keeps a switchboard open to new connections. Its task ends once this and they are gone.
pub(super) struct Owner(pub(super) Arc<Switchboard>);

impl Owner {
    pub(super) fn start(
        hub: Hub,
        options: &HubOptions,
        applicants: Option<mpsc::Sender<Applicant>>,
    ) -> Result<Self> {
        let descriptor = CloseOnFork::descriptor(|| hub.bell().as_fd().try_clone_to_owned())
            .and_then(|descriptor| register(descriptor, Interest::READABLE))
            .map_err(Error::system("register with the tokio runtime"))?;
        let state = Mutex::new(State { hub: Some(hub), lines: HashMap::new(), applicants, owned: true });
        let board = Arc::new(Switchboard { state, options: options.clone(), stopped: SetOnce::new() });
        tokio::spawn(Operator { descriptor, board: Shift(board.clone()) }.run());
        Ok(Self(board))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.owned = false;
        if let Ok(hub) = state.hub() {
            hub.stop_listening();
            hub.wake();
        }
    }
}

#[expect(unsafe_code, reason = "registers a descriptor with the runtime")]
pub(super) fn register<T: AsRawFd>(
    descriptor: CloseOnFork<T>,
    interest: Interest,
) -> std::io::Result<AsyncFd<CloseOnFork<T>>> {
    // SAFETY: the result owns the descriptor, which therefore stays open and the same in this process.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

struct Operator {
    descriptor: AsyncFd<CloseOnFork<OwnedFd>>,
    board: Shift,
}

impl Operator {
    async fn run(self) {
        if let Err(error) = self.serve().await {
            tracing::warn!("async connections have stopped: {error}");
        }
    }

    async fn serve(&self) -> Result<()> {
        loop {
            match self.board.0.turn()? {
                Turn::Again => tokio::task::yield_now().await,
                Turn::Sleep => {
                    let ready = self.descriptor.readable().await;
                    ready.map_err(Error::system("wait for completions"))?.clear_ready();
                }
                Turn::Finish => return Ok(()),
            }
        }
    }
}

/// Wakes everyone who waits, however the task ends.
struct Shift(Arc<Switchboard>);

impl Drop for Shift {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        let (hub, applicants) = (state.hub.take(), state.applicants.take());
        let lines = std::mem::take(&mut state.lines);
        drop(state);
        contain_panic(|| drop((hub, applicants)));
        lines.into_values().for_each(|line| contain_panic(|| line.hang_up(Departure::Stopped)));
        _ = self.0.stopped.set(());
    }
}
