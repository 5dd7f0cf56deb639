//! A shared-memory ring whose other end writes anything anywhere, while a function's frames cross it.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use hwmodel::PAGE_SIZE;
use nicsim::RingEnds;

use crate::Reached;
use crate::card::Card;
use crate::input::Input;
use crate::work::Quality;

const SLOT_BYTES: usize = 128;
const SLOTS: usize = 256;
const LONGEST_FRAME: usize = 4224;

/// The addresses of a mapping of `len` bytes, from a frame in its first slot.
fn mapping(first: &[u8], len: usize) -> Range<usize> {
    let start = first.as_ptr().addr() / PAGE_SIZE * PAGE_SIZE;
    start..start + len
}

#[track_caller]
fn assert_inside(mapping: &Range<usize>, frame: &[u8]) {
    let start = frame.as_ptr().addr();
    assert!(mapping.start <= start && start + frame.len() <= mapping.end, "a frame lies outside its ring");
}

pub fn run(input: &mut Input) -> Reached {
    let mut card = Card::facing_mirror(input);
    let (mut ring, file) = RingEnds::new().unwrap();
    let len = file.metadata().unwrap().len() as usize;
    let (mut producer, mut consumer, mut taken) = (0..0, 0..0, 1);
    ring.send(0, false, |first| producer = mapping(first, len));
    ring.receive(1, |first| consumer = mapping(first, len));
    let scribble =
        |at: usize, bytes: &[u8]| file.write_all_at(&bytes[..bytes.len().min(len - at)], at as u64).unwrap();

    while let Some(step) = input.step(12) {
        match step {
            0..3 => card.post(input, Quality::Sound),
            3..7 => ring.receive(input.pick(&[8, 1, SLOTS]), |frame| {
                assert_inside(&consumer, frame);
                card.bus.receive(frame);
                taken += 1;
            }),
            // A run of tags ahead of the consumer, with places in the bulk area.
            7 => {
                let tag: [u8; 16] = input.any();
                (0..input.pick(&[1, 3, 130]))
                    .for_each(|ahead| scribble((taken + ahead) % SLOTS * SLOT_BYTES, &tag));
            }
            // The consumer's cursor.
            8 => scribble(SLOTS * SLOT_BYTES, &input.any::<[u8; 8]>()),
            9 => {
                let near = input.pick(&[taken % SLOTS * SLOT_BYTES, (SLOTS + 2) * SLOT_BYTES]);
                scribble(near + input.below(256), input.bytes(16));
            }
            // Other traffic, which does the same for the producer. In a burst it may be built outside the ring.
            10 => {
                let (len, in_burst) = (input.below(LONGEST_FRAME + 1), input.any());
                ring.set_window(input.pick(&[u32::MAX, 0, 1 << 16]));
                for _ in 0..input.pick(&[1, 20, 130]) {
                    ring.send(len, in_burst, |room| {
                        if !in_burst {
                            assert_inside(&producer, room);
                        }
                    });
                }
            }
            _ => card.wait(),
        }
        for (index, frame) in card.reflections().into_iter().enumerate() {
            ring.send(frame.len(), index > 0, |room| room.copy_from_slice(&frame));
        }
    }
    card.check_guards();
    card.reached
}
