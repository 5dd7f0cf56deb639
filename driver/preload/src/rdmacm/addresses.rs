//! Socket addresses, to and from C.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use socket2::SockAddr;

use crate::ffi::guard::{Errno, Result};

/// # Safety
///
/// `address` is null, or as long as its family says.
pub unsafe fn read(address: *const sockaddr) -> Result<SocketAddr> {
    Errno::INVALID.unless(!address.is_null())?;
    // SAFETY: the caller's contract.
    unsafe {
        match (&raw const (*address).sa_family).read_unaligned().into() {
            libc::AF_INET => {
                let four = address.cast::<sockaddr_in>().read_unaligned();
                Ok((four.sin_addr.s_addr.to_ne_bytes(), u16::from_be(four.sin_port)).into())
            }
            libc::AF_INET6 => {
                let six = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (six.sin6_addr.s6_addr.into(), u16::from_be(six.sin6_port));
                Ok(std::net::SocketAddrV6::new(ip, port, 0, six.sin6_scope_id).into())
            }
            libc::AF_IB => Err(Errno(libc::EAFNOSUPPORT)),
            _ => Err(Errno::INVALID),
        }
    }
}

pub fn storage(address: SocketAddr) -> sockaddr_storage {
    let address = SockAddr::from(address);
    // SAFETY: zeroes are a valid storage, which has room for any address.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        address.as_ptr().cast::<u8>().copy_to((&raw mut storage).cast(), address.len() as usize);
        storage
    }
}

/// The loopback address of the same family.
pub fn localhost(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}
