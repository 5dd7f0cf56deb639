//! Unreliable datagrams, and the address handles that steer them.

use bareverbs::{
    Access, AddressHandle, Completion, GRH_LEN, Payload, ProtectionDomain, QpOptions, QpState, Request,
    Status, Transport,
};

use super::limits::refused_naming;
use super::lists::{self, chain, joined};
use super::protection::between_neighbours;
use super::transfer::{IMMEDIATE, with_immediate};
use crate::memory::{Target, filled, pattern, same_bytes};
use crate::rig::{DEADLINE, End, QUIET};
use crate::verdict::{Checked, for_each, refusal, same};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("send", |rig| send(rig, None)),
    Check("send with immediate", |rig| send(rig, IMMEDIATE)),
    Check("inline data, round the ring's end", inline),
    Check("a send gathers and its receive scatters", gather),
    Check("the network header names the sender", network_header),
    Check("one queue pair talks to many", fan_out),
    Check("solicited events", solicited),
    Check("a failed send stops only the send queue", send_queue_error),
    Check("what is no datagram is refused", refusals),
    Check("a wrong queue key is dropped", wrong_qkey),
    Check("a send with no receive is dropped", no_receive),
    Check("a receive that is too small", receive_too_small),
    Check("failing flushes, and a reset recovers", flush),
];

const QKEY: u32 = 0x1122_3344;

pub fn options() -> QpOptions {
    lists::options(Transport::Ud).max_inline(150).qkey(QKEY)
}

fn end(pd: &ProtectionDomain) -> Checked<End> {
    let mut end = End::new(pd, &options())?;
    end.qp.activate()?;
    Ok(end)
}

/// A queue pair, and the way from it to another.
pub struct Sender {
    pub end: End,
    address: AddressHandle,
    peer: u32,
}

impl Sender {
    pub fn new(pd: &ProtectionDomain, peer: &End) -> Checked<Self> {
        Ok(Self { end: end(pd)?, address: pd.address_handle(&peer.qp.endpoint())?, peer: peer.qp.number() })
    }

    #[track_caller]
    pub fn send<'a>(&'a mut self, request: Request<'a, impl Payload>) -> Checked<Completion> {
        self.end.complete(request.to(&self.address, self.peer, QKEY))
    }
}

fn pair(rig: &Rig) -> Checked<(Sender, End)> {
    let far = end(&rig.far)?;
    Ok((Sender::new(&rig.near, &far)?, far))
}

#[track_caller]
fn arrives(far: &mut End, message: &[u8]) -> Checked<Completion> {
    let got = far.received(Status::Success)?;
    same("the length, header included,", got.byte_len(), GRH_LEN + message.len())?;
    same_bytes("the message", &got.data()[GRH_LEN..], message)?;
    Ok(got)
}

#[track_caller]
fn deliver(near: &mut Sender, far: &mut End, message: &[u8]) -> Checked<Completion> {
    far.offer(GRH_LEN + message.len())?;
    near.send(Request::send(message))?;
    arrives(far, message)
}

fn send(rig: &Rig, immediate: Option<u32>) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    for_each("size", [0, 1, rig.mtu - 1, rig.mtu], |size| {
        let message = pattern(size, size);
        far.offer(GRH_LEN + size)?;
        near.send(with_immediate(Request::send(filled(&rig.near, &message)?), immediate))?;
        let got = arrives(&mut far, &message)?;
        let source = got.source().queue_pair;
        same("the immediate and the sender", (got.immediate(), source), (immediate, near.end.qp.number()))
    })
}

fn inline(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    for_each("size", (0..=150).step_by(5), |size| {
        deliver(&mut near, &mut far, &pattern(size, size)).map(drop)
    })
}

fn gather(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    let message = pattern(1, 200);
    for_each("scatter cuts", [[GRH_LEN, 100], [GRH_LEN + 1, 239]], |cuts| {
        far.qp.receive(chain(&rig.far, &[0; GRH_LEN + 200], &cuts)?)?;
        near.send(Request::send(chain(&rig.near, &message, &[1, 64, 199])?))?;
        let whole = joined(far.received(Status::Success)?.into_buffer())?;
        same_bytes("the message", whole.get(GRH_LEN..).unwrap_or_default(), &message)
    })
}

