//! A listener's TCP side: many address exchanges at once, none of which ever blocks.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use super::bell::{ANONYMOUS, Bell};
use super::{Applicant, HubOptions, PeerId};
use crate::connect::greeting::{READY, Reader, rejection};
use crate::sys::{CloseOnFork, after_locks};
use crate::{ConnectError, MAX_PRIVATE_DATA, Result};

/// No visitor has this number.
const SOCKET: u64 = u64::MAX;
/// How long a visitor may keep a newcomer out by not finishing its greeting, and how long newcomers wait for a
/// descriptor to come free.
const GRACE: Duration = Duration::from_secs(1);
/// How long accepting pauses when there is no room, or no descriptor, for a newcomer.
const PAUSE: Duration = Duration::from_millis(5);

/// What became of a visitor.
pub(super) enum Outcome {
    Applied(Applicant),
    Confirmed(PeerId),
    Gone(PeerId),
}

enum Stage {
    Greeting(Reader),
    /// The program has the applicant.
    Deciding,
    Confirming,
}

struct Visitor {
    stream: CloseOnFork<TcpStream>,
    address: SocketAddr,
    arrived: Instant,
    stage: Stage,
}

pub(super) struct Door {
    socket: CloseOnFork<TcpListener>,
    /// Is closed to make room for a newcomer that must be told that there is no descriptor for it.
    spare: Option<CloseOnFork<OwnedFd>>,
    /// Since when newcomers have been waiting for a descriptor.
    short_since: Option<Instant>,
    paused_until: Option<Instant>,
    /// When sockets were last served, if any was ready. One may be ready still, which an edge would not tell.
    busy_at: Option<Instant>,
    /// Oldest first.
    visitors: BTreeMap<PeerId, Visitor>,
    capacity: usize,
    timeout: Duration,
}

/// Has the kernel keep a crowd waiting, and hold each client back for up to `timeout` until it sends something. A
/// silent one then takes no room here, and one that was descheduled before its greeting is not taken for slow.
#[expect(unsafe_code, reason = "system calls")]
fn let_the_kernel_queue(socket: &TcpListener, timeout: Duration) {
    let seconds = libc::c_int::try_from(timeout.as_secs()).unwrap_or(libc::c_int::MAX);
    let (socket, value, len) = (socket.as_raw_fd(), (&raw const seconds).cast(), size_of_val(&seconds) as _);
    // SAFETY: the socket is open, and the option's value outlives the call. The door works without either call.
    unsafe {
        libc::listen(socket, libc::c_int::MAX);
        libc::setsockopt(socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, value, len);
    }
}

