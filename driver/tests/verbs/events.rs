//! Channels, events, timestamps and counters.

use std::os::fd::AsRawFd;
use std::time::Duration;

use bareverbs::{Access, Error, Event, QpOptions, Remote, Request, Status};

use crate::support::*;

#[expect(unsafe_code, reason = "polls a descriptor as a runtime would")]
fn is_readable(channel: &impl AsRawFd, within: Duration) -> bool {
    let mut entry = libc::pollfd { fd: channel.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it is given one valid entry.
    unsafe { libc::poll(&mut entry, 1, within.as_millis() as i32) == 1 }
}

#[test]
fn an_armed_queue_makes_its_channel_readable_once() {
    let domain = domain();
    let channel = domain.device().completion_channel().unwrap();
    let mut cq = domain.device().completion_queue(8).unwrap();
    let mut far_cq = domain.device().completion_queue_on(8, &channel).unwrap();
    let mut near = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
    let mut far = domain.queue_pair(&far_cq, &QpOptions::default()).unwrap();
    join(&mut near, &mut far);
    let pool = domain.pool(4, 8).unwrap();
    let mut deliver = |request: Request<'_, &[u8; 0]>| {
        far.receive(pool.take().unwrap()).unwrap();
        near.post(request).unwrap();
        assert!(next(&mut cq).is_ok());
    };

    for _ in 0..200 {
        far_cq.arm().unwrap();
        assert!(!is_readable(&channel, Duration::ZERO));
        deliver(Request::send(b""));
        deliver(Request::send(b""));
        assert!(is_readable(&channel, PATIENCE));
        assert_eq!([channel.try_next(), channel.try_next()], [Some(far_cq.number()), None]);
        assert!(far_cq.poll().is_some() && far_cq.poll().is_some());
    }

    far_cq.arm_solicited().unwrap();
    deliver(Request::send(b""));
    assert!(!is_readable(&channel, Duration::from_millis(50)));
    deliver(Request::send(b"").solicited());
    assert_eq!(channel.wait(PATIENCE), Some(far_cq.number()));

    while far_cq.poll().is_some() {}
    far.receive(pool.take().unwrap()).unwrap();
    far_cq.arm().unwrap();
    drop(far);
    assert_eq!(channel.wait(PATIENCE), Some(far_cq.number()));
    assert_eq!(far_cq.poll().unwrap().status(), Status::Flushed);
}

#[test]
fn the_target_of_a_bad_key_hears_of_it() {
    let (domain, mut near, far) = loopback(QpOptions::default());
    let events = domain.device().events().unwrap();
    near.write(b"x", Remote::new(0, 1, 0xbad)).unwrap();
    assert_says(near.wait().unwrap_err(), "remote access error");
    assert!(is_readable(&events, PATIENCE));
    assert_eq!(events.try_next(), Some(Event::AccessViolation { queue_pair: far.number() }));
    assert_eq!(domain.device().counters().unwrap().failed_requests, 1);
}

#[test]
fn an_overflow_ends_the_wait_and_loses_no_buffer() {
    let domain = domain();
    let (mut cq, pool) = (domain.device().completion_queue(1).unwrap(), domain.pool(8, 8).unwrap());
    let (events, grant) =
        (domain.device().events().unwrap(), domain.region(8).unwrap().export(.., Access::WRITE).unwrap());
    let mut pair = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
    pair.connect(&pair.endpoint()).unwrap();
    std::iter::from_fn(|| pool.take()).for_each(|buffer| pair.write(buffer, grant.remote()).unwrap());
    let overflow = Event::CompletionQueueFailed { queue: cq.number() };
    assert!(std::iter::from_fn(|| events.wait(PATIENCE)).any(|event| event == overflow));
    let error = std::iter::repeat_with(|| cq.wait(PATIENCE).map(Option::unwrap)).find_map(Result::err);
    assert!(matches!(error, Some(Error::CompletionQueue { .. })));
    drop(pair);
    while cq.poll().is_some() {}
    assert_eq!(pool.available(), 8);
}

#[test]
fn timestamps_come_from_the_device_clock() {
    let (domain, mut near, _far) = loopback(QpOptions::default());
    let grant = domain.region(8).unwrap().export(.., Access::WRITE).unwrap();
    std::thread::sleep(Duration::from_millis(20));
    let before = domain.device().clock().unwrap();
    near.write(b"x", grant.remote()).unwrap();
    let stamp = near.wait().unwrap().timestamp().unwrap();
    let after = domain.device().clock().unwrap();
    assert!(before <= stamp && stamp <= after, "{before} {stamp} {after}");
    assert_eq!(domain.device().counters().unwrap().writes_served, 1);
}
