//! What carries whole Ethernet frames out of a fabric: a datagram socket or a TAP interface. No call waits.

use std::fs::File;
use std::io::ErrorKind::AddrInUse;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{PathBuf, absolute};

use rustix::net::{SocketType, sockopt};

use super::options::{Listen, each_port};
use crate::error::Error;
use crate::sys::socket_file::SocketFile;

/// The kernel may grant less.
const SOCKET_BUFFER: usize = 4 << 20;

/// Peers are known by their place in its list. All that lies behind a TAP interface is peer 0.
pub(super) enum Medium {
    Udp(UdpSocket, Vec<SocketAddr>),
    Unix { socket: UnixDatagram, peers: Vec<PathBuf>, _file: SocketFile },
    Tap(File),
}

impl Medium {
    pub(super) fn open(listen: &Listen, peers: &[&str]) -> Result<Self, Error> {
        let medium = match listen {
            Listen::Udp(address) => {
                let socket = bind_first_free(address)?;
                let resolve = |peer: &&str| {
                    resolve(&socket, peer).map_err(Error::system(format!("use peer={peer} as ADDRESS:PORT")))
                };
                let peers = peers.iter().map(resolve).collect::<Result<_, _>>()?;
                Self::Udp(socket, peers)
            }
            Listen::Unix(path) => {
                // Peers know a sender by the path that it bound, which must not depend on its folder.
                let open = || {
                    let (socket, _file) = SocketFile::bind(&absolute(path)?, SocketType::DGRAM)?;
                    let peers = peers.iter().map(absolute).collect::<io::Result<_>>()?;
                    Ok(Self::Unix { socket: socket.into(), peers, _file })
                };
                open().map_err(Error::system(format!("listen on unix={}", path.display())))?
            }
            Listen::Tap(name) => {
                let action = format!(
                    "attach to tap={name} (root makes one with `ip tuntap add {name} mode tap user USER`)"
                );
                return attach(name).map(Self::Tap).map_err(Error::system(action));
            }
        };
        sockopt::set_socket_recv_buffer_size(&medium, SOCKET_BUFFER)
            .and_then(|()| sockopt::set_socket_send_buffer_size(&medium, SOCKET_BUFFER))
            .and_then(|()| rustix::io::ioctl_fionbio(&medium, true))
            .map_err(|errno| Error::system("set up the link's socket")(errno.into()))?;
        Ok(medium)
    }

    pub(super) fn send(&self, peer: usize, frame: &[u8]) -> io::Result<usize> {
        match self {
            Self::Udp(socket, peers) => socket.send_to(frame, peers[peer]),
            Self::Unix { socket, peers, .. } => socket.send_to(frame, &peers[peer]),
            Self::Tap(device) => (&*device).write(frame),
        }
    }

    /// The frame's length, and which peer sent it, if any did.
    pub(super) fn receive(&self, frame: &mut [u8]) -> io::Result<(usize, Option<usize>)> {
        match self {
            Self::Udp(socket, peers) => {
                socket.recv_from(frame).map(|(len, from)| (len, peers.iter().position(|&peer| peer == from)))
            }
            Self::Unix { socket, peers, .. } => socket.recv_from(frame).map(|(len, from)| {
                let from = from.as_pathname().and_then(|path| absolute(path).ok());
                (len, peers.iter().position(|peer| Some(peer) == from.as_ref()))
            }),
            Self::Tap(device) => (&*device).read(frame).map(|len| (len, Some(0))),
        }
    }
}

impl AsFd for Medium {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Udp(socket, _) => socket.as_fd(),
            Self::Unix { socket, .. } => socket.as_fd(),
            Self::Tap(device) => device.as_fd(),
        }
    }
}

fn bind_first_free(address: &str) -> Result<UdpSocket, Error> {
    let is_taken = |bound: &io::Result<_>| bound.as_ref().is_err_and(|error| error.kind() == AddrInUse);
    let bound = each_port("udp", address)?.iter().map(UdpSocket::bind).find(|bound| !is_taken(bound));
    let remedy =
        "in use; each function needs a port of its own, and takes a free one of udp=ADDRESS:FIRST-LAST";
    let bound = bound.unwrap_or_else(|| Err(io::Error::new(AddrInUse, remedy)));
    bound.map_err(Error::system(format!("listen on udp={address}")))
}

fn resolve(socket: &UdpSocket, peer: &str) -> io::Result<SocketAddr> {
    let ipv4 = socket.local_addr()?.is_ipv4();
    let usable =
        |found: &SocketAddr| found.is_ipv4() == ipv4 && !found.ip().is_unspecified() && found.port() != 0;
    let found = peer.to_socket_addrs()?.find(usable);
    found.ok_or_else(|| io::Error::other("it must name one host and port, in the IP version of udp="))
}

#[allow(unsafe_code, reason = "a system call")]
fn attach(name: &str) -> io::Result<File> {
    let device =
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // SAFETY: it is plain data, for which zeroes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte as _);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
    // SAFETY: the kernel reads and writes one `ifreq`.
    if unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(device)
}
