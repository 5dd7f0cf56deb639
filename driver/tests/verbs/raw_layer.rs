//! The raw layer behaves as libibverbs does.

#![expect(unsafe_code, reason = "the layer under test")]

use bareverbs::raw::{Attributes, Data, Rights, Segment};
use bareverbs::{Access, QpOptions, QpState, Refusal, Remote, Request, Status};

use crate::support::*;

#[test]
fn lent_memory_moves_and_only_signalled_successes_and_failures_are_reported() {
    let (domain, mut near, mut far) = loopback(QpOptions::default().max_gather(2).max_scatter(2));
    let mut memory = b"abcdef....______".to_vec();
    let start = memory.as_mut_ptr();
    // SAFETY: `memory` outlives the key, and is not looked at until the key has gone.
    let key = unsafe { domain.register(start, 16, Rights::LOCAL_READ.with_remote(Access::WRITE)) }.unwrap();
    let part = |offset, len| Segment { address: key.address() + offset, len, key: key.key() };
    let remote = Remote::new(key.address() + 6, 4, key.key());
    // SAFETY: as above; and both requests complete first.
    unsafe {
        far.receive_raw(1, &[part(13, 3), part(10, 3)]).unwrap();
        let mut batch = near.batch();
        batch
            .post_raw(Request::write(Data::Inline(&[b"w", b"", b"xyz"]), remote).signalled(false).id(2))
            .unwrap();
        batch.post_raw(Request::send(Data::Gather(&[part(4, 2), part(9, 0), part(0, 4)])).id(3)).unwrap();
        let three = batch.post_raw(Request::send(Data::Gather(&[part(0, 1); 3])));
        assert_eq!(three, Err(Refusal::TooManySegments { count: 3, limit: 2 }));
    }
    let received = far.wait().unwrap();
    assert_eq!((near.wait().unwrap().id(), received.id(), received.byte_len()), (3, 1, 6));

    // SAFETY: the device refuses the segment, and touches nothing.
    unsafe { near.post_raw(Request::send(Data::Gather(&[part(15, 2)])).signalled(false).id(4)) }.unwrap();
    let failed = next(near.queues().1);
    assert_eq!((failed.id(), failed.status()), (4, Status::LocalProtection));
    drop(key);
    assert_eq!(memory, b"abcdefwxyzbcdefa");
}

#[test]
fn explicit_state_changes_and_a_reset_that_discards() {
    let domain = domain();
    let (device, port) = (domain.device(), domain.device().port().unwrap());
    let mut cq = device.completion_queue(8).unwrap();
    let mut pair = domain.raw_queue_pair(&cq.handle(), &cq.handle(), &QpOptions::default()).unwrap();
    assert_eq!(pair.receive(domain.buffer(1).unwrap()).unwrap_err().reason(), Refusal::NotReady);
    let mut attributes = Attributes::default();
    assert_says(pair.modify(QpState::ReadyToSend, &attributes).unwrap_err(), "from Reset to ReadyToSend");
    pair.modify(QpState::Init, &attributes).unwrap();
    assert_says(pair.modify(QpState::ReadyToReceive, &attributes).unwrap_err(), "`path`");

    attributes.path = Some(device.path_to(port.gid, port.lid, None).unwrap());
    attributes.remote_queue_pair = Some(pair.number());
    (attributes.access, attributes.timeout, attributes.retries) = (Some(Access::READ), Some(19), Some(3));
    for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend, QpState::ReadyToSend] {
        pair.modify(state, &attributes).unwrap();
        assert_eq!(pair.query().unwrap().state, state);
    }
    let now = pair.query().unwrap().attributes;
    assert_eq!((now.access, now.timeout, now.retries), (Some(Access::READ), Some(19), Some(3)));

    // SAFETY: they name no memory.
    unsafe {
        (0..2).for_each(|id| pair.receive_raw(id, &[]).unwrap());
        pair.post_raw(Request::send(Data::Gather(&[]))).unwrap();
    }
    assert!(next(&mut cq).is_ok());
    pair.modify(QpState::Reset, &attributes).unwrap();
    assert!(cq.poll().is_none());
    device.check().unwrap();
}
