//! An id's TCP socket, which never blocks and which a forked child closes.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Instant;

use bareverbs::exchange::{Acceptor, Config, ConnectInfo, Encoding, PendingConnection, Progress};
use bareverbs::sys::{CloseOnFork, Poller};
use socket2::{Domain, SockRef, Type};

#[derive(Clone, Copy, Default)]
pub struct Sharing {
    /// Others that also set it may bind the same address, until one listens.
    pub reuse: bool,
    pub only_v6: Option<bool>,
}

pub struct Socket {
    pub stream: CloseOnFork<TcpStream>,
}

/// Takes in clients until each has sent a request. Those that send nonsense or nothing never show.
pub struct Listener {
    acceptor: Acceptor,
    pub poller: Poller,
}

impl Listener {
    /// Never blocks. Call it whenever the poller is readable.
    pub fn requests(&mut self) -> io::Result<Vec<(PendingConnection, ConnectInfo)>> {
        let (Self { acceptor, poller }, now) = (self, Instant::now());
        let requests = acceptor.serve(poller, now)?.into_iter().filter_map(|progress| match progress {
            Progress::Requested(id, _, request) => Some((acceptor.take(id, poller)?, request)),
            _ => None,
        });
        let requests = requests.collect();
        poller.clear_timer(now);
        acceptor.deadline().into_iter().for_each(|deadline| poller.wake_by(deadline));
        Ok(requests)
    }
}

/// The address from which the kernel would send to `destination`. Asking sends nothing.
pub fn source_for(destination: SocketAddr) -> io::Result<SocketAddr> {
    let probe = socket2::Socket::new(Domain::for_address(destination), Type::DGRAM, None)?;
    probe.connect(&destination.into())?;
    std::net::UdpSocket::from(probe).local_addr()
}

impl Socket {
    pub fn new(stream: CloseOnFork<TcpStream>) -> io::Result<Self> {
        stream.set_nodelay(true).map(|()| Self { stream })
    }

    /// Two sockets with `SO_REUSEADDR` can bind one address. So the option is on only for a second try, which gets past
    /// the remains of earlier connections, unless the program asked for it.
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

    pub fn listen(&self, config: Config, encoding: Encoding) -> io::Result<Listener> {
        self.raw().set_reuse_address(true)?;
        self.raw().listen(libc::c_int::MAX)?;
        let socket = CloseOnFork::descriptor(|| self.raw().try_clone().map(Into::into))?;
        let poller = Poller::with_timer()?;
        let acceptor = Acceptor::new(socket, config, encoding, Acceptor::DEFAULT_CAPACITY, &poller)?;
        Ok(Listener { acceptor, poller })
    }

    /// Starts to connect.
    pub fn dial(&self, address: SocketAddr) -> io::Result<()> {
        self.raw().set_reuse_address(true)?;
        match self.raw().connect(&address.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
            outcome => outcome,
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing would not be enough while a child that is being started holds a copy.
        _ = self.stream.shutdown(Shutdown::Both);
    }
}
