//! Commands, their mailboxes and the registers, while traffic runs. A command may rightly make a key for any mapped
//! memory, so only the fences guard it.

use hwmodel::cmd::{CommandIn, CreateUmemIn, MTT_READ, MTT_WRITE, Opcode, Umem};
use hwmodel::{Layout, OpenEnum, PAGE_SIZE};
use nicsim::Function;

use crate::Reached;
use crate::card::{Card, SHARED, encode, iova};
use crate::input::Input;
use crate::memory::BYTES;
use crate::work::Quality;

/// Where commands hold the number of an object.
const ID_OFFSET: usize = 8;
/// As much as the card's mailboxes hold.
const LONGEST: usize = 4096;

fn put(command: &mut [u8], at: usize, value: &[u8]) {
    if let Some(field) = command.get_mut(at..at + value.len()) {
        field.copy_from_slice(value);
    }
}

/// A command of any opcode, about an object that may exist.
fn invent(card: &Card<Function>, input: &mut Input) -> Vec<u8> {
    let opcode = Opcode(input.pick(Opcode::VALUES).1 as u16);
    let mut command = CommandIn::new().set_opcode(opcode).set_op_mod(input.below(4) as u16).0.to_vec();
    command.resize(input.pick(&[16, 32, 0x120, LONGEST]), 0);
    if input.any() {
        put(&mut command, ID_OFFSET, &input.pick(&card.ids).to_be_bytes());
    }
    command
}

fn user_memory() -> Vec<u8> {
    let mut command = encode(CreateUmemIn::new().set_umem(*Umem::new().set_num_of_mtt(1)), &[]);
    command.extend((iova(BYTES - PAGE_SIZE).0 | MTT_READ | MTT_WRITE).to_be_bytes());
    command
}

fn spoil(card: &Card<Function>, command: &mut Vec<u8>, input: &mut Input) {
    let word = input.below(command.len() / 4) * 4;
    match input.below(7) {
        0 => input.damage(command),
        1 => input.damage(command.get_mut(word..word + 4).unwrap_or_default()),
        2 => put(command, word, &input.pick(&card.ids).to_be_bytes()),
        3 => put(command, word, &iova(input.pick(&[0, BYTES - PAGE_SIZE, BYTES - 4, BYTES])).0.to_be_bytes()),
        4 => put(command, 0, &(input.pick(Opcode::VALUES).1 as u16).to_be_bytes()),
        5 => put(command, ID_OFFSET, &input.pick(&card.ids).to_be_bytes()),
        _ => command.resize(input.below(LONGEST), 0),
    }
}

fn issue(card: &mut Card<Function>, input: &mut Input) {
    let mut command = match input.below(9) {
        0..4 => input.pick(&card.history),
        4..7 => invent(card, input),
        7 => card.resizing(input).0,
        _ => user_memory(),
    };
    for _ in 0..input.below(4) {
        spoil(card, &mut command, input);
    }
    let (output_len, spoil_delivery) = (input.pick(&[16, 0x110, LONGEST, 8, 0]), input.one_in(8));
    let entry = card.execute(&command, output_len, |bytes| {
        if spoil_delivery && input.any() {
            input.damage(bytes);
        }
    });
    let output = hwmodel::cmd::AllocPdOut::from_prefix(&entry.output_inline());
    card.ids.extend(Some(output.pd()).filter(|&id| id != 0));
}

fn touch_register(card: &mut Card<Function>, input: &mut Input) {
    let doorbells = u64::from(card.uar) * PAGE_SIZE as u64;
    let edge = input.edge();
    let offset =
        input.pick(&[0, 0x1000, doorbells, edge]).wrapping_add(input.below(256) as u64 * input.pick(&[4, 1]));
    match input.below(4) {
        0 => card.bus.bar_write(offset, input.bytes(8)),
        1 => card.bus.config_write(offset, input.bytes(8)),
        2 => card.bus.bar_read(offset, &mut [0; 8]),
        _ => card.bus.config_read(offset, &mut [0; 8]),
    }
}

pub fn run(input: &mut Input) -> Reached {
    let mut card = Card::facing_mirror(input);
    while let Some(step) = input.step(17) {
        match step {
            0..8 => issue(&mut card, input),
            8..11 => card.post(input, Quality::Sound),
            11..13 => card.converse(|_| ()),
            13 => touch_register(&mut card, input),
            14 => card.reconnect(input.below(SHARED)),
            15 => card.resize(input),
            _ => card.wait(),
        }
    }
    card.converse(|_| ());
    card.reached
}
