//! Port spaces, and the TCP port that stands for each of their ports.
//!
//! It is not the port of the same number, which the program may want for TCP as well.

use std::ffi::c_int;
use std::sync::LazyLock;

use super::abi::*;
use crate::ffi::guard::{Errno, Result};

const VARIABLE: &str = "BAREVERBS_CM_PORT_SHIFT";
/// It is even because Linux gives odd ports to those who ask for a free one, and even ports to outgoing connections.
/// So a port that was found free is not moved among those connections.
const DEFAULT_SHIFT: u16 = 3142;
/// Those below need privileges.
const FIRST: i32 = 1024;
const COUNT: i32 = 65536 - FIRST;
const SPACES: [c_int; 4] = [RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB];

static SHIFT: LazyLock<Result<u16>> = LazyLock::new(|| {
    let Some(text) = std::env::var_os(VARIABLE) else { return Ok(DEFAULT_SHIFT) };
    text.to_str().and_then(|text| text.parse().ok()).ok_or_else(|| {
        eprintln!("bareverbs: {VARIABLE} is {text:?}, and must be a number from 0 to 65535");
        Errno::INVALID
    })
});

#[derive(Clone, Copy)]
pub struct PortSpace {
    shift: i32,
}

fn rotate(port: u16, by: i32) -> u16 {
    if port == 0 { 0 } else { (FIRST + (i32::from(port) + by - FIRST).rem_euclid(COUNT)) as u16 }
}

impl PortSpace {
    pub fn new(space: c_int) -> Result<Self> {
        let place = SPACES.iter().position(|&known| known == space).ok_or(Errno::INVALID)?;
        SHIFT.map(|shift| Self { shift: i32::from(shift) * (place as i32 + 1) })
    }

    pub fn tcp_port(self, port: u16) -> u16 {
        rotate(port, self.shift)
    }

    pub fn rdma_port(self, tcp_port: u16) -> u16 {
        rotate(tcp_port, -self.shift)
    }
}

#[test]
fn every_port_has_another_that_needs_no_privilege() {
    for place in 1..=SPACES.len() as i32 {
        let space = PortSpace { shift: i32::from(DEFAULT_SHIFT) * place };
        assert_eq!(space.tcp_port(0), 0);
        for port in 1..=u16::MAX {
            let tcp = space.tcp_port(port);
            assert!(tcp >= 1024 && tcp != port && tcp % 2 == port % 2, "{port} gives {tcp}");
            assert!(port < 1024 || space.rdma_port(tcp) == port, "{port} does not come back");
        }
    }
}
