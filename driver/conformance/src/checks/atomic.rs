//! Fetch-and-add and compare-and-swap.

use bareverbs::{Access, Buffer, Operation, Request, Status};

use crate::memory::Target;
use crate::rig::End;
use crate::verdict::{Checked, for_each, present, same, skip_unless};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("fetch and add", fetch_add),
    Check("compare and swap", compare_swap),
    Check("two queue pairs add to one word", contention),
];

pub fn supported(rig: &Rig) -> Checked {
    skip_unless(rig.near.device().info().atomics, "the device has no atomics")
}

fn word(rig: &Rig, value: u64) -> Checked<Target> {
    supported(rig)?;
    let mut target = Target::new(&rig.far, 8, Access::ATOMIC)?;
    target.region.write(Target::GUARD, &value.to_ne_bytes())?;
    target.expected().copy_from_slice(&value.to_ne_bytes());
    Ok(target)
}

/// Runs an atomic, which must fetch the word and leave `after` in it.
#[track_caller]
fn apply(
    near: &mut End,
    target: &mut Target,
    request: Request<Buffer>,
    operation: Operation,
    after: u64,
) -> Checked {
    let before = target.expected().first_chunk().copied().map(u64::from_ne_bytes);
    let done = near.complete(request)?;
    same("the completion", (done.operation(), done.fetched()), (operation, before))?;
    target.expected().copy_from_slice(&after.to_ne_bytes());
    target.verify()
}

fn fetch_add(rig: &Rig) -> Checked {
    let mut value = 0x0102_0304_0506_07ff_u64;
    let (mut target, (mut near, _far)) = (word(rig, value)?, rig.pair()?);
    // Carries cross a byte, the two halves, and the top of the word.
    for_each("addend", [1, 0, 0xffff_ffff, u64::MAX, 0xff00 << 48], |addend| {
        value = value.wrapping_add(addend);
        let request = Request::fetch_add(rig.near.buffer(8)?, target.remote(), addend);
        apply(&mut near, &mut target, request, Operation::FetchAdd, value)
    })
}

fn compare_swap(rig: &Rig) -> Checked {
    let (old, new) = (0x1122_3344_5566_7788_u64, 0x99aa_bbcc_ddee_ff00);
    let (mut target, (mut near, _far)) = (word(rig, old)?, rig.pair()?);
    let cases = [(old ^ 1, old), (old ^ 1 << 63, old), (old.swap_bytes(), old), (old, new)];
    for_each("comparand and outcome", cases, |(expected, after)| {
        let request = Request::compare_swap(rig.near.buffer(8)?, target.remote(), expected, new);
        apply(&mut near, &mut target, request, Operation::CompareSwap, after)
    })
}

fn contention(rig: &Rig) -> Checked {
    const EACH: usize = 100;
    let mut target = word(rig, 0)?;
    let mut pairs = [rig.pair()?, rig.pair()?];
    for (turn, buffer) in rig.near.buffers(2 * EACH, 8)?.into_iter().enumerate() {
        pairs[turn % 2].0.qp.post(Request::fetch_add(buffer, target.remote(), 1))?;
    }
    let fetch =
        |turn: usize| present("the fetched value", pairs[turn % 2].0.sent(Status::Success)?.fetched());
    let mut fetched = (0..2 * EACH).map(fetch).collect::<Checked<Vec<_>>>()?;
    fetched.sort_unstable();
    same("the fetched values", fetched, (0..2 * EACH as u64).collect())?;
    target.expected().copy_from_slice(&(2 * EACH as u64).to_ne_bytes());
    target.verify()
}
