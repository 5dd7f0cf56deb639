//! Gather and scatter lists.

use std::iter::successors;

use bareverbs::{Access, Buffer, ProtectionDomain, QpOptions, Request, Status, Transport};

use crate::memory::{Target, filled, pattern, same_bytes};
use crate::rig::eventually;
use crate::verdict::{Checked, for_each, present};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("a send gathers and its receive scatters", |rig| send(rig, Transport::Rc)),
    Check("a write gathers", |rig| write(rig, Transport::Rc)),
    Check("a read scatters", read),
];

pub fn options(transport: Transport) -> QpOptions {
    QpOptions::default().transport(transport).send_depth(2).receive_depth(2).max_gather(6).max_scatter(6)
}

/// A chain that holds `bytes`, cut at `cuts`.
pub fn chain(pd: &ProtectionDomain, bytes: &[u8], cuts: &[usize]) -> Checked<Buffer> {
    let edges = [&[0], cuts, &[bytes.len()]].concat();
    let mut head = filled(pd, &bytes[..edges[1]])?;
    for piece in edges[1..].windows(2) {
        head.chain(filled(pd, &bytes[piece[0]..piece[1]])?);
    }
    Ok(head)
}

pub fn joined(head: Option<Buffer>) -> Checked<Vec<u8>> {
    let mut rest = Some(present("the chain", head)?);
    let pieces = successors(Some(Vec::new()), |_| {
        let mut link = rest.take()?;
        rest = link.unchain();
        Some(link.to_vec())
    });
    Ok(pieces.flatten().collect())
}

/// Ways to cut three packets: off and on their edges, with an empty piece, and into fewer pieces than fit.
fn cuts(mtu: usize) -> [Vec<usize>; 4] {
    [vec![1, mtu - 1, mtu + 1, 2 * mtu, 2 * mtu + 1], vec![mtu], vec![5, 5, 9], vec![]]
}

pub fn send(rig: &Rig, transport: Transport) -> Checked {
    let (mut near, mut far) = rig.pair_with(&options(transport))?;
    let message = pattern(3, 3 * rig.mtu - 2);
    for_each("gather cuts", cuts(rig.mtu), |gather| {
        for_each("scatter cuts", cuts(rig.mtu), |scatter| {
            far.qp.receive(chain(&rig.far, &vec![0; 3 * rig.mtu], &scatter)?)?;
            let sent = near.complete(Request::send(chain(&rig.near, &message, &gather)?))?;
            same_bytes("the chain that came back", &joined(sent.into_buffer())?, &message)?;
            same_bytes("the message", &joined(far.received(Status::Success)?.into_buffer())?, &message)
        })
    })
}

pub fn write(rig: &Rig, transport: Transport) -> Checked {
    let (mut near, _far) = rig.pair_with(&options(transport))?;
    let mut target = Target::new(&rig.far, 3 * rig.mtu, Access::WRITE)?;
    for_each("cuts", cuts(rig.mtu), |cuts| {
        let data = pattern(cuts.len(), 3 * rig.mtu);
        near.complete(Request::write(chain(&rig.near, &data, &cuts)?, target.remote()))?;
        target.expected().copy_from_slice(&data);
        eventually(|| target.verify())
    })
}

fn read(rig: &Rig) -> Checked {
    let (mut near, _far) = rig.pair_with(&options(Transport::Rc))?;
    let mut target = Target::new(&rig.far, 3 * rig.mtu, Access::READ)?;
    for_each("cuts", cuts(rig.mtu), |cuts| {
        let done =
            near.complete(Request::read(chain(&rig.near, &vec![0; 3 * rig.mtu], &cuts)?, target.remote()))?;
        same_bytes("what was read", &joined(done.into_buffer())?, target.expected())
    })
}
