//! RoCE v2 on the wire: Ethernet, IP and UDP, then InfiniBand's transport headers, the payload padded to four
//! bytes, and the invariant CRC.

mod network;
mod transport;

pub use network::*;
pub use transport::*;
