//! A fabric answers ARP and neighbour discovery among the functions that run inside programs, as a switch with ARP
//! suppression does. So a request reaches only the function that it asks for, and is answered even if that is stopped.

use std::net::IpAddr;

use hwmodel::neighbour::{Frame, Message, Station};
use hwmodel::roce::EthernetHeader;
use hwmodel::{Layout, Mac};

use super::Port;

/// An IP address on a VLAN, which is zero for none.
pub(crate) type VlanAddress = (IpAddr, u16);

/// The answer to a frame, if that is a request for an address whose `holder` is known.
pub(crate) fn answer(frame: &[u8], holder: impl FnOnce(VlanAddress) -> Option<Mac>) -> Option<Frame> {
    let (Message::Request { sender, target }, vlan) = Message::parse(frame)? else { return None };
    let mac = holder((target, vlan)).filter(|&mac| mac != sender.mac)?;
    Message::answer(Station { ip: target, mac }, sender).frame(vlan, 0)
}

/// Sends a frame of either protocol, and returns the fabric's answer, if it has one. The frame waits for no room, or a
/// stopped peer would hold up the requests behind it.
pub(crate) fn send(port: &mut impl Port, frame: &[u8]) -> Option<Frame> {
    let (answer, mut frame) = (port.answer(frame), frame.to_vec());
    if let Some(answer) = &answer {
        // The holder must still hear it. It may want the asker's MAC after the asker has gone.
        let header = *EthernetHeader::from_prefix(&frame)
            .set_destination(EthernetHeader::from_prefix(answer).source());
        frame[..EthernetHeader::SIZE].copy_from_slice(&header.0);
    }
    port.enqueue(&frame);
    answer
}
