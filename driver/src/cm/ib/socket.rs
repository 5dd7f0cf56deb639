//! A TCP socket of a [lookup](super::lookup), which never blocks and which a forked child closes.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};

use socket2::{Domain, SockRef, Type};

use crate::sys::CloseOnFork;

/// Who else may bind an address.
#[derive(Clone, Copy, Default)]
pub struct Sharing {
    /// Others that also set it, until one listens.
    pub reuse: bool,
    /// Whether an IPv6 wildcard leaves IPv4 to others. The default is the host's.
    pub only_v6: Option<bool>,
}

pub(super) struct Socket {
    pub(super) stream: CloseOnFork<TcpStream>,
}

/// The address from which the kernel would send to `destination`. Asking sends nothing.
pub fn host_source(mut destination: SocketAddr) -> io::Result<SocketAddr> {
    let probe = socket2::Socket::new(Domain::for_address(destination), Type::DGRAM, None)?;
    destination.set_port(destination.port().max(1));
    probe.connect(&destination.into())?;
    UdpSocket::from(probe).local_addr()
}

impl Socket {
    pub(super) fn new(stream: CloseOnFork<TcpStream>) -> io::Result<Self> {
        stream.set_nodelay(true).map(|()| Self { stream })
    }

    /// One of the family of `address`.
    pub(super) fn unbound(address: SocketAddr) -> io::Result<Self> {
        let open = || socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
        Self::new(CloseOnFork::descriptor(|| open().map(TcpStream::from))?)
    }

    /// Two sockets with `SO_REUSEADDR` can bind one address. So the option is on only for a second try, which gets past
    /// the remains of earlier connections, unless the program asked for it.
    pub(super) fn bind(address: SocketAddr, sharing: Sharing) -> io::Result<Self> {
        let socket = Self::unbound(address)?;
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

    pub(super) fn is_only_v6(&self) -> bool {
        self.raw().only_v6().unwrap_or(false)
    }

    pub(super) fn listen(&self) -> io::Result<CloseOnFork<TcpListener>> {
        self.raw().set_reuse_address(true)?;
        self.raw().listen(libc::c_int::MAX)?;
        CloseOnFork::descriptor(|| self.raw().try_clone().map(Into::into))
    }

    /// Starts to connect.
    pub(super) fn dial(&self, address: SocketAddr) -> io::Result<()> {
        self.raw().set_reuse_address(true)?;
        match self.raw().connect(&address.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
            outcome => outcome,
        }
    }

    /// Tells the other end that this process outlives the socket.
    pub(super) fn announce_close(&self) {
        _ = self.raw().send_with_flags(b".", libc::MSG_NOSIGNAL);
    }

    /// Once the other end has closed: whether it did so unannounced.
    pub(super) fn has_died(&self) -> Option<bool> {
        match (&*self.stream).read(&mut [0]) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => None,
            read => Some(!matches!(read, Ok(1))),
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing would not be enough while a child that is being started holds a copy.
        if self.stream.is_local() {
            _ = self.stream.shutdown(Shutdown::Both);
        }
    }
}
