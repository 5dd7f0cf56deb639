//! An id's TCP socket, which never blocks and which a forked child closes.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, RawFd};

use bareverbs::exchange::{CloseOnFork, Reader, Reception};
use bareverbs::{ConnectError, Endpoint};
use socket2::{Domain, SockRef, Type};

/// Why nothing more will be heard.
pub enum Silence {
    /// The peer hung up, or died.
    Closed,
    /// Nobody listens there, or nobody who speaks rdma_cm.
    Refused,
    Failed(io::Error),
}

impl From<io::Error> for Silence {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Closed,
            ErrorKind::ConnectionRefused => Self::Refused,
            _ => Self::Failed(error),
        }
    }
}

impl From<ConnectError> for Silence {
    fn from(error: ConnectError) -> Self {
        if matches!(error, ConnectError::Closed) {
            return Self::Closed;
        }
        tracing::warn!("rdma_cm cannot connect to a peer: {error}");
        Self::Refused
    }
}

#[derive(Clone, Copy, Default)]
pub struct Sharing {
    /// Others that also set it may bind the same address, until one listens.
    pub reuse: bool,
    pub only_v6: Option<bool>,
}

pub struct Socket {
    stream: CloseOnFork<TcpStream>,
    reader: Reader,
}

/// The address from which the kernel would send to `destination`. Asking sends nothing.
pub fn source_for(destination: SocketAddr) -> io::Result<SocketAddr> {
    let probe = socket2::Socket::new(Domain::for_address(destination), Type::DGRAM, None)?;
    probe.connect(&destination.into())?;
    std::net::UdpSocket::from(probe).local_addr()
}

impl Socket {
    pub fn new(stream: CloseOnFork<TcpStream>) -> io::Result<Self> {
        stream.set_nodelay(true).map(|()| Self { stream, reader: Reader::default() })
    }

    /// The kernel lets two sockets that reuse addresses bind the same one. So this reuses only to get past what
    /// earlier connections have left behind, and stops as soon as it has.
    pub fn bind(address: SocketAddr, sharing: Sharing) -> io::Result<Self> {
        let open = || socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
        let socket = Self::new(CloseOnFork::descriptor(|| open().map(TcpStream::from))?)?;
        let raw = socket.raw();
        if let Some(only) = sharing.only_v6.filter(|_| address.is_ipv6()) {
            raw.set_only_v6(only)?;
        }
        let bind = || raw.bind(&address.into());
        bind().or_else(|_| raw.set_reuse_address(true).and_then(|()| bind()))?;
        raw.set_reuse_address(sharing.reuse).map(|()| socket)
    }

    fn raw(&self) -> SockRef<'_> {
        SockRef::from(&*self.stream)
    }

    pub fn local(&self) -> io::Result<SocketAddr> {
        self.stream.local_addr()
    }

    pub fn peer(&self) -> io::Result<SocketAddr> {
        self.stream.peer_addr()
    }

    pub fn listen(&self) -> io::Result<Reception> {
        self.raw().set_reuse_address(true)?;
        self.raw().listen(libc::c_int::MAX)?;
        Reception::new(CloseOnFork::descriptor(|| self.raw().try_clone().map(Into::into))?)
    }

    /// Starts to connect.
    pub fn dial(&self, address: SocketAddr) -> io::Result<()> {
        self.raw().set_reuse_address(true)?;
        match self.raw().connect(&address.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
            outcome => outcome,
        }
    }

    /// All that a side ever says fits the socket's buffer. So this would block only while it is still connecting.
    pub fn send(&self, bytes: &[u8]) -> io::Result<()> {
        let sent = self.raw().send_with_flags(bytes, libc::MSG_NOSIGNAL)?;
        if sent == bytes.len() { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ENOBUFS)) }
    }

    /// The next greeting, if it has all come.
    pub fn receive(&mut self) -> Result<Option<(Endpoint, Vec<u8>)>, Silence> {
        while let Some(room) = self.reader.room()? {
            match (&*self.stream).read(room) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                count => self.reader.advance(count?)?,
            }
        }
        std::mem::take(&mut self.reader).finish().map(Some).map_err(|_| Silence::Refused)
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing would not be enough while a child that is being started holds a copy.
        _ = self.stream.shutdown(Shutdown::Both);
    }
}
