//! The exchange of [greetings](super::greeting) on a blocking stream.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::ConnectError;
use super::greeting::{READY, Reader, greeting};
use crate::{QueuePair, Result};

/// The time left for the whole of an exchange, however slowly its bytes come.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(super) fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub(super) fn left(&self) -> Result<Duration, ConnectError> {
        let left = self.timeout.saturating_sub(self.start.elapsed());
        if left.is_zero() { Err(ConnectError::TimedOut(self.timeout)) } else { Ok(left) }
    }

    pub(super) fn explain(&self, error: io::Error) -> ConnectError {
        match error.kind() {
            ErrorKind::TimedOut => ConnectError::TimedOut(self.timeout),
            _ => ConnectError::from_socket(error),
        }
    }
}

struct Exchange<'a> {
    stream: &'a TcpStream,
    deadline: Deadline,
    /// The stream's own settings, to put back: read timeout, write timeout and no-delay.
    settings: (Option<Duration>, Option<Duration>, bool),
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let (stream, (read, write, no_delay)) = (self.stream, self.settings);
        // If this fails the socket is broken, and its next use will say so.
        _ = stream
            .set_read_timeout(read)
            .and(stream.set_write_timeout(write))
            .and(stream.set_nodelay(no_delay));
    }
}

impl<'a> Exchange<'a> {
    fn new(stream: &'a TcpStream, deadline: Deadline) -> io::Result<Self> {
        let settings = (stream.read_timeout()?, stream.write_timeout()?, stream.nodelay()?);
        // Otherwise the last byte may wait for a delayed acknowledgement.
        stream.set_nodelay(true)?;
        Ok(Self { stream, deadline, settings })
    }

    /// Repeats `step`, which is given the time left, until it moves some bytes. Returns how many.
    fn transfer(&self, mut step: impl FnMut(Duration) -> io::Result<usize>) -> Result<usize, ConnectError> {
        loop {
            match step(self.deadline.left()?) {
                Ok(0) => return Err(ConnectError::Closed),
                Ok(moved) => return Ok(moved),
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                Err(error) => return Err(self.deadline.explain(error)),
            }
        }
    }

    fn write(&self, mut bytes: &[u8]) -> Result<(), ConnectError> {
        let mut stream = self.stream;
        while !bytes.is_empty() {
            let step = |left| stream.set_write_timeout(Some(left)).and_then(|()| stream.write(bytes));
            bytes = &bytes[self.transfer(step)?..];
        }
        Ok(())
    }

    fn read(&self, room: &mut [u8]) -> Result<usize, ConnectError> {
        let mut stream = self.stream;
        self.transfer(|left| stream.set_read_timeout(Some(left)).and_then(|()| stream.read(room)))
    }

    fn greet(&self, own: &[u8]) -> Result<Reader, ConnectError> {
        self.write(own)?;
        let mut reader = Reader::default();
        while let Some(room) = reader.room()? {
            let count = self.read(room)?;
            reader.advance(count)?;
        }
        Ok(reader)
    }

    fn confirm(&self) -> Result<(), ConnectError> {
        let mut answer = [0];
        self.write(&[READY])?;
        self.read(&mut answer)?;
        if answer == [READY] { Ok(()) } else { Err(ConnectError::Nonsense) }
    }
}

impl<P> QueuePair<P> {
    /// Connects to the queue pair whose owner makes the same call at the other end of `stream`, and returns its
    /// private data. When this returns, both are ready. The stream, which must be blocking, is free for other use.
    ///
    /// After a failure, [reset](Self::reset) the queue pair before trying again.
    pub fn handshake(&mut self, stream: &TcpStream, private: &[u8], timeout: Duration) -> Result<Vec<u8>> {
        self.handshake_until(stream, private, Deadline::after(timeout))
    }

    pub(super) fn handshake_until(
        &mut self,
        stream: &TcpStream,
        private: &[u8],
        deadline: Deadline,
    ) -> Result<Vec<u8>> {
        let own = greeting(&self.endpoint(), private)?;
        let peer = stream.peer_addr().map_or_else(|_| "the peer".to_owned(), |address| address.to_string());
        let failed = |cause: ConnectError| cause.with(&peer);
        let exchange = Exchange::new(stream, deadline).map_err(|error| failed(ConnectError::Io(error)))?;
        let (endpoint, private) = exchange.greet(&own).map_err(failed)?.finish()?;
        self.connect(&endpoint)?;
        exchange.confirm().map_err(failed).map(|()| private)
    }
}
