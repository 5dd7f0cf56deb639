//! The async client side of the address exchange.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::SocketFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::time::timeout;

use super::Connection;
use super::switchboard::{Owner, register};
use crate::connect::connector::{no_address, socket, unresolved};
use crate::connect::greeting::{READY, Reader, greeting};
use crate::connect::hub::Hub;
use crate::sys::CloseOnFork;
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
                match dial(address).await {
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
        let (address, (stream, reader)) = met.map_err(|_| {
            let peer = tried.as_ref().map_or_else(|| "that address".to_owned(), SocketAddr::to_string);
            ConnectError::TimedOut(board.options.timeout).with(peer)
        })??;

        // Nothing is awaited from here on: once the listener may send, the caller has the connection.
        let (endpoint, peer_data) = reader.finish()?;
        let connection = board.open(peer_data, |hub| hub.join(pair, &endpoint))?;
        if let Err(error) = (&*stream).write_all(&[READY]) {
            connection.abort();
            return Err(ConnectError::from_socket(error).with(address));
        }
        Ok(connection)
    }
}

type Stream = CloseOnFork<TcpStream>;

async fn dial(address: SocketAddr) -> io::Result<AsyncFd<Stream>> {
    let stream = socket(address, SocketFlags::NONBLOCK)?;
    match rustix::net::connect(&*stream, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => return Err(error.into()),
    }
    let stream = register(stream, Interest::READABLE | Interest::WRITABLE)?;
    stream.writable().await?.retain_ready();
    stream.get_ref().take_error()?.map_or(Ok(stream), Err)
}

async fn read(stream: &AsyncFd<Stream>, room: &mut [u8]) -> Result<usize, ConnectError> {
    let count = stream.async_io(Interest::READABLE, |stream| (&**stream).read(room)).await;
    count.map_err(ConnectError::from_socket)
}

/// Goes as far as the listener's word that it is ready.
async fn exchange(stream: AsyncFd<Stream>, mut own: &[u8]) -> Result<(Stream, Reader), ConnectError> {
    while !own.is_empty() {
        let count = stream.async_io(Interest::WRITABLE, |stream| (&**stream).write(own)).await;
        own = &own[count.map_err(ConnectError::from_socket)?..];
    }
    let (mut reader, mut answer) = (Reader::default(), [0]);
    while let Some(room) = reader.room()? {
        let count = read(&stream, room).await?;
        reader.advance(count)?;
    }
    match (read(&stream, &mut answer).await?, answer) {
        (0, _) => Err(ConnectError::Closed),
        (_, [READY]) => Ok((stream.into_inner(), reader)),
        _ => Err(ConnectError::Nonsense),
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let connections = self.0.0.lock().lines.len();
        write!(f, "Connector({connections} connections)")
    }
}
