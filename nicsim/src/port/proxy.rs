//! A fabric answers ARP and neighbour discovery among the functions that run inside programs, as a switch with ARP
//! suppression does. So a request wakes nobody, and is answered even for a process that is stopped.

use std::net::IpAddr;

use hwmodel::Mac;
use hwmodel::neighbour::{Frame, Message, Station};

/// An IP address on a VLAN, which is zero for none.
pub(crate) type VlanAddress = (IpAddr, u16);

/// The answer to a frame, if that is a request for an address whose `holder` is known.
pub(crate) fn answer(frame: &[u8], holder: impl FnOnce(VlanAddress) -> Option<Mac>) -> Option<Frame> {
    let (Message::Request { sender, target }, vlan) = Message::parse(frame)? else { return None };
    let mac = holder((target, vlan)).filter(|&mac| mac != sender.mac)?;
    Message::answer(Station { ip: target, mac }, sender).frame(vlan, 0)
}
