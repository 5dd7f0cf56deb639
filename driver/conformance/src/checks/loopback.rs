//! Force-loopback: traffic that stays inside the function, and needs no address, cable or switch.

use bareverbs::{Access, Request, Status};

use crate::memory::{Target, filled, pattern};
use crate::rig::End;
use crate::verdict::Checked;
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[Check("write", write), Check("send in both directions", send)];

fn ends(rig: &Rig) -> Checked<(End, End)> {
    let (first, second) = rig.near.loopback()?;
    Ok((End::from_queues(first.into_queues(), &rig.near), End::from_queues(second.into_queues(), &rig.near)))
}

fn write(rig: &Rig) -> Checked {
    let (mut near, _far) = ends(rig)?;
    let (mut target, data) = (Target::new(&rig.near, 64, Access::WRITE)?, pattern(1, 64));
    near.qp.post(Request::write(filled(&rig.near, &data)?, target.remote()))?;
    near.sent(Status::Success)?;
    target.expected().copy_from_slice(&data);
    target.verify()
}

fn send(rig: &Rig) -> Checked {
    let (mut near, mut far) = ends(rig)?;
    near.deliver(&mut far, 64)?;
    far.deliver(&mut near, 3 * rig.mtu)
}
