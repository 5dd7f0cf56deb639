//! Shared receive queues, on each transport.

use bareverbs::{
    Event, GRH_LEN, QpOptions, QpState, Refusal, Request, SharedReceiveQueue, Status, Transport,
};

use super::events::raised;
use super::limits::refused_naming;
use super::lists::{chain, joined};
use super::queues::{BATCH, stream_past_wrap};
use super::ud::{self, Sender};
use crate::memory::{filled, pattern, same_bytes};
use crate::rig::{End, QUIET, connect};
use crate::verdict::{Checked, for_each, present, refusal, same};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("RC queue pairs draw from one queue", |rig| shared(rig, Transport::Rc)),
    Check("UC queue pairs draw from one queue", |rig| shared(rig, Transport::Uc)),
    Check("a UD queue pair draws from it", datagrams),
    Check("long messages arrive side by side", side_by_side),
    Check("a receive scatters", scatter),
    Check("a send waits while the queue is empty", empty),
    Check("a full queue refuses", full),
    Check("the limit event fires once", limit),
    Check("a failed queue pair leaves the receives to the others", one_fails),
    Check("the 16-bit counter wraps", counter_wraps),
];

/// A client, and the server's queue pair for it.
fn client(rig: &Rig, queue: &SharedReceiveQueue, transport: Transport) -> Checked<(End, End)> {
    let options = QpOptions::default().transport(transport);
    connect(End::new(&rig.near, &options)?, End::new(&rig.far, &options.shared_receives(queue))?)
}

fn stocked(rig: &Rig, depth: u32, capacity: usize) -> Checked<SharedReceiveQueue> {
    let mut queue = rig.far.shared_receive_queue(depth, 1)?;
    rig.far.buffers(depth as usize, capacity)?.into_iter().try_for_each(|buffer| queue.receive(buffer))?;
    Ok(queue)
}

/// Sends `message`, and puts the buffer that it arrives in back on the queue.
#[track_caller]
fn serve((near, far): &mut (End, End), queue: &mut SharedReceiveQueue, message: &[u8]) -> Checked {
    near.complete(Request::send(filled(&near.pd, message)?))?;
    let got = far.received_bytes(message)?;
    same("the receiver", got.queue_pair(), far.qp.number())?;
    Ok(queue.receive(present("the receive's buffer", got.into_buffer())?)?)
}

fn shared(rig: &Rig, transport: Transport) -> Checked {
    let mut queue = stocked(rig, 3, 38 * rig.mtu)?;
    let mut clients = [client(rig, &queue, transport)?, client(rig, &queue, transport)?];
    refusal("a receive on the queue pair itself", clients[0].1.qp.receive(rig.far.buffer(1)?))?;
    for_each("size", rig.sizes(), |size| {
        clients.iter_mut().try_for_each(|client| serve(client, &mut queue, &pattern(size, size)))
    })
}

fn datagrams(rig: &Rig) -> Checked {
    let queue = stocked(rig, 2, 64)?;
    let mut far = End::new(&rig.far, &ud::options().shared_receives(&queue))?;
    far.qp.activate()?;
    Sender::new(&rig.near, &far)?.send(Request::send(b"shared"))?;
    same("the message", far.received(Status::Success)?.data().get(GRH_LEN..), Some(b"shared"))
}

/// Receives complete out of the order in which they were taken, which reorders the queue's free list.
fn side_by_side(rig: &Rig) -> Checked {
    let sizes = [64 * rig.mtu, 8 * rig.mtu, 1];
    let mut queue = stocked(rig, 3, sizes[0])?;
    let mut clients =
        sizes.iter().map(|_| client(rig, &queue, Transport::Rc)).collect::<Checked<Vec<_>>>()?;
    for_each("round", 0..6, |round| {
        let messages = sizes.map(|size| pattern(size + round, size));
        for ((near, _), message) in clients.iter_mut().zip(&messages) {
            near.qp.send(filled(&rig.near, message)?)?;
        }
        for ((near, far), message) in clients.iter_mut().zip(&messages).rev() {
            queue.receive(present("the receive's buffer", far.received_bytes(message)?.into_buffer())?)?;
            near.sent(Status::Success)?;
        }
        Ok(())
    })
}

