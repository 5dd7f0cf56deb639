//! Descriptors of peer-accessible memory: narrowed, sent to a peer, and revoked.

use bareverbs::{Access, Remote, Request, Status};

use super::protection::Way;
use crate::memory::{Target, same_bytes};
use crate::rig::eventually;
use crate::verdict::{Checked, for_each, refusal};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("a descriptor works after crossing the wire", sent_to_peer),
    Check("a slice cannot outgrow its descriptor", slices),
    Check("a narrower export is enforced", narrowed),
    Check("a revoked key is refused, even after a new export", revoked),
];

fn sent_to_peer(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair()?;
    let mut target = Target::new(&rig.far, 32, Access::WRITE)?;
    near.offer(64)?;
    far.complete(Request::send(&target.remote().to_bytes()))?;
    let remote = Remote::from_bytes(near.received(Status::Success)?.data())?;
    near.complete(Request::write(b"here", remote.slice(8..24)?.slice(12..16)?))?;
    target.expected()[20..24].copy_from_slice(b"here");
    eventually(|| target.verify())
}

fn slices(rig: &Rig) -> Checked {
    let (mut near, _far) = rig.pair()?;
    let target = Target::new(&rig.far, 32, Access::WRITE)?;
    refusal("a slice past the end", target.remote().slice(8..33))?;
    refusal("an export past the end", target.region.export(1..target.region.len() + 1, Access::READ))?;
    refusal("a write longer than its slice", near.qp.write(b"too long", target.remote().slice(0..7)?))?;
    target.verify()
}

fn narrowed(rig: &Rig) -> Checked {
    let mut target = Target::new(&rig.far, 64, Access::all())?;
    let export = target.region.export(Target::GUARD + 17..Target::GUARD + 25, Access::READ)?;
    let narrow = export.remote();
    let (mut near, far) = rig.pair()?;
    let done = near.complete(Request::read(rig.near.buffer(8)?, narrow))?;
    same_bytes("what was read", done.data(), &target.expected()[17..25])?;

    Way::Write.is_refused((near, far), narrow, Status::RemoteAccess)?;
    for_each("address", [narrow.address() - 1, narrow.address() + 1], |address| {
        Way::Read.is_refused(rig.pair()?, Remote::new(address, 8, narrow.key()), Status::RemoteAccess)
    })?;
    target.verify()
}

fn revoked(rig: &Rig) -> Checked {
    let mut target = Target::new(&rig.far, 8, Access::all())?;
    let window = Target::GUARD..Target::GUARD + 8;
    for_each("operation", Way::all(rig), |way| {
        let export = target.region.export(window.clone(), Access::all())?;
        let (old, (mut near, far)) = (export.remote(), rig.pair()?);
        // Used once, so that a device that caches keys has this one.
        near.complete(Request::read(rig.near.buffer(8)?, old))?;
        export.revoke();
        let _new = target.region.export(window.clone(), Access::all())?;
        way.is_refused((near, far), old, Status::RemoteAccess)?;
        target.verify()
    })?;
    let (mut near, _far) = rig.pair()?;
    near.complete(Request::write(b"still on", target.remote()))?;
    target.expected().copy_from_slice(b"still on");
    eventually(|| target.verify())
}
