//! A queue pair's life: initialised, connected, failed, flushed, reset and connected again.

use bareverbs::{QpOptions, QpState, Refusal, Request, Status, Transport};

use crate::memory::{filled, same_bytes};
use crate::rig::{End, connect, next_from};
use crate::verdict::{Checked, for_each, present, refusal, same};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("only receives are taken before connecting", before_connecting),
    Check("failing flushes both queues in order", flush),
    Check("what is posted after failing is flushed", |rig| post_after_failing(rig.pair()?.0)),
    Check("a reset queue pair connects again", |rig| reconnect(rig, Transport::Rc)),
    Check("dropping a queue pair hands its buffers back", dropped),
];

fn before_connecting(rig: &Rig) -> Checked {
    let options = QpOptions::default();
    let mut far = End::new(&rig.far, &options)?;
    far.is_in(QpState::Init)?;
    far.offer(5)?;
    let refused = refusal("a send", far.qp.send(b"early"))?;
    same("the refusal", refused.reason(), Refusal::NotReady)?;

    let (mut near, mut far) = connect(End::new(&rig.near, &options)?, far)?;
    far.is_in(QpState::ReadyToSend)?;
    near.complete(Request::send(b"hello"))?;
    far.received_bytes(b"hello").map(drop)
}

fn flush(rig: &Rig) -> Checked {
    // The peer has no receive, so the sends stay outstanding.
    let (mut near, _far) = rig.pair()?;
    for id in 0..6 {
        near.qp.post(Request::send(filled(&rig.near, &[id])?).id(id.into()).signalled(id % 3 == 1))?;
        near.qp.receive_with_id(rig.near.buffer(1)?, id.into())?;
    }
    near.qp.fail()?;
    near.is_in(QpState::Error)?;
    for_each("request", 0..6, |id| {
        let (sent, received) = (near.sent(Status::Flushed)?, near.received(Status::Flushed)?);
        same("the ids", (sent.id(), received.id()), (id.into(), id.into()))?;
        present("the receive's buffer", received.into_buffer())?;
        same_bytes("the send's buffer", &present("the send's buffer", sent.into_buffer())?, &[id])
    })?;
    near.stays_quiet()
}

pub fn post_after_failing(mut end: End) -> Checked {
    end.qp.fail()?;
    end.qp.send(b"late")?;
    end.sent(Status::Flushed)?;
    end.offer(1)?;
    end.received(Status::Flushed).map(drop)
}

pub fn reconnect(rig: &Rig, transport: Transport) -> Checked {
    let (mut near, mut far) = rig.pair_with(&QpOptions::default().transport(transport))?;
    for fail_first in [true, false, true] {
        near.deliver(&mut far, rig.mtu + 1)?;
        for end in [&mut near, &mut far] {
            end.offer(1)?;
            if fail_first {
                end.qp.fail()?;
            }
            end.qp.reset()?;
            end.is_in(QpState::Init)?;
            end.received(Status::Flushed)?;
        }
        (far, near) = connect(near, far)?;
    }
    near.deliver(&mut far, 1)?;
    far.stays_quiet()
}

fn dropped(rig: &Rig) -> Checked {
    let (End { mut qp, mut cq, .. }, _far) = rig.pair()?;
    let pool = rig.near.pool(4, 8)?;
    for _ in 0..2 {
        qp.send(present("a buffer", pool.take())?)?;
        qp.receive(present("a buffer", pool.take())?)?;
    }
    drop(qp);
    (0..4).try_for_each(|_| same("the status", next_from(&mut cq)?.status(), Status::Flushed))?;
    same("the buffers in the pool", pool.available(), 4)
}
