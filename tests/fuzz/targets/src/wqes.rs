//! Send and receive WQEs, doorbells and their records: damaged before they are posted, and while they are in flight.

use hwmodel::{PAGE_SIZE, uar};

use crate::Reached;
use crate::card::{CQ_RECORD, Card, RECORD_BYTES, RECORDS, RINGS, SHARED};
use crate::input::Input;
use crate::memory::LeakDetector;
use crate::work::Quality;

pub fn run(input: &mut Input) -> Reached {
    let (leaks, mut card) = (LeakDetector::new(input), Card::facing_mirror(input));
    while let Some(step) = input.step(18) {
        let queue = input.below(SHARED);
        match step {
            0..3 => card.post(input, Quality::Sound),
            3..6 => card.post(input, Quality::Damaged),
            6 => card.post_receive(input, queue, Quality::Damaged),
            7 => {
                let ring = input.below(SHARED + 1);
                let block = RINGS + ring * PAGE_SIZE + input.below(48) * 64;
                card.distrust(ring);
                card.scribble(input, block, 64);
            }
            8 => card.scribble(input, RECORDS, CQ_RECORD + RECORD_BYTES - RECORDS),
            9 => {
                let register = input.pick(&[uar::SEND_DOORBELL, uar::CQ_DOORBELL]);
                let id = input.pick(&card.ids) << input.pick(&[8, 0]);
                card.ring(register, [input.any(), id.to_be_bytes()].as_flattened());
            }
            10 => card.reflections().iter().for_each(|lost| leaks.check(lost)),
            11 => card.wait(),
            12 => card.reconnect(queue),
            13 => card.resize(input),
            14 => card.post(input, Quality::Sound),
            _ => card.converse(|frame| leaks.check(frame)),
        }
    }
    card.converse(|frame| leaks.check(frame));
    card.check_guards();
    card.reached
}
