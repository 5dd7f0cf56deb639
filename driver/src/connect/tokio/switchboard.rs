//! The task that drives a hub, and hands each notice to the future that waits for it.
//!
//! Requests and messages belong to the switchboard until a future returns them, which is why any future can be
//! dropped: a completion that nobody waits for is dropped too, and its buffer goes back to its pool.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, SetOnce, mpsc, oneshot};

use super::Connection;
use crate::connect::hub::Hub;
use crate::sync::lock;
use crate::{Applicant, Completion, Departure, Error, HubOptions, Notice, PeerId, Result};

/// Notices that are handed out before other tasks get the lock and the thread.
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

    fn dispatch(&mut self, notice: Notice, options: &HubOptions) -> Option<()> {
        match notice {
            Notice::Applied(applicant) => {
                let applicant = self.applicants.as_ref()?.try_send(applicant).err()?.into_inner();
                self.hub.as_mut()?.reject(&applicant, "the listener is not accepting clients just now");
            }
            Notice::Joined(id) => {
                self.lines.get(&id)?.gauges.room.add_permits(options.queues.send_depth as usize);
            }
            Notice::Received(id, message) => {
                let line = self.lines.get(&id)?;
                let unread = line.gauges.unread.fetch_add(1, Ordering::Relaxed);
                line.inbox.send(message).ok()?;
                if unread >= options.max_unread {
                    self.hub.as_mut()?.end(id, Departure::Flooded);
                }
            }
            Notice::Completed(id, completion) => {
                let line = self.lines.get_mut(&id)?;
                line.gauges.room.add_permits(1);
                line.waiters.pop_front()?.send(completion).ok()?;
            }
            Notice::Left(id, departure) => self.lines.remove(&id)?.hang_up(departure),
        }
        Some(())
    }
}

impl Switchboard {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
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
        let mut state = self.lock();
        for _ in 0..NOTICES_PER_TURN {
            match state.hub()?.try_next()? {
                Some(notice) => _ = state.dispatch(notice, &self.options),
                None if state.owned || !state.lines.is_empty() => return Ok(Turn::Sleep),
                None => return Ok(Turn::Finish),
            }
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
        let descriptor = register(&hub).map_err(Error::system("register with the tokio runtime"))?;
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
fn register(hub: &Hub) -> std::io::Result<AsyncFd<OwnedFd>> {
    let descriptor = hub.as_fd().try_clone_to_owned()?;
    // SAFETY: the result owns the descriptor, which therefore stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

struct Operator {
    descriptor: AsyncFd<OwnedFd>,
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
        (state.hub, state.applicants) = (None, None);
        state.lines.drain().for_each(|(_, line)| line.hang_up(Departure::Stopped));
        _ = self.0.stopped.set(());
    }
}
