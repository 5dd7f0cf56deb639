//! The tables of docs/fidelity.md say what the model does.

use std::collections::BTreeSet;

use hwmodel::caps::{CapType, HcaCap};
use hwmodel::cmd::*;
use hwmodel::{Layout, OpenEnum};

use crate::driver::{Driver, MAILBOXES};

/// Well above the highest opcode that the model has.
const OPCODES: u16 = 0x1000;

/// The names in the first column of a section's table, from the rows that are not marked absent.
fn listed(heading: &str) -> BTreeSet<String> {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/fidelity.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.lines().next() == Some(heading)).expect(heading);
    let rows = section.lines().filter(|line| line.starts_with("| `")).map(|row| {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        assert!(["modelled", "placeholder", "absent"].contains(&cells[2]), "{row}");
        (cells[1], cells[2])
    });
    let present = rows.filter(|&(_, mark)| mark != "absent");
    present.flat_map(|(names, _)| names.split('`').skip(1).step_by(2)).map(str::to_owned).collect()
}

/// A status alone would not do: a known command with a bad modifier gets the same one as an unknown command.
fn explained(driver: &mut Driver, words: &str) -> bool {
    driver.function.take_diagnostics().iter().any(|line| line.to_string().contains(words))
}

#[track_caller]
fn assert_same(listed: &BTreeSet<String>, modelled: &BTreeSet<String>) {
    let (only_listed, unlisted) = (listed - modelled, modelled - listed);
    assert!(listed == modelled, "docs/fidelity.md claims {only_listed:?}, and omits {unlisted:?}");
}

#[test]
fn the_page_lists_exactly_the_commands() {
    let mut driver = Driver::open(1);
    let mut known = |&opcode: &Opcode| {
        driver.submit(&CommandIn::new().set_opcode(opcode).0, |entry| entry);
        let unknown = explained(&mut driver, "has no such command");
        if opcode == Opcode::TEARDOWN_HCA {
            driver = Driver::open(1);
        }
        !unknown
    };
    let modelled = (0..OPCODES).map(Opcode).filter(&mut known).map(|opcode| opcode.to_string());
    assert_same(&listed("Commands"), &modelled.collect());
}

#[test]
fn the_page_lists_exactly_the_registers() {
    let mut driver = Driver::open(1);
    let mut known = |&id: &RegisterId| {
        _ = driver.run(AccessRegisterIn::new().set_op_mod(REGISTER_READ).set_register_id(id), &[]);
        !explained(&mut driver, "has no register")
    };
    let named = RegisterId::VALUES.iter().map(|&(_, id)| RegisterId(id as u16));
    assert_same(&listed("Registers"), &named.filter(&mut known).map(|id| id.to_string()).collect());
}

/// The page lists more, which only Ethernet or a physical function has.
#[test]
fn the_page_lists_each_capability_of_an_infiniband_function() {
    let mut driver = Driver::open(1);
    let mut query = *QueryHcaCapIn::new().set_op_mod(CapType::GENERAL.maximum());
    query.0[..2].copy_from_slice(&Opcode::QUERY_HCA_CAP.0.to_be_bytes());
    driver.submit(&query.0, |entry| entry.set_output_length((QueryHcaCapOut::SIZE + HcaCap::SIZE) as u32));
    let page = driver.bytes(MAILBOXES[1], HcaCap::SIZE);
    let is_set = |bit: usize| page[bit / 8] & 0x80 >> (bit % 8) != 0;
    let set = HcaCap::FIELDS.iter().filter(|field| (field.offset..field.offset + field.width).any(is_set));
    let offered: BTreeSet<_> = set.map(|field| field.name.to_owned()).collect();
    assert!(offered.contains("rc"), "{offered:?}");
    assert_same(&(&listed("Capabilities") & &offered), &offered);
}
