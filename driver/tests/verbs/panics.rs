//! The program's code panics, or calls the driver again, in the middle of one of the driver's calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use bareverbs::testing::Fabric;
use bareverbs::{Event, Posted, Probe, QpOptions, Remote, Request, Status};

use crate::support::*;

#[track_caller]
fn assert_panics<T>(work: impl FnOnce() -> T) {
    assert!(catch_unwind(AssertUnwindSafe(work)).is_err(), "nothing panicked");
}

#[test]
fn a_completion_whose_closure_panics_is_not_given_again() {
    let (mut near, mut far) = Fabric::virtual_time().pair().unwrap();
    for (id, buffer) in (0..).zip(far.domain().buffers(3, 8).unwrap()) {
        far.receive_with_id(buffer, id).unwrap();
    }
    // The first completion of each queue takes the slow path, and the second the fast one.
    for _ in 0..2 {
        near.send(b"early").unwrap();
        for end in [&mut far, &mut near] {
            assert_panics(|| end.queues().1.poll_with(|_| panic!("the closure fails")));
            assert_eq!(end.poll().map(|completion| completion.id()), None);
            end.domain().device().check().unwrap();
        }
    }
    near.send(b"late").unwrap();
    let last = far.wait().unwrap();
    assert_eq!((last.id(), last.data()), (2, &b"late"[..]));
}

/// Panics in the hook of this name.
struct Trap(&'static str);

impl Probe for Trap {
    fn posted(&mut self, _: Posted) {
        assert_ne!(self.0, "posted");
    }

    fn ringing(&mut self, _: bool) {
        assert_ne!(self.0, "ringing");
    }
}

#[test]
fn a_request_whose_probe_panics_still_goes() {
    for (hook, batched) in [("posted", false), ("ringing", false), ("posted", true), ("ringing", true)] {
        let (near, _far) = Fabric::virtual_time().pair().unwrap();
        let mut near = near.with_probes(Trap(hook), Trap(hook));
        let request = Request::write(&[], Remote::default()).id(7);
        assert_panics(|| if batched { near.batch().post(request) } else { near.post(request) });
        assert_eq!(near.poll().map(|completion| completion.id()), Some(7), "{hook}, {batched}");
    }
}

struct Explosive([u8; 8]);

impl AsMut<[u8]> for Explosive {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Explosive {
    fn drop(&mut self) {
        panic!("the owner's drop fails");
    }
}

#[test]
fn an_owner_that_panics_in_a_reset_leaves_no_old_request_to_be_done_again() {
    let (near, mut far) = Fabric::virtual_time().pair().unwrap();
    let (domain, (mut near, cq)) = (near.domain().clone(), near.into_queues());
    let pool = domain.pool(1, 8).unwrap();
    near.receive(pool.take().unwrap()).unwrap();
    near.send(domain.adopt(Explosive([0; 8])).unwrap()).unwrap();
    // With no completion queue, the reset itself drops the buffers.
    drop(cq);
    assert_panics(|| near.reset());
    assert_eq!(pool.available(), 1);
    assert_says(near.send(b"too soon").unwrap_err(), "not ready");

    near.reset().unwrap();
    far.reset().unwrap();
    join(&mut near, &mut far);
    let inbox = far.domain().buffer(8).unwrap();
    far.receive(inbox).unwrap();
    near.send(b"new").unwrap();
    assert_eq!(far.wait().unwrap().data(), b"new");
}

#[test]
fn a_notice_that_panics_does_not_cut_a_reset_short() {
    let domain = Fabric::virtual_time().domain().unwrap();
    let mut cq = domain.device().completion_queue_calling(8, |_| panic!("the notice fails")).unwrap();
    let mut pair = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
    pair.connect(&pair.endpoint()).unwrap();
    pair.post(Request::write(&[], Remote::default()).signalled(false)).unwrap();
    pair.receive(domain.buffer(8).unwrap()).unwrap();
    cq.arm().unwrap();
    pair.reset().unwrap();
    assert_eq!([next(&mut cq).status(), next(&mut cq).status()], [Status::Flushed; 2]);
}

#[test]
fn a_handler_that_panics_does_not_end_the_events() {
    let domain = domain();
    let _hook = domain.device().on_event(|_| panic!("the handler fails")).unwrap();
    let events = domain.device().events().unwrap();
    for _ in 0..2 {
        let (mut near, far) = domain.loopback().unwrap();
        near.write(b"x", Remote::new(8, 8, 0x1234)).unwrap();
        let violation = Event::AccessViolation { queue_pair: far.number() };
        assert!(std::iter::from_fn(|| events.wait(PATIENCE)).any(|event| event == violation));
    }
}

#[test]
fn the_notice_of_an_overflow_may_call_the_device() {
    let (domain, (sender, called)) = (domain(), mpsc::channel());
    let device = domain.device().clone();
    let notify = move |_| sender.send(device.events().is_ok()).unwrap();
    let mut cq = domain.device().completion_queue_calling(1, notify).unwrap();
    let mut pair = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
    pair.connect(&pair.endpoint()).unwrap();
    cq.arm_solicited().unwrap();
    (0..8).for_each(|_| pair.write(&[], Remote::default()).unwrap());
    // A driver that is stuck in the call could not be dropped.
    let outcome = called.recv_timeout(PATIENCE).map_err(|_| std::mem::forget((cq, pair)));
    assert_eq!(outcome, Ok(true));
}