/// A file of its own, so that closing it also helps when the whole system is out of them.
fn spare() -> io::Result<CloseOnFork<OwnedFd>> {
    CloseOnFork::descriptor(|| UnixDatagram::unbound().map(OwnedFd::from))
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

impl Door {
    pub(super) fn new(
        socket: CloseOnFork<TcpListener>,
        options: &HubOptions,
        bell: &Bell,
    ) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let_the_kernel_queue(&socket, options.timeout);
        bell.watch(&*socket, SOCKET)?;
        let (capacity, timeout) = (options.max_handshakes, options.timeout);
        let (short_since, paused_until, busy_at, visitors) = Default::default();
        Ok(Self {
            socket,
            spare: Some(spare()?),
            short_since,
            paused_until,
            busy_at,
            visitors,
            capacity,
            timeout,
        })
    }

    /// Serves the sockets that are ready, and the deadlines that have passed.
    pub(super) fn serve(&mut self, bell: &Bell, now: Instant) -> io::Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        self.busy_at = None;
        for token in bell.wait(Duration::ZERO)?.filter(|&token| token != ANONYMOUS) {
            self.busy_at = Some(now);
            match token {
                SOCKET => self.admit(bell, now, &mut outcomes),
                _ => outcomes.extend(self.hear(PeerId(token), bell)),
            }
        }
        while let Some((&id, oldest)) = self.visitors.first_key_value()
            && now.saturating_duration_since(oldest.arrived) >= self.timeout
        {
            outcomes.push(self.turn_away(id, "the address exchange took too long", bell));
        }
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            bell.watch(&*self.socket, SOCKET)?;
        }
        Ok(outcomes)
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let oldest =
            self.visitors.values().next().and_then(|oldest| oldest.arrived.checked_add(self.timeout));
        oldest.into_iter().chain(self.paused_until).chain(self.busy_at).min()
    }

    fn admit(&mut self, bell: &Bell, now: Instant, outcomes: &mut Vec<Outcome>) {
        // The socket is readable, so there is one newcomer at least to make room for.
        let mut newcomer_waits = true;
        loop {
            let admitted = if self.visitors.len() < self.capacity {
                self.admit_one(bell, now)
            } else {
                Err(ErrorKind::QuotaExceeded.into())
            };
            match admitted {
                Ok(id) => outcomes.extend(self.hear(id, bell)),
                Err(error) if error.kind() == ErrorKind::WouldBlock || !newcomer_waits => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) if is_shortage(&error) && now >= *self.short_since.get_or_insert(now) + GRACE => {
                    self.refuse_newcomers(&error);
                    return self.make_room(bell, now, outcomes);
                }
                Err(_) => return self.make_room(bell, now, outcomes),
            }
            newcomer_waits = false;
        }
    }

    fn accept(&self) -> io::Result<CloseOnFork<TcpStream>> {
        CloseOnFork::descriptor(|| self.socket.accept().map(|(stream, _)| stream))
    }

    /// Rejects those who wait in the kernel's queue, one at a time through the spare descriptor.
    fn refuse_newcomers(&mut self, shortage: &io::Error) {
        let reason =
            format!("the listener has no free file descriptor ({shortage}); `ulimit -n` raises its limit");
        self.spare = None;
        let refuse = |stream: CloseOnFork<TcpStream>| {
            let mut stream = &*stream;
            // Closing with the greeting unread would reset the connection. One that has gone needs no reason.
            _ = stream.set_nonblocking(true).and_then(|()| stream.read(&mut [0; 2 * MAX_PRIVATE_DATA]));
            _ = stream.write_all(&rejection(&reason));
        };
        let refused = std::iter::from_fn(|| self.accept().ok()).take(self.capacity).map(refuse).count();
        self.spare = spare().ok();
        if refused < self.capacity {
            self.short_since = None;
        }
        after_locks(move || tracing::warn!("{refused} clients were rejected: {reason}"));
    }

    fn admit_one(&mut self, bell: &Bell, now: Instant) -> io::Result<PeerId> {
        if self.spare.is_none() {
            self.spare = spare().ok();
        }
        let stream = self.accept()?;
        self.short_since = None;
        // It has none if it was reset while it waited.
        let address = stream.peer_addr().map_err(|_| ErrorKind::ConnectionAborted)?;
        let id = PeerId::next();
        stream.set_nonblocking(true)?;
        bell.watch(&*stream, id.0)?;
        let stage = Stage::Greeting(Reader::default());
        let visitor = Visitor { stream, address, arrived: now, stage };
        self.visitors.insert(id, visitor);
        Ok(id)
    }

    /// Turns the oldest slow visitor away. If there is none, newcomers wait in the kernel's queue. One that has been
    /// accepted is never slow: it may have taken itself for connected already.
    fn make_room(&mut self, bell: &Bell, now: Instant, outcomes: &mut Vec<Outcome>) {
        let is_slow =
            |visitor: &Visitor| matches!(visitor.stage, Stage::Greeting(_)) && now >= visitor.arrived + GRACE;
        match self.visitors.iter().find(|(_, visitor)| is_slow(visitor)) {
            // It may be this side that was slow to listen.
            Some((&id, _)) => outcomes.push(self.hear(id, bell).unwrap_or_else(|| {
                self.turn_away(id, "the listener is busy, and this client was slow", bell)
            })),
            None => {
                bell.forget(&*self.socket);
                self.paused_until = Some(now + PAUSE);
            }
        }
    }

    fn hear(&mut self, id: PeerId, bell: &Bell) -> Option<Outcome> {
        let visitor = self.visitors.get_mut(&id)?;
        match visitor.hear(id) {
            Ok(Some(Outcome::Confirmed(_))) => {
                self.release(id, bell);
                Some(Outcome::Confirmed(id))
            }
            Ok(outcome) => outcome,
            Err(error) => {
                let client = visitor.address;
                after_locks(move || tracing::debug!(%client, "dropped: {error}"));
                Some(self.turn_away(id, "the listener could not read this client's greeting", bell))
            }
        }
    }

    /// Sends a visitor its acceptance, and starts to wait for its confirmation.
    pub(super) fn welcome(&mut self, id: PeerId, greeting: &[u8]) -> Result<(), ConnectError> {
        let visitor = self.visitors.get_mut(&id).ok_or(ConnectError::Closed)?;
        visitor.stage = Stage::Confirming;
        // Nothing was sent before, so the socket has room.
        (&*visitor.stream).write_all(&[greeting, &[READY]].concat()).map_err(ConnectError::from_socket)
    }

    pub(super) fn turn_away(&mut self, id: PeerId, reason: &str, bell: &Bell) -> Outcome {
        if let Some(visitor) = self.visitors.get_mut(&id).filter(|it| !matches!(it.stage, Stage::Confirming))
        {
            // One that has gone needs no reason.
            _ = (&*visitor.stream).write_all(&rejection(reason));
        }
        self.release(id, bell);
        Outcome::Gone(id)
    }

    /// Gives up a visitor's socket, if it still has one.
    pub(super) fn release(&mut self, id: PeerId, bell: &Bell) -> Option<CloseOnFork<TcpStream>> {
        self.visitors.remove(&id).map(|visitor| visitor.stream).inspect(|stream| bell.forget(&**stream))
    }

    /// Stops listening, and turns away all who have not been accepted.
    pub(super) fn close(mut self, bell: &Bell) -> Vec<Outcome> {
        bell.forget(&*self.socket);
        let ids: Vec<_> = self.visitors.keys().copied().collect();
        let mut last_word = |id| match self.hear(id, bell) {
            Some(confirmed @ Outcome::Confirmed(_)) => confirmed,
            _ => self.turn_away(id, "the listener has closed", bell),
        };
        ids.into_iter().map(&mut last_word).collect()
    }
}

impl Visitor {
    /// Reads what has come. It is an error to speak out of turn.
    fn hear(&mut self, id: PeerId) -> Result<Option<Outcome>> {
        let address = self.address;
        let failed = |cause: ConnectError| cause.with(address);
        let read = |room: &mut [u8]| match (&*self.stream).read(room) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            result => result.map(Some).map_err(|error| failed(ConnectError::from_socket(error))),
        };
        let Stage::Greeting(reader) = &mut self.stage else {
            let mut byte = [0];
            return match (read(&mut byte)?, byte, &self.stage) {
                (None, ..) => Ok(None),
                (Some(0), ..) => Err(failed(ConnectError::Closed)),
                (_, [READY], Stage::Confirming) => Ok(Some(Outcome::Confirmed(id))),
                _ => Err(failed(ConnectError::Nonsense)),
            };
        };
        while let Some(room) = reader.room().map_err(failed)? {
            let Some(count) = read(room)? else { return Ok(None) };
            reader.advance(count).map_err(failed)?;
        }
        let (endpoint, private) = std::mem::take(reader).finish()?;
        self.stage = Stage::Deciding;
        Ok(Some(Outcome::Applied(Applicant { id, address, endpoint, private })))
    }
}
