//! Frames from a peer: lost, repeated, out of order, damaged, of any length, or made up.

use hwmodel::Layout;
use hwmodel::roce::{Bth, ICRC_BYTES, Ipv4Header, UdpHeader};

use crate::Reached;
use crate::card::{Card, SHARED};
use crate::input::Input;
use crate::memory::LeakDetector;
use crate::mirror::ip_header;
use crate::work::Quality;

/// Changes a sound frame's length, and its headers to agree.
fn resize(frame: &mut Vec<u8>, input: &mut Input) {
    let (ip, udp) = ip_header(frame);
    let body = input.pick(&[0, 4, 12, 16, 28, 256, 260, 272, 4096]) + input.below(4);
    frame.resize(udp + UdpHeader::SIZE + Bth::SIZE + body, 0);
    let udp_len = frame.len() - udp + ICRC_BYTES;
    let ip_len =
        if udp - ip == Ipv4Header::SIZE { (ip + 2, udp_len + Ipv4Header::SIZE) } else { (ip + 4, udp_len) };
    for (at, len) in [ip_len, (udp + 4, udp_len)] {
        frame[at..at + 2].copy_from_slice(&(len as u16).to_be_bytes());
    }
}

pub fn spoil(frame: &mut Vec<u8>, input: &mut Input) {
    let transport = ip_header(frame).1 + UdpHeader::SIZE;
    if input.one_in(3) {
        resize(frame, input);
    }
    let headers_end = frame.len().min(transport + 40);
    match input.below(5) {
        0 => input.damage(&mut frame[transport..headers_end]),
        1 => input.damage(&mut frame[transport + Bth::SIZE..headers_end]),
        2 => frame[transport] = frame[transport] & 0xe0 | input.below(32) as u8,
        3 => input.damage(&mut frame[..transport]),
        _ => frame.truncate(input.below(frame.len())),
    }
}

pub fn run(input: &mut Input) -> Reached {
    let (leaks, mut card) = (LeakDetector::new(input), Card::facing_mirror(input));
    // Frames on their way, and frames that have arrived and may do so again.
    let (mut flying, mut landed) = (Vec::new(), Vec::<Vec<u8>>::new());
    while let Some(step) = input.step(16) {
        match step {
            0..4 => card.post(input, Quality::Sound),
            4..8 => {
                for frame in flying.drain(..flying.len().min(1 + input.below(8))) {
                    card.bus.receive(Vec::as_slice(&frame));
                    landed.push(frame);
                }
            }
            8..11 if !flying.is_empty() => {
                let mut frame = flying.remove(0);
                landed.push(frame.clone());
                spoil(&mut frame, input);
                card.bus.receive(&frame);
            }
            11 if !flying.is_empty() => landed.push(flying.remove(input.below(flying.len()))),
            8..13 if !landed.is_empty() => {
                let mut frame = input.pick(&landed);
                if input.any() {
                    spoil(&mut frame, input);
                }
                card.bus.receive(&frame);
            }
            13 => card.wait(),
            14 => card.reconnect(input.below(SHARED)),
            _ => card.bus.receive(input.bytes(100)),
        }
        flying.extend(card.reflections().into_iter().inspect(|frame| leaks.check(frame)));
    }
    card.check_guards();
    card.reached
}
