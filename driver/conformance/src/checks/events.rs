//! Completion channels and asynchronous events, which interrupts drive.

use bareverbs::raw::Attributes;
use bareverbs::{Access, Channel, Event, QpOptions, QpState, Request, Status, Transport};

use super::protection::{Way, with_wrong_key};
use crate::memory::Target;
use crate::rig::{DEADLINE, End, QUIET, connect, eventually};
use crate::verdict::{Checked, Stop, for_each, present, refusal, same};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("an armed queue gives one notice", one_shot),
    Check("arming after a completion still gives the notice", late_arming),
    Check("solicited arming ignores other receives", |rig| solicited(rig, Transport::Rc)),
    Check("solicited arming notices a failure", solicited_failure),
    Check("arming and waking again and again loses nothing", cycles),
    Check("a refused access is an event at the responder", refused_access),
    Check("the first packet establishes a connection", established),
    Check("a completion queue overflows", overflow),
];

/// Waits for `event`, passing over others.
#[track_caller]
pub fn raised(events: &Channel<Event>, event: Event) -> Checked {
    let mut others = Vec::new();
    while let Some(next) = events.wait(DEADLINE) {
        if next == event {
            return Ok(());
        }
        others.push(next);
    }
    Err(Stop::failed(format_args!("no {event:?} came, only {others:?}")))
}

/// A pair whose far end has a channel. It is polled directly, since a wait would arm its queue too.
struct Watched {
    near: End,
    far: End,
    channel: Channel<u32>,
}

impl Watched {
    fn new(rig: &Rig) -> Checked<Self> {
        Self::over(rig, Transport::Rc)
    }

    fn over(rig: &Rig, transport: Transport) -> Checked<Self> {
        let (options, channel) =
            (QpOptions::default().transport(transport), rig.far.device().completion_channel()?);
        let cq = rig.far.device().completion_queue_on(End::COMPLETIONS, &channel)?;
        let (near, mut far) = connect(End::new(&rig.near, &options)?, End::on(cq, &rig.far, &options)?)?;
        rig.far.buffers(8, 1)?.into_iter().try_for_each(|buffer| far.qp.receive(buffer))?;
        Ok(Self { near, far, channel })
    }

    fn send(&mut self) -> Checked {
        self.near.complete(Request::send(b"x")).map(drop)
    }

    #[track_caller]
    fn notice(&self) -> Checked {
        same("the notice", self.channel.wait(DEADLINE), Some(self.far.cq.number()))
    }

    #[track_caller]
    fn no_notice(&self) -> Checked {
        same("the notice", self.channel.wait(QUIET), None)
    }

    #[track_caller]
    fn take(&mut self) -> Checked {
        let got = present("after the notice, the completion", self.far.cq.poll())?;
        got.check()?;
        Ok(self.far.qp.receive(present("the receive's buffer", got.into_buffer())?)?)
    }
}

fn one_shot(rig: &Rig) -> Checked {
    let mut watched = Watched::new(rig)?;
    watched.far.cq.arm()?;
    watched.no_notice()?;
    watched.send()?;
    watched.notice()?;
    watched.take()?;
    watched.send()?;
    watched.no_notice()
}

fn late_arming(rig: &Rig) -> Checked {
    let mut watched = Watched::new(rig)?;
    watched.send()?;
    watched.no_notice()?;
    watched.far.cq.arm()?;
    watched.notice()?;
    watched.take()
}

pub fn solicited(rig: &Rig, transport: Transport) -> Checked {
    let (mut watched, target) = (Watched::over(rig, transport)?, Target::new(&rig.far, 1, Access::WRITE)?);
    for_each("by a write", [false, true], |write| {
        watched.far.cq.arm_solicited()?;
        watched.send()?;
        watched.no_notice()?;
        let request =
            if write { Request::write(b"x", target.remote()).immediate(1) } else { Request::send(b"x") };
        watched.near.complete(request.solicited())?;
        watched.notice()?;
        watched.take()?;
        watched.take()
    })
}

fn solicited_failure(rig: &Rig) -> Checked {
    let mut watched = Watched::new(rig)?;
    watched.far.cq.arm_solicited()?;
    watched.near.qp.send(b"too long")?;
    watched.notice()?;
    watched.far.received(Status::LocalLength).map(drop)
}

fn cycles(rig: &Rig) -> Checked {
    let mut watched = Watched::new(rig)?;
    for_each("cycle", 0..1000, |_| {
        watched.far.cq.arm()?;
        watched.send()?;
        watched.notice()?;
        watched.take()
    })
}

fn refused_access(rig: &Rig) -> Checked {
    let (events, target) = (rig.far.device().events()?, Target::new(&rig.far, 8, Access::all())?);
    let pair = rig.pair()?;
    let queue_pair = pair.1.qp.number();
    Way::Write.is_refused(pair, with_wrong_key(target.remote(), 1), Status::RemoteAccess)?;
    raised(&events, Event::AccessViolation { queue_pair })?;

    let pair = rig.pair_granting(Access::WRITE)?;
    let queue_pair = pair.1.qp.number();
    Way::Read.is_refused(pair, target.remote(), Status::RemoteInvalidRequest)?;
    raised(&events, Event::InvalidRequest { queue_pair })
}

fn established(rig: &Rig) -> Checked {
    let (events, options) = (rig.far.device().events()?, QpOptions::default().first_psn(77));
    let (mut near, mut far) = (End::new(&rig.near, &options)?, End::new(&rig.far, &options)?);
    let (port, mut attributes) = (rig.near.device().port()?, Attributes::default());
    let mut path = rig.far.device().path_to(port.gid, port.lid, Some(port.mac))?;
    path.loopback = rig.one_function;
    (attributes.path, attributes.remote_queue_pair) = (Some(path), Some(near.qp.number()));
    attributes.receive_psn = Some(77);
    far.qp.modify(QpState::ReadyToReceive, &attributes)?;
    far.is_in(QpState::ReadyToReceive)?;
    near.qp.connect(&far.qp.endpoint())?;
    near.deliver(&mut far, 8)?;
    raised(&events, Event::Established { queue_pair: far.qp.number() })
}

fn overflow(rig: &Rig) -> Checked {
    let (device, options) = (rig.near.device(), QpOptions::default());
    let (events, target) = (device.events()?, Target::new(&rig.far, 1, Access::WRITE)?);
    let small = End::on(device.completion_queue(2)?, &rig.near, &options)?;
    let (mut near, _far) = connect(small, End::new(&rig.far, &options)?)?;
    (0..100).try_for_each(|_| near.qp.write(b"x", target.remote()))?;
    raised(&events, Event::CompletionQueueFailed { queue: near.cq.number() })?;
    eventually(|| refusal("a check of the queue", near.cq.check()).map(drop))?;
    let (mut near, mut far) = rig.pair()?;
    near.deliver(&mut far, 8)
}
