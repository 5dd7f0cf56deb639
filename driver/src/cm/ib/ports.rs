//! Port spaces, and the TCP port that stands for each of their ports on the host.
//!
//! It is not the port of the same number, which the program may want for TCP as well.

use std::net::SocketAddr;

use crate::error::{Error, Result};

const VARIABLE: &str = "BAREVERBS_CM_PORT_SHIFT";
/// It is even because Linux gives odd ports to those who ask for a free one, and even ports to outgoing connections.
/// So a port that was found free is not moved among those connections.
const DEFAULT_SHIFT: u16 = 3142;
/// Those below need privileges.
const FIRST: i32 = 1024;
const COUNT: i32 = 65536 - FIRST;
/// `RDMA_PS_TCP`, `RDMA_PS_UDP`, `RDMA_PS_IB` and `RDMA_PS_IPOIB`.
const SPACES: [u16; 4] = [0x106, 0x111, 0x13f, 0x2];

/// One of rdma_cm's sets of ports.
#[derive(Clone, Copy)]
pub struct PortSpace {
    pub(super) code: u16,
    shift: i32,
}

fn rotate(mut address: SocketAddr, by: i32) -> SocketAddr {
    if address.port() != 0 {
        address.set_port((FIRST + (i32::from(address.port()) + by - FIRST).rem_euclid(COUNT)) as u16);
    }
    address
}

impl PortSpace {
    /// The one that librdmacm calls `code`, if there is one.
    pub fn new(code: u16) -> Result<Option<Self>> {
        let shift = std::env::var_os(VARIABLE).map_or(Ok(DEFAULT_SHIFT), |text| {
            let wrong = || Error::invalid(VARIABLE, format!("{text:?} is not a number from 0 to 65535"));
            text.to_str().and_then(|text| text.parse().ok()).ok_or_else(wrong)
        })?;
        let place = SPACES.iter().position(|&known| known == code);
        Ok(place.map(|place| Self { code, shift: i32::from(shift) * (place as i32 + 1) }))
    }

    /// The one for connections, which nearly every program uses.
    pub(crate) fn usual() -> Result<Self> {
        Self::new(SPACES[0]).map(|space| space.expect("it is listed"))
    }

    pub(super) fn tcp_address(self, address: SocketAddr) -> SocketAddr {
        rotate(address, self.shift)
    }

    pub(super) fn rdma_address(self, tcp: SocketAddr) -> SocketAddr {
        rotate(tcp, -self.shift)
    }
}

#[test]
fn every_port_has_another_that_needs_no_privilege() {
    let at = |port| SocketAddr::from(([0; 4], port));
    for place in 1..=SPACES.len() as i32 {
        let space = PortSpace { code: 0, shift: i32::from(DEFAULT_SHIFT) * place };
        assert_eq!(space.tcp_address(at(0)), at(0));
        for port in 1..=u16::MAX {
            let tcp = space.tcp_address(at(port)).port();
            assert!(tcp >= 1024 && tcp != port && tcp % 2 == port % 2, "{port} gives {tcp}");
            assert!(port < 1024 || space.rdma_address(at(tcp)) == at(port), "{port} does not come back");
        }
    }
}
