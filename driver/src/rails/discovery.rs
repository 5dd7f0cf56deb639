//! The primary address: a TCP socket that hands a bond's card to whoever connects.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::options::invalid;
use super::protocol::card::{Card, MAX_CARD};
use super::{BondError, Result};

/// All the rails of one bond. With it a peer can connect while the primary address is out of reach.
///
/// It holds for as long as that bond is open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(pub(super) Card);

impl Address {
    /// Asks the bond at a primary address for its rails, for no longer than `timeout`.
    pub fn discover(primary: impl ToSocketAddrs, timeout: Duration) -> Result<Self> {
        let failure =
            |address: &dyn ToString, cause| BondError::Discovery { address: address.to_string(), cause };
        let mut last = failure(&"that name", io::Error::new(ErrorKind::NotFound, "it has no address"));
        let start = Instant::now();
        let left = || timeout.checked_sub(start.elapsed()).ok_or(io::Error::from(ErrorKind::TimedOut));
        for address in primary.to_socket_addrs().map_err(|cause| failure(&"that name", cause))? {
            match ask(address, left) {
                Ok(card) => return Ok(Self(card)),
                Err(cause) => last = failure(&address, cause),
            }
        }
        Err(last)
    }

    /// A versioned form that can travel over any channel.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.write(&mut bytes);
        bytes
    }

    /// The inverse of [`to_bytes`](Self::to_bytes). It trusts nothing in `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Card::parse(bytes).map_or_else(
            || invalid("bond address", "it is damaged, or of another version"),
            |card| Ok(Self(card)),
        )
    }
}

fn ask(address: SocketAddr, left: impl Fn() -> io::Result<Duration>) -> io::Result<Card> {
    let mut stream = TcpStream::connect_timeout(&address, left()?)?;
    let (mut bytes, mut len) = ([0; MAX_CARD], 0);
    loop {
        stream.set_read_timeout(Some(left()?))?;
        match stream.read(&mut bytes[len..]) {
            Ok(0) => {
                return Err(io::Error::other("what it sent is no list of rails; check the address and port"));
            }
            Ok(count) => len += count,
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error),
        }
        if let Some(card) = Card::parse(&bytes[..len]) {
            return Ok(card);
        }
    }
}

/// Answers everyone who is waiting. A card fits any socket's buffer, so this never blocks.
pub(super) fn answer(listener: &TcpListener, card: &Card) {
    while let Ok((mut stream, _)) = listener.accept() {
        // A client that has gone has no use for an error.
        _ = stream.write_all(&Address(card.clone()).to_bytes());
    }
}
