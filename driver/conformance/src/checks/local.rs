//! Local memory that the device must refuse to touch, named through the raw layer.
#![allow(unsafe_code, reason = "only the raw layer can name a wrong key or range")]

use bareverbs::raw::{Data, Rights, Segment};
use bareverbs::{Access, QpOptions, QpState, Request, Status, Transport};

use super::protection::Way;
use crate::memory::{Target, filled, pattern, same_bytes};
use crate::rig::End;
use crate::verdict::{Checked, for_each};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("lent memory is sent from and received into", lent),
    Check("a send from memory that its key does not cover", bad_source),
    Check("a read or an atomic into memory that its key does not cover", bad_sink),
    Check("a receive into memory that its key does not cover", bad_receive),
    Check("a failed UC send stops only the send queue", send_queue_error),
];

/// What is wrong with a segment.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    WrongKey,
    BeforeStart,
    PastEnd,
    OtherDomain,
    ReadOnly,
}

const UNREADABLE: [Flaw; 4] = [Flaw::WrongKey, Flaw::BeforeStart, Flaw::PastEnd, Flaw::OtherDomain];
const UNWRITABLE: [Flaw; 5] =
    [Flaw::WrongKey, Flaw::BeforeStart, Flaw::PastEnd, Flaw::OtherDomain, Flaw::ReadOnly];

/// Registers 8 bytes in the middle of a vector and hands `post` a segment for them. Returns the 8 bytes as they
/// are once `end` has been reset, having checked that those around them are unchanged.
fn lend(end: &mut End, flaw: Flaw, post: impl FnOnce(&mut End, &[Segment]) -> Checked) -> Checked<Vec<u8>> {
    let mut memory = pattern(0, 72);
    let pd = if flaw == Flaw::OtherDomain { end.pd.device().protection_domain()? } else { end.pd.clone() };
    let rights = if flaw == Flaw::ReadOnly { Rights::LOCAL_READ } else { Rights::LOCAL_WRITE };
    // SAFETY: the vector outlives the key, and is not touched until that is dropped.
    let key = unsafe { pd.register(memory.as_mut_ptr().add(32), 8, rights) }?;
    let mut segment = Segment { address: key.address(), len: 8, key: key.key() };
    match flaw {
        Flaw::WrongKey => segment.key ^= 1,
        Flaw::BeforeStart => segment.address -= 8,
        Flaw::PastEnd => segment.address += 1,
        _ => {}
    }
    let posted = post(end, &[segment]);
    if let Err(error) = end.qp.reset() {
        std::mem::forget((key, memory));
        return Err(error.into());
    }
    drop(key);
    posted?;
    let (lent, before) = (memory.splice(32..40, lent_bytes()).collect(), pattern(0, 72));
    same_bytes("the memory around what was lent", &memory, &before).map(|()| lent)
}

fn lent_bytes() -> Vec<u8> {
    pattern(0, 40).split_off(32)
}

/// Posts a request whose segments come from [`lend`].
#[track_caller]
fn post(end: &mut End, request: Request<Data>, status: Status) -> Checked {
    // SAFETY: `lend` keeps the memory registered and untouched until the queue pair is reset.
    unsafe { end.qp.post_raw(request) }?;
    end.sent(status).map(drop)
}

/// Posts a receive whose segments come from [`lend`], and has `peer` send to it.
#[track_caller]
fn receive(end: &mut End, list: &[Segment], peer: &mut End, statuses: [Status; 2]) -> Checked {
    // SAFETY: as in `post`.
    unsafe { end.qp.receive_raw(0, list) }?;
    peer.qp.send(b"incoming")?;
    peer.sent(statuses[0])?;
    end.received(statuses[1]).map(drop)
}

fn lent(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair()?;
    let after = lend(&mut near, Flaw::None, |near, list| {
        far.offer(8)?;
        post(near, Request::send(Data::Gather(list)), Status::Success)?;
        far.received_bytes(&lent_bytes())?;
        receive(near, list, &mut far, [Status::Success; 2])
    })?;
    same_bytes("the lent memory", &after, b"incoming")
}

fn bad_source(rig: &Rig) -> Checked {
    for_each("flaw", UNREADABLE, |flaw| {
        let (mut near, mut far) = rig.pair()?;
        far.offer(8)?;
        lend(&mut near, flaw, |near, list| {
            // Even an unsignalled request reports its failure.
            post(near, Request::send(Data::Gather(list)).signalled(false), Status::LocalProtection)?;
            near.is_in(QpState::Error)
        })?;
        far.stays_quiet()?;
        far.is_in(QpState::ReadyToSend)
    })
}

fn bad_sink(rig: &Rig) -> Checked {
    let target = Target::new(&rig.far, 8, Access::all())?;
    for_each("operation", Way::all(rig).filter(|way| matches!(way, Way::Read | Way::Add)), |way| {
        for_each("flaw", UNWRITABLE, |flaw| {
            let (mut near, _far) = rig.pair()?;
            let after = lend(&mut near, flaw, |near, list| {
                let request = match way {
                    Way::Read => Request::read(Data::Gather(list), target.remote()),
                    _ => Request::fetch_add(Data::Gather(list), target.remote(), 0),
                };
                post(near, request, Status::LocalProtection)
            })?;
            // The part of a segment that its key does cover may be written.
            ensure!(flaw == Flaw::PastEnd || after == lent_bytes(), "the lent memory changed");
            Ok(())
        })
    })
}

fn bad_receive(rig: &Rig) -> Checked {
    for_each("flaw", UNWRITABLE, |flaw| {
        let (mut near, mut far) = rig.pair()?;
        let after = lend(&mut far, flaw, |far, list| {
            receive(far, list, &mut near, [Status::RemoteOperation, Status::LocalProtection])?;
            far.is_in(QpState::Error)
        })?;
        ensure!(flaw == Flaw::PastEnd || after == lent_bytes(), "the lent memory changed");
        near.is_in(QpState::Error)
    })
}

fn send_queue_error(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair_with(&QpOptions::default().transport(Transport::Uc))?;
    near.qp.send(filled(&rig.near.device().protection_domain()?, b"foreign")?)?;
    near.qp.send(b"behind it")?;
    near.sent(Status::LocalProtection)?;
    near.sent(Status::Flushed)?;
    near.is_in(QpState::SendError)?;
    far.deliver(&mut near, 8)?;
    near.qp.modify(QpState::ReadyToSend, &Default::default())?;
    near.deliver(&mut far, 8)
}
