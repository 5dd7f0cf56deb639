//! Unreliable connections: sends and writes, and silence where a reliable one would complain.

use bareverbs::{Access, QpOptions, QpState, Request, Status, Transport::Uc};

use super::protection::{between_neighbours, with_wrong_key};
use super::transfer::{self, IMMEDIATE};
use super::{events, lists, queues, states};
use crate::memory::{Target, filled, pattern};
use crate::rig::{End, eventually};
use crate::verdict::{Checked, refusal};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("send", |rig| transfer::send(rig, Uc, None)),
    Check("send with immediate", |rig| transfer::send(rig, Uc, IMMEDIATE)),
    Check("write", |rig| transfer::write(rig, Uc, None)),
    Check("write with immediate", |rig| transfer::write(rig, Uc, IMMEDIATE)),
    Check("inline data", |rig| queues::inline(rig, Uc)),
    Check("a send gathers and its receive scatters", |rig| lists::send(rig, Uc)),
    Check("a write gathers", |rig| lists::write(rig, Uc)),
    Check("solicited events", |rig| events::solicited(rig, Uc)),
    Check("reads and atomics are refused", no_reads),
    Check("a send with no receive is dropped", no_receive),
    Check("a write with a wrong key, or out of bounds, is dropped", bad_write),
    Check("a receive that is too small", receive_too_small),
    Check("what is posted after failing is flushed", |rig| states::post_after_failing(pair(rig)?.0)),
    Check("a reset queue pair connects again", |rig| states::reconnect(rig, Uc)),
];

fn pair(rig: &Rig) -> Checked<(End, End)> {
    rig.pair_with(&QpOptions::default().transport(Uc))
}

fn no_reads(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    let target = Target::new(&rig.far, 8, Access::all())?;
    refusal("a read", near.qp.read(rig.near.buffer(8)?, target.remote()))?;
    refusal("an atomic", near.qp.post(Request::fetch_add(rig.near.buffer(8)?, target.remote(), 1)))?;
    near.deliver(&mut far, 1)
}

fn no_receive(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    let mut target = Target::new(&rig.far, 4, Access::WRITE)?;
    near.complete(Request::send(filled(&rig.near, &pattern(1, 3 * rig.mtu))?))?;
    // Once the write behind it has landed, the send has been and gone.
    near.complete(Request::write(b"past", target.remote()))?;
    target.expected().copy_from_slice(b"past");
    eventually(|| target.verify())?;
    near.deliver(&mut far, 2 * rig.mtu)
}

fn bad_write(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    let target = Target::new(&rig.far, 8, Access::WRITE)?;
    for remote in [with_wrong_key(target.remote(), 1), target.at(8, 8), target.at(-8, 8)] {
        near.complete(Request::write(b"intruder", remote))?;
    }
    near.deliver(&mut far, 1)?;
    target.verify()
}

fn receive_too_small(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    between_neighbours(&mut far, 64, |far| {
        near.complete(Request::send(filled(&rig.near, &[0; 65])?))?;
        far.received(Status::LocalLength)?;
        near.is_in(QpState::ReadyToSend)
    })
}
