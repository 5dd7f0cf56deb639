//! A symmetric handshake on a blocking stream.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::cm::tcp::Session;
use crate::cm::{Config, ConnectInfo, Event, Failure, Handshake, Mode};
use crate::error::{ConnectError, Result};
use crate::verbs::QueuePair;

/// A stream whose every call ends by the handshake's deadline, however slowly its bytes come.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Option<Instant>,
    /// The stream's own settings, to put back: read timeout, write timeout and no-delay.
    settings: (Option<Duration>, Option<Duration>, bool),
}

/// As a socket's timeout.
pub(super) fn time_left(deadline: Option<Instant>) -> io::Result<Option<Duration>> {
    match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
        Some(Duration::ZERO) => Err(ErrorKind::TimedOut.into()),
        left => Ok(left),
    }
}

pub(super) fn explain(error: io::Error, timeout: Duration) -> ConnectError {
    match error.kind() {
        ErrorKind::TimedOut => ConnectError::TimedOut(timeout),
        _ => ConnectError::from_socket(error),
    }
}

impl<'a> Timed<'a> {
    fn new(stream: &'a TcpStream, deadline: Option<Instant>) -> io::Result<Self> {
        let settings = (stream.read_timeout()?, stream.write_timeout()?, stream.nodelay()?);
        // Otherwise the last byte may wait for a delayed acknowledgement.
        stream.set_nodelay(true)?;
        Ok(Self { stream, deadline, settings })
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(time_left(self.deadline)?)?;
        self.stream.read(room)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(time_left(self.deadline)?)?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Timed<'_> {
    fn drop(&mut self) {
        let (stream, (read, write, no_delay)) = (self.stream, self.settings);
        // If this fails the socket is broken, and its next use will say so.
        _ = stream
            .set_read_timeout(read)
            .and(stream.set_write_timeout(write))
            .and(stream.set_nodelay(no_delay));
    }
}

impl<P> QueuePair<P> {
    /// Connects to the queue pair whose owner makes the same call at the other end of `stream`, and returns its
    /// private data. When this returns, both are ready. The stream, which must be blocking, is free for other use.
    ///
    /// After a failure, [reset](Self::reset) the queue pair before trying again.
    pub fn handshake(&mut self, stream: &TcpStream, private: &[u8], timeout: Duration) -> Result<Vec<u8>> {
        self.handshake_since(Instant::now(), stream, private, timeout)
    }

    pub(super) fn handshake_since(
        &mut self,
        start: Instant,
        stream: &TcpStream,
        private: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>> {
        let (config, request) =
            (Config::new(Mode::Symmetric, timeout), ConnectInfo::new(self.endpoint(), private)?);
        let mut session = Session::new(Handshake::active(config, request, start));
        let peer = stream.peer_addr().map_or_else(|_| "the peer".to_owned(), |address| address.to_string());
        let stream = Timed::new(stream, session.handshake.deadline());
        let (mut stream, mut peer_data) =
            (stream.map_err(|error| ConnectError::Io(error).with(&peer))?, Vec::new());
        loop {
            match session.poll(&mut stream, Instant::now()) {
                Some(Event::Reply(reply)) => {
                    self.connect(&reply.endpoint)?;
                    session.handshake.establish(Instant::now());
                    peer_data = reply.private;
                }
                Some(Event::Established) => return Ok(peer_data),
                Some(Event::Failed(_, Failure::Carrier(ConnectError::Io(error)))) => {
                    return Err(explain(error, timeout).with(peer));
                }
                Some(Event::Failed(_, failure)) => return Err(failure.with(peer)),
                _ => {}
            }
        }
    }
}