fn network_header(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    let (got, port) = (deliver(&mut near, &mut far, b"who")?, rig.near.device().port()?);
    let header = &got.data()[..GRH_LEN];
    match port.gid.to_ip() {
        _ if port.lid != 0 => same("the sender's LID", got.source().lid, port.lid),
        // An IPv4 header fills the last 20 bytes.
        std::net::IpAddr::V4(ip) => same_bytes("the source address", &header[32..36], &ip.octets()),
        std::net::IpAddr::V6(ip) => same_bytes("the source address", &header[8..24], &ip.octets()),
    }
}

fn fan_out(rig: &Rig) -> Checked {
    let (mut near, first) = pair(rig)?;
    let mut receivers = [first, end(&rig.far)?, end(&rig.far)?];
    for (turn, far) in (0..).zip(&mut receivers) {
        near.peer = far.qp.number();
        deliver(&mut near, far, &[turn])?;
    }
    Ok(())
}

fn solicited(rig: &Rig) -> Checked {
    let channel = rig.far.device().completion_channel()?;
    let mut far = End::on(rig.far.device().completion_queue_on(8, &channel)?, &rig.far, &options())?;
    far.qp.activate()?;
    (0..2).try_for_each(|_| far.offer(64))?;
    far.cq.arm_solicited()?;
    let mut near = Sender::new(&rig.near, &far)?;
    near.send(Request::send(b"plain"))?;
    same("the notice", channel.wait(QUIET), None)?;
    near.send(Request::send(b"urgent").solicited())?;
    same("the notice", channel.wait(DEADLINE), Some(far.cq.number()))
}

fn send_queue_error(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    let foreign = rig.near.device().protection_domain()?.buffer(8)?;
    near.end.qp.post(Request::send(foreign).to(&near.address, near.peer, QKEY))?;
    near.end.sent(Status::LocalProtection)?;
    near.end.is_in(QpState::SendError)?;
    deliver(&mut Sender::new(&rig.far, &near.end)?, &mut near.end, b"inwards")?;
    near.end.qp.activate()?;
    deliver(&mut near, &mut far, b"outwards").map(drop)
}

fn refusals(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    let target = Target::new(&rig.far, 8, Access::all())?;
    let longest = rig.near.device().port()?.mtu as usize;
    let too_long = Request::send(rig.near.buffer(longest + 1)?).to(&near.address, near.peer, QKEY);
    refused_naming("a datagram longer than the MTU", longest, near.end.qp.post(too_long))?;
    refusal("a send with no address", near.end.qp.send(b"where"))?;
    refusal("a write", near.end.qp.write(b"w", target.remote()))?;
    refusal("a read", near.end.qp.read(rig.near.buffer(8)?, target.remote()))?;
    deliver(&mut near, &mut far, b"still on").map(drop)
}

fn wrong_qkey(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    far.offer(64)?;
    near.end.complete(Request::send(b"wrong").to(&near.address, near.peer, QKEY + 1))?;
    near.send(Request::send(b"right"))?;
    arrives(&mut far, b"right").map(drop)
}

fn no_receive(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    near.send(Request::send(b"lost"))?;
    // Once a later datagram has reached another queue pair, the first has been and gone.
    let mut witness = end(&rig.far)?;
    near.peer = witness.qp.number();
    deliver(&mut near, &mut witness, b"later")?;
    near.peer = far.qp.number();
    deliver(&mut near, &mut far, b"kept").map(drop)
}

fn receive_too_small(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    // The message alone would fit.
    between_neighbours(&mut far, 64, |far| {
        near.send(Request::send(&[1; 64]))?;
        far.received(Status::LocalLength)?;
        near.end.is_in(QpState::ReadyToSend)
    })
}

fn flush(rig: &Rig) -> Checked {
    let (mut near, mut far) = pair(rig)?;
    far.offer(64)?;
    far.qp.fail()?;
    far.received(Status::Flushed)?;
    far.qp.reset()?;
    far.qp.activate()?;
    deliver(&mut near, &mut far, b"again").map(drop)
}
