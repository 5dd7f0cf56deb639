//! Waiting for one completion among others.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use bareverbs::testing::Fabric;
use bareverbs::{Completion, Connection, Operation, Probe, Remote, Request, Status};

use crate::support::*;

fn offer<P: Probe>(end: &mut Connection<P>, id: u64) {
    let buffer = end.domain().buffer(8).unwrap();
    end.receive_with_id(buffer, id).unwrap();
}

fn mark(end: &mut Connection<impl Probe>, id: u64) {
    end.post(Request::write(&[], Remote::default()).id(id)).unwrap();
}

fn rest(end: &mut Connection<impl Probe>) -> Vec<u64> {
    std::iter::from_fn(|| end.poll()).map(|completion| completion.id()).collect()
}

#[test]
fn a_lent_message_is_sent_though_a_receive_completes_first() {
    let (mut near, mut far) = Fabric::new().pair().unwrap();
    offer(&mut near, 0);
    far.post_and_wait(Request::send(b"first")).unwrap();
    // The send cannot complete until the receive's completion has been polled.
    let receiver = std::thread::spawn(move || {
        while far.domain().device().counters().unwrap().no_receive == 0 {
            std::thread::yield_now();
        }
        offer(&mut far, 0);
        (far.wait().unwrap().data().to_vec(), far)
    });
    let sent = near
        .domain()
        .clone()
        .lend(b"message", |loan| Ok(near.post_and_wait(Request::send(loan.buffer()?))?.operation()));
    assert_eq!(sent.unwrap(), Operation::Send);
    let (received, _far) = receiver.join().unwrap();
    assert_eq!(received, b"message");
    assert_eq!(near.wait().unwrap().data(), b"first");
    near.post_and_wait(Request::write(&[], Remote::default())).unwrap();
}

#[derive(Default)]
struct Tally(Vec<u64>);

impl Probe for Tally {
    fn polled(&mut self, completion: Option<&Completion>) {
        self.0.extend(completion.map(Completion::id));
    }
}

#[test]
fn the_others_keep_their_order_and_the_probe_sees_each_once() {
    let (near, mut far) = Fabric::virtual_time().pair().unwrap();
    let mut near = near.with_probes(Tally::default(), Tally::default());
    offer(&mut near, 2);
    mark(&mut near, 1);
    far.send(b"two").unwrap();
    (3..=4).for_each(|id| mark(&mut near, id));
    let twin = Request::write(&[], Remote::default()).id(4).signalled(false).immediate(9);
    offer(&mut far, 0);
    assert_eq!(near.post_and_wait(twin).unwrap().id(), 4);
    mark(&mut near, 5);
    assert_eq!(near.wait_for(|completion| completion.id() == 2).unwrap().data(), b"two");
    catch_unwind(AssertUnwindSafe(|| near.wait_for(|it| it.id() == 5 && panic!("it fails")))).unwrap_err();
    mark(&mut near, 6);
    assert_eq!(rest(&mut near), [1, 3, 4, 5, 6]);
    assert_eq!(near.queues().1.probe().0, [1, 2, 3, 4, 4, 5, 6]);
}

#[test]
fn a_queue_s_wait_for_one_times_out_and_keeps_the_others() {
    let (mut near, _far) = Fabric::virtual_time().pair().unwrap();
    (1..=3).for_each(|id| mark(&mut near, id));
    let mut find = |id| near.queues().1.wait_for(Duration::from_secs(1), |it| it.id() == id).unwrap();
    assert_eq!([2, 9].map(|id| find(id).map(|found| found.id())), [Some(2), None]);
    assert_eq!(rest(&mut near), [1, 3]);
}

#[test]
fn a_request_that_is_flushed_names_the_cause_and_keeps_its_own_buffer() {
    let (mut near, far) = Fabric::virtual_time().pair().unwrap();
    drop(far);
    mark(&mut near, 1);
    let buffer = holding(near.domain(), b"mine");
    let failed = near.post_and_wait(Request::send(buffer)).unwrap_err();
    assert_says(&failed, "retry exceeded");
    assert_eq!(*failed.into_buffer().unwrap(), *b"mine");
    assert_eq!(near.wait_for(|_| false).unwrap_err().status(), Some(Status::RetryExceeded));
}

#[test]
fn a_dead_peer_ends_the_wait_for_a_receive() {
    let (mut near, far) = Fabric::virtual_time().pair().unwrap();
    drop(far);
    offer(&mut near, 1);
    assert_eq!(near.wait_for(|it| it.id() == 1).unwrap_err().status(), Some(Status::RetryExceeded));
}
