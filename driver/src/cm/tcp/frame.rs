//! The units on the stream. There are three:
//!
//! - An endpoint frame: `BVRB`, a version byte, the payload's length (16 bits), the endpoint and the payload.
//! - A rejection frame: `BVRN`, the version, the text's length and the text.
//! - The byte `R`, which says that the sender is ready.

use std::io::{self, ErrorKind, Read};

use crate::cm::endpoint::Endpoint;
use crate::cm::message::MAX_PRIVATE_DATA;
use crate::error::{ConnectError, EXCHANGE_VERSION};

pub(super) const READY: u8 = b'R';

const ENDPOINT: [u8; 4] = *b"BVRB";
const REJECTION: [u8; 4] = *b"BVRN";
const HEADER_BYTES: usize = 7;

fn frame(magic: [u8; 4], fixed: &[u8], tail: &[u8]) -> Vec<u8> {
    [&magic, &[EXCHANGE_VERSION][..], &(tail.len() as u16).to_be_bytes(), fixed, tail].concat()
}

pub(super) fn endpoint(own: &Endpoint, payload: &[u8]) -> Vec<u8> {
    frame(ENDPOINT, &own.to_bytes(), payload)
}

pub(super) fn rejection(text: &[u8]) -> Vec<u8> {
    frame(REJECTION, &[], text)
}

/// Makes `None` of a read or a write that would block, and an error of the stream's end.
pub(super) fn transferred(count: io::Result<usize>) -> Result<Option<usize>, ConnectError> {
    use ErrorKind::*;
    match count {
        Ok(0) => Err(ConnectError::Closed),
        Ok(count) => Ok(Some(count)),
        Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => Ok(None),
        Err(error) => Err(ConnectError::from_socket(error)),
    }
}

/// Whether the byte `R` has come.
pub(super) fn read_ready(stream: &mut impl Read) -> Result<bool, ConnectError> {
    let mut byte = [0];
    match transferred(stream.read(&mut byte))? {
        Some(_) if byte != [READY] => Err(ConnectError::Nonsense),
        count => Ok(count.is_some()),
    }
}

/// An endpoint frame that is arriving in pieces. It reads no byte past the frame's end.
#[derive(Default)]
pub(super) struct Reader {
    bytes: Vec<u8>,
    filled: usize,
}

impl Reader {
    /// Whether the frame is whole. A rejection frame is an error.
    pub(super) fn fill(&mut self, stream: &mut impl Read) -> Result<bool, ConnectError> {
        loop {
            self.bytes.resize(self.expected_len()?, 0);
            if self.filled == self.bytes.len() {
                return Ok(true);
            }
            let Some(count) = transferred(stream.read(&mut self.bytes[self.filled..]))? else {
                return Ok(false);
            };
            self.filled += count;
        }
    }

    /// Nonsense is refused at its first wrong byte.
    fn expected_len(&self) -> Result<usize, ConnectError> {
        let read = &self.bytes[..self.filled];
        let magic = &read[..read.len().min(ENDPOINT.len())];
        if !ENDPOINT.starts_with(magic) && magic != REJECTION {
            return Err(ConnectError::Nonsense);
        }
        let tail = match read[magic.len()..] {
            [version, ..] if version != EXCHANGE_VERSION => return Err(ConnectError::Version(version)),
            [_, high, low, ..] => usize::from(u16::from_be_bytes([high, low])),
            _ => return Ok(HEADER_BYTES),
        };
        match tail {
            _ if tail > MAX_PRIVATE_DATA => Err(ConnectError::Nonsense),
            _ if magic == ENDPOINT => Ok(HEADER_BYTES + Endpoint::BYTES + tail),
            _ if read.len() < HEADER_BYTES + tail => Ok(HEADER_BYTES + tail),
            _ => Err(ConnectError::Rejected(String::from_utf8_lossy(&read[HEADER_BYTES..]).into())),
        }
    }

    /// The endpoint and the payload of a whole frame. The next can then be read.
    pub(super) fn take(&mut self) -> crate::error::Result<(Endpoint, Vec<u8>)> {
        let bytes = std::mem::take(self).bytes;
        let (endpoint, payload) = bytes[HEADER_BYTES..].split_at(Endpoint::BYTES);
        Ok((Endpoint::from_bytes(endpoint)?, payload.to_vec()))
    }
}

#[cfg(test)]
mod tests {
    use quickcheck::{Gen, QuickCheck};

    use super::*;
    use crate::cm::message::Reject;

    /// How many of `bytes` make a frame, when they come `piece` at a time.
    fn read(bytes: &[u8], piece: usize) -> Result<usize, String> {
        struct Pieces<'a>(&'a [u8], usize);
        impl Read for Pieces<'_> {
            fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
                (&mut self.0).take(self.1 as u64).read(room)
            }
        }
        let mut rest = Pieces(bytes, piece);
        assert!(Reader::default().fill(&mut rest).map_err(|error| error.to_string())?);
        Ok(bytes.len() - rest.0.len())
    }

    #[test]
    fn the_size_of_the_pieces_makes_no_difference() {
        fn holds(rejected: bool, tail: Vec<u8>, damage: Option<(u8, u8)>, piece: u8) -> bool {
            let mut bytes = if rejected { rejection(&tail) } else { frame(ENDPOINT, &[0; 42], &tail) };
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
        let error =
            read(&rejection(&Reject::text(&"€".repeat(2000), MAX_PRIVATE_DATA).private), 100).unwrap_err();
        assert_eq!(error, format!("it rejected the connection: {:?}", "€".repeat(MAX_PRIVATE_DATA / 3)));
    }
}
