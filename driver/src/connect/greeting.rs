//! What two sides say over TCP to connect their queue pairs.
//!
//! 1. Each sends a greeting: `BVRB`, a version byte, the private data's length (16 bits), the endpoint and the
//!    private data. A listener reads the client's first, and may send a rejection instead: `BVRN`, the version, the
//!    reason's length and the reason.
//! 2. Each reads the other's greeting, and connects its queue pair.
//! 3. Each sends `R`, and reads the other's. Only then can it post, so no packet meets an unready queue pair.

use std::io::{self, ErrorKind};
use std::time::Duration;

use crate::verbs::within;
use crate::{Endpoint, Error, Result};

/// The most private data that a side can send. Both may send before they read, so it must fit a socket's buffers.
pub const MAX_PRIVATE_DATA: usize = 4096;

pub(super) const READY: u8 = b'R';

const GREETING: [u8; 4] = *b"BVRB";
const REJECTION: [u8; 4] = *b"BVRN";
const VERSION: u8 = 1;
const HEADER_BYTES: usize = 7;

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
    /// The listener turned the client away, for this reason. The text is whatever it chose to send.
    #[error("it rejected the connection: {0:?}")]
    Rejected(String),
    /// The peer speaks another version of the exchange.
    #[error("it speaks version {0} of the address exchange, and this side version {VERSION}")]
    Version(u8),
    /// What the peer sent is no address exchange.
    #[error("what it sent is not a bareverbs address exchange; check the address and port")]
    Nonsense,
}

impl ConnectError {
    pub(super) fn from_socket(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => Self::Closed,
            _ => Self::Io(error),
        }
    }

    pub(super) fn with(self, peer: impl ToString) -> Error {
        Error::Connect { peer: peer.to_string(), cause: self }
    }
}

fn frame(magic: [u8; 4], fixed: &[u8], tail: &[u8]) -> Vec<u8> {
    [&magic, &[VERSION][..], &(tail.len() as u16).to_be_bytes(), fixed, tail].concat()
}

pub(super) fn check_private_data(private: &[u8]) -> Result<()> {
    within("private data length", private.len(), MAX_PRIVATE_DATA)
}

/// The bytes of a greeting.
pub fn greeting(own: &Endpoint, private: &[u8]) -> Result<Vec<u8>> {
    check_private_data(private).map(|()| frame(GREETING, &own.to_bytes(), private))
}

/// A reason that is too long is cut short.
pub fn rejection(reason: &str) -> Vec<u8> {
    frame(REJECTION, &[], &reason.as_bytes()[..reason.floor_char_boundary(MAX_PRIVATE_DATA)])
}

/// A greeting that is arriving in pieces. It asks for no byte past the greeting's end.
#[derive(Default)]
pub struct Reader {
    bytes: Vec<u8>,
    filled: usize,
}

impl Reader {
    /// Where the next bytes go, or `None` once the greeting is whole. Nonsense is refused at its first wrong byte.
    pub fn room(&mut self) -> Result<Option<&mut [u8]>, ConnectError> {
        let read = &self.bytes[..self.filled];
        let magic = &read[..read.len().min(GREETING.len())];
        if !GREETING.starts_with(magic) && magic != REJECTION {
            return Err(ConnectError::Nonsense);
        }
        let tail = match read[magic.len()..] {
            [version, ..] if version != VERSION => return Err(ConnectError::Version(version)),
            [_, high, low, ..] => Some(usize::from(u16::from_be_bytes([high, low]))),
            _ => None,
        };
        let len = match tail {
            None => HEADER_BYTES,
            Some(tail) if tail > MAX_PRIVATE_DATA => return Err(ConnectError::Nonsense),
            Some(tail) if magic == GREETING => HEADER_BYTES + Endpoint::BYTES + tail,
            Some(tail) if read.len() < HEADER_BYTES + tail => HEADER_BYTES + tail,
            Some(_) => {
                return Err(ConnectError::Rejected(String::from_utf8_lossy(&read[HEADER_BYTES..]).into()));
            }
        };
        self.bytes.resize(len, 0);
        Ok(Some(&mut self.bytes[self.filled..]).filter(|room| !room.is_empty()))
    }

    /// Notes that a read put `count` bytes in the room. None means that the peer has hung up.
    pub fn advance(&mut self, count: usize) -> Result<(), ConnectError> {
        self.filled += count;
        if count == 0 { Err(ConnectError::Closed) } else { Ok(()) }
    }

    /// The endpoint and the private data of a whole greeting.
    pub fn finish(self) -> Result<(Endpoint, Vec<u8>)> {
        let (endpoint, private) = self.bytes[HEADER_BYTES..].split_at(Endpoint::BYTES);
        Ok((Endpoint::from_bytes(endpoint)?, private.to_vec()))
    }
}

#[cfg(test)]
mod tests {
    use quickcheck::{Gen, QuickCheck};

    use super::*;

    /// How many of `bytes` make a greeting, when they come `piece` at a time.
    fn read(bytes: &[u8], piece: usize) -> Result<usize, String> {
        let mut reader = Reader::default();
        let mut rest = bytes;
        while let Some(room) = reader.room().map_err(|error| error.to_string())? {
            let count = room.len().min(piece).min(rest.len());
            room[..count].copy_from_slice(rest.split_off(..count).unwrap());
            reader.advance(count).map_err(|error| error.to_string())?;
        }
        Ok(bytes.len() - rest.len())
    }

    #[test]
    fn the_size_of_the_pieces_makes_no_difference() {
        fn holds(rejected: bool, tail: Vec<u8>, damage: Option<(u8, u8)>, piece: u8) -> bool {
            let mut bytes =
                if rejected { frame(REJECTION, &[], &tail) } else { frame(GREETING, &[0; 42], &tail) };
            let len = bytes.len();
            if let Some((place, byte)) = damage {
                bytes[usize::from(place) % HEADER_BYTES] = byte;
            }
            bytes.push(READY);
            let outcome = read(&bytes, usize::from(piece) + 1);
            outcome == read(&bytes, 1) && (damage.is_some() || outcome.ok() == (!rejected).then_some(len))
        }
        let mut check = QuickCheck::new().rng(Gen::from_size_and_seed(64, 1)).tests(2000);
        check.quickcheck(holds as fn(_, _, _, _) -> _);
    }

    #[test]
    fn a_long_reason_is_cut_between_characters() {
        let error = read(&rejection(&"€".repeat(2000)), 100).unwrap_err();
        assert_eq!(error, format!("it rejected the connection: {:?}", "€".repeat(MAX_PRIVATE_DATA / 3)));
    }
}
