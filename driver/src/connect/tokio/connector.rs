//! The async client side of the address exchange.

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, ToSocketAddrs, lookup_host};
use tokio::time::timeout;

use super::Connection;
use super::switchboard::Owner;
use crate::connect::connector::{no_address, unresolved};
use crate::connect::greeting::{READY, Reader, greeting};
use crate::connect::hub::Hub;
use crate::{ConnectError, HubOptions, Pool, ProtectionDomain, Result};

/// Makes [connections](Connection) that share one completion queue and one shared receive queue.
///
/// Clones share them too. Connections outlive it.
#[derive(Clone)]
pub struct Connector(Arc<Owner>);

impl Connector {
    /// Messages land in the buffers of `receives`, as for a [`Listener`](crate::Listener::bind).
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn new(domain: &ProtectionDomain, receives: &Pool, options: &HubOptions) -> Result<Self> {
        Ok(Self(Arc::new(Owner::start(Hub::new(domain, receives, options)?, options, None)?)))
    }

    /// Connects to any kind of listener at a TCP address.
    ///
    /// If this is cancelled, the listener never takes the client for ready, and so has sent it nothing.
    pub async fn connect(&self, address: impl ToSocketAddrs, private_data: &[u8]) -> Result<Connection> {
        let board = &self.0.0;
        let pair = board.lock().hub()?.new_pair()?;
        let own = greeting(&pair.endpoint(), private_data)?;
        let mut tried = None;
        let meet = async {
            let mut failure = no_address();
            for address in lookup_host(address).await.map_err(unresolved)? {
                tried = Some(address);
                match TcpStream::connect(address).await {
                    Ok(stream) => {
                        let met = exchange(stream, &own).await.map_err(|cause| cause.with(address))?;
                        return Ok((address, met));
                    }
                    Err(error) => failure = ConnectError::Io(error).with(address),
                }
            }
            Err(failure)
        };
        let met = timeout(board.options.timeout, meet).await;
        let (address, (mut stream, reader)) = met.map_err(|_| {
            let peer = tried.as_ref().map_or_else(|| "that address".to_owned(), SocketAddr::to_string);
            ConnectError::TimedOut(board.options.timeout).with(peer)
        })??;

        // Nothing is awaited from here on: once the listener may send, the caller has the connection.
        let (endpoint, peer_data) = reader.finish()?;
        let connection = board.open(peer_data, |hub| hub.join(pair, &endpoint))?;
        if let Err(error) = stream.write_all(&[READY]) {
            connection.abort();
            return Err(ConnectError::from_socket(error).with(address));
        }
        Ok(connection)
    }
}

/// Goes as far as the listener's word that it is ready.
async fn exchange(mut stream: TcpStream, own: &[u8]) -> Result<(std::net::TcpStream, Reader), ConnectError> {
    stream.write_all(own).await.map_err(ConnectError::from_socket)?;
    let mut reader = Reader::default();
    while let Some(room) = reader.room()? {
        let count = stream.read(room).await.map_err(ConnectError::from_socket)?;
        reader.advance(count)?;
    }
    if stream.read_u8().await.map_err(ConnectError::from_socket)? != READY {
        return Err(ConnectError::Nonsense);
    }
    Ok((stream.into_std().map_err(ConnectError::Io)?, reader))
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connector({} connections)", self.0.0.lock().lines.len())
    }
}