fn scatter(rig: &Rig) -> Checked {
    let mut queue = rig.far.shared_receive_queue(1, 3)?;
    let ((mut near, mut far), message) = (client(rig, &queue, Transport::Rc)?, pattern(1, 60));
    for_each("cuts", [&[1, 30][..], &[59], &[]], |cuts| {
        queue.receive_with_id(chain(&rig.far, &[0; 60], cuts)?, cuts.len() as u64)?;
        near.complete(Request::send(&message))?;
        let got = far.received(Status::Success)?;
        same("the id", got.id(), cuts.len() as u64)?;
        same_bytes("the message", &joined(got.into_buffer())?, &message)
    })
}

fn empty(rig: &Rig) -> Checked {
    let mut queue = rig.far.shared_receive_queue(4, 1)?;
    let (mut near, mut far) = client(rig, &queue, Transport::Rc)?;
    near.qp.send(b"patient")?;
    near.stays_quiet()?;
    queue.receive(rig.far.buffer(8)?)?;
    far.received_bytes(b"patient")?;
    near.sent(Status::Success).map(drop)
}

fn full(rig: &Rig) -> Checked {
    let refused = refusal("a sixth receive", stocked(rig, 5, 1)?.receive(rig.far.buffer(1)?))?;
    same("the refusal", refused.reason(), Refusal::QueueFull { depth: 5 })?;
    let deepest = rig.far.device().info().max_shared_depth;
    refused_naming("a deeper queue", deepest, rig.far.shared_receive_queue(deepest + 1, 1))
}

fn limit(rig: &Rig) -> Checked {
    let (queue, events) = (stocked(rig, 6, 1)?, rig.far.device().events()?);
    let (mut near, mut far) = client(rig, &queue, Transport::Rc)?;
    let mut consume = |count| {
        (0..count).try_for_each(|_| {
            near.complete(Request::send(b"x")).and_then(|_| far.received_bytes(b"x").map(drop))
        })
    };
    let low = Event::SharedQueueLow { queue: queue.number() };
    let fired = || std::iter::from_fn(|| events.wait(QUIET)).any(|event| event == low);
    queue.arm_limit(4)?;
    consume(2)?;
    same("with four left, the event and the limit", (fired(), queue.limit()?), (false, 4))?;
    consume(1)?;
    raised(&events, low)?;
    consume(3)?;
    same("afterwards, the event and the limit", (fired(), queue.limit()?), (false, 0))
}

fn one_fails(rig: &Rig) -> Checked {
    let (mut queue, events) = (stocked(rig, 2, 8)?, rig.far.device().events()?);
    let (mut near, mut far) = client(rig, &queue, Transport::Rc)?;
    let mut other = client(rig, &queue, Transport::Rc)?;
    near.qp.send(b"far too long")?;
    near.sent(Status::RemoteInvalidRequest)?;
    queue.receive(present("the receive's buffer", far.received(Status::LocalLength)?.into_buffer())?)?;
    raised(&events, Event::LastReceive { queue_pair: far.qp.number() })?;
    far.is_in(QpState::Error)?;
    far.stays_quiet()?;
    drop(far);
    (0..4).try_for_each(|turn| serve(&mut other, &mut queue, &[turn]))
}

fn counter_wraps(rig: &Rig) -> Checked {
    let mut queue = stocked(rig, BATCH as u32, 8)?;
    let (mut near, mut far) = client(rig, &queue, Transport::Rc)?;
    stream_past_wrap(&mut near, &mut far, |_, buffer| queue.receive(buffer))
}
