//! Sorts the frames that arrive.

use hwmodel::roce::EthernetHeader;

use super::Vport;
use crate::port::frame::{RoceFrame, header};
use crate::port::probe::Probe;

pub(in crate::device) enum Class<'a> {
    Roce(RoceFrame<'a>),
    Probe(Probe),
    BadIcrc,
    /// RoCE for another port, or for one that is down.
    Unwanted,
    /// Of a protocol that no engine takes, such as ARP. It is no error.
    Other,
}

impl Vport {
    /// A frame that is `looped` comes from the function itself, and has crossed no cable.
    #[inline(always)]
    pub(in crate::device) fn classify<'a>(&self, frame: &'a [u8], looped: bool) -> Class<'a> {
        let is_ours =
            || self.is_up() && header(frame, 0).is_some_and(|h: EthernetHeader| h.destination() == self.mac);
        match RoceFrame::parse(frame) {
            Some(roce) if roce.has_wrong_icrc() => Class::BadIcrc,
            Some(roce) if looped || is_ours() => Class::Roce(roce),
            Some(_) => Class::Unwanted,
            None => Probe::parse(frame).map_or(Class::Other, Class::Probe),
        }
    }
}
