//! The exchange of endpoints over TCP. Both sides do the same:
//!
//! 1. Send a greeting: `BVRB`, a version byte, the private data's length (16 bits), the endpoint, the private data.
//! 2. Read the peer's greeting, and connect the queue pair.
//! 3. Send `R`, and read the peer's. Only then can either side post, so no packet meets an unready queue pair.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::verbs::within;
use crate::{Endpoint, Error, QueuePair, Result};

/// The most private data that a side can send. Both send before they read, so it must fit a socket's buffers.
pub const MAX_PRIVATE_DATA: usize = 4096;

const MAGIC: [u8; 4] = *b"BVRB";
const VERSION: u8 = 1;
const READY: u8 = b'R';

/// Why no connection was made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The socket failed.
    #[error("{0}")]
    Io(io::Error),
    /// The deadline passed.
    #[error("no answer within {0:?}")]
    TimedOut(Duration),
    /// The peer hung up part of the way through.
    #[error("it hung up during the address exchange; its own error says why")]
    Closed,
    /// The peer speaks another version of the exchange.
    #[error("it speaks version {0} of the address exchange, and this side version {VERSION}")]
    Version(u8),
    /// What the peer sent is no address exchange.
    #[error("what it sent is not a bareverbs address exchange; check the address and port")]
    Nonsense,
}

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
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => ConnectError::Closed,
            _ => ConnectError::Io(error),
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

    /// Repeats `step`, which is given the bytes done so far and the time left, until it has moved `len` bytes.
    fn transfer(
        &self,
        len: usize,
        mut step: impl FnMut(usize, Duration) -> io::Result<usize>,
    ) -> Result<(), ConnectError> {
        let mut done = 0;
        while done < len {
            match step(done, self.deadline.left()?) {
                Ok(0) => return Err(ConnectError::Closed),
                Ok(moved) => done += moved,
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                Err(error) => return Err(self.deadline.explain(error)),
            }
        }
        Ok(())
    }

    fn write(&self, bytes: &[u8]) -> Result<(), ConnectError> {
        let mut stream = self.stream;
        self.transfer(bytes.len(), |done, left| {
            stream.set_write_timeout(Some(left)).and_then(|()| stream.write(&bytes[done..]))
        })
    }

    fn fill(&self, bytes: &mut [u8]) -> Result<(), ConnectError> {
        let mut stream = self.stream;
        self.transfer(bytes.len(), |done, left| {
            stream.set_read_timeout(Some(left)).and_then(|()| stream.read(&mut bytes[done..]))
        })
    }

    fn read<const N: usize>(&self) -> Result<[u8; N], ConnectError> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// Returns the peer's endpoint, still unchecked, and its private data.
    fn greet(
        &self,
        own: &Endpoint,
        private: &[u8],
    ) -> Result<([u8; Endpoint::BYTES], Vec<u8>), ConnectError> {
        self.write(
            &[&MAGIC, &[VERSION][..], &(private.len() as u16).to_be_bytes(), &own.to_bytes(), private]
                .concat(),
        )?;
        if self.read()? != MAGIC {
            return Err(ConnectError::Nonsense);
        }
        let [version] = self.read()?;
        if version != VERSION {
            return Err(ConnectError::Version(version));
        }
        let len = usize::from(u16::from_be_bytes(self.read()?));
        if len > MAX_PRIVATE_DATA {
            return Err(ConnectError::Nonsense);
        }
        let (endpoint, mut private) = (self.read()?, vec![0; len]);
        self.fill(&mut private)?;
        Ok((endpoint, private))
    }

    fn confirm(&self) -> Result<(), ConnectError> {
        self.write(&[READY])?;
        if self.read()? == [READY] { Ok(()) } else { Err(ConnectError::Nonsense) }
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
        within("private data length", private.len(), MAX_PRIVATE_DATA)?;
        let peer = stream.peer_addr().map_or_else(|_| "the peer".to_owned(), |address| address.to_string());
        let failed = |cause| Error::Connect { peer: peer.clone(), cause };
        let exchange = Exchange::new(stream, deadline).map_err(|error| failed(ConnectError::Io(error)))?;
        let (endpoint, private) = exchange.greet(&self.endpoint(), private).map_err(failed)?;
        self.connect(&Endpoint::from_bytes(&endpoint)?)?;
        exchange.confirm().map_err(failed).map(|()| private)
    }
}
