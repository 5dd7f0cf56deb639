//! A process that does not run for a while.

use std::sync::atomic::Ordering::Acquire;

use bareverbs::{Access, Device, Endpoint, GRH_LEN, QpOptions, Remote, Request, Status, Transport};
use bareverbs_tests::{Peer, eventually};

use crate::{LONG, Pairs, impatient, swap, timeouts, usual};

fn idle_peer(options: [&str; 2], count: usize, queues: &QpOptions) -> (Peer, Pairs) {
    let mut peer = Peer::start_with(options, |_, connection, _| {
        let _pairs = Pairs::across(connection, count, queues);
        Peer::block();
    });
    let pairs = Pairs::across(&mut peer.connection, count, queues);
    (peer, pairs)
}

/// The writes are more than a ring holds.
fn post_to_all(peer: &Peer, near: &mut Pairs) {
    for pair in &mut near.pairs {
        pair.write(peer.pd.buffer(1 << 20).unwrap(), peer.remote).unwrap();
        pair.read(peer.pd.buffer(8).unwrap(), peer.remote.slice(..8).unwrap()).unwrap();
    }
}

fn outlasts_a_stop(options: &str) {
    let (peer, mut near) = idle_peer([options; 2], 4, &impatient());
    peer.stop();
    post_to_all(&peer, &mut near);
    assert!(near.cq.wait(LONG).unwrap().is_none());
    peer.resume();
    near.expect(8, Status::Success);
    assert_eq!(timeouts(&peer.pd), 0);
}

#[test]
fn a_stopped_peer_costs_no_retry() {
    outlasts_a_stop("");
}

#[test]
fn nor_on_the_strict_model() {
    outlasts_a_stop("strict");
}

#[test]
fn nor_on_infiniband() {
    outlasts_a_stop("ib");
}

#[test]
fn a_peer_that_is_killed_while_stopped_is_reported() {
    let (mut peer, mut near) = idle_peer([""; 2], 1, &usual());
    peer.stop();
    post_to_all(&peer, &mut near);
    assert!(near.cq.wait(LONG).unwrap().is_none());
    peer.kill();
    near.expect(1, Status::RetryExceeded);
    assert_eq!(timeouts(&peer.pd), 8);
}

/// With a fault rule, all of a function's frames pass through one queue.
#[test]
fn a_stopped_peer_holds_up_no_other() {
    let plan = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&plan, "[[rule]]\naction = 'delay'\ndelay = '10us'").unwrap();
    let (peer, mut near) = idle_peer([&format!("faults={}", plan.path().display()), ""], 4, &usual());
    let third = Device::open(&format!("sim:fabric={}", peer.fabric)).unwrap().protection_domain().unwrap();
    let region = third.region(1 << 20).unwrap();
    let export = region.export(.., Access::WRITE).unwrap();
    let [mut to_third, _theirs] = Pairs::between(&peer.pd, &third, 1, &usual());
    peer.stop();
    post_to_all(&peer, &mut near);
    to_third.pairs[0].write(peer.pd.buffer(1 << 20).unwrap(), export.remote()).unwrap();
    to_third.expect(1, Status::Success);
    assert!(near.cq.wait(LONG).unwrap().is_none());
    peer.resume();
    near.expect(8, Status::Success);
}

#[test]
fn datagrams_for_a_stopped_peer_are_kept() {
    datagrams_arrive("", true);
}

#[test]
fn and_outlive_their_sender() {
    datagrams_arrive("", false);
}

#[test]
fn as_do_those_that_a_rule_delays() {
    let plan = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&plan, "[[rule]]\naction = 'delay'\ndelay = '1000s'").unwrap();
    datagrams_arrive(&format!("faults={}", plan.path().display()), false);
}

/// On a card the sends complete, and the receives that were posted are filled.
fn datagrams_arrive(sender: &str, sender_stays: bool) {
    const COUNT: u32 = 2000;
    let options = QpOptions::default().transport(Transport::Ud).receive_depth(COUNT);
    let mut peer = Peer::start(|pd, connection, _| {
        let mut far = Pairs::new(pd, 1, &options);
        far.pairs[0].activate().unwrap();
        for buffer in pd.buffers(COUNT as usize, GRH_LEN + 4).unwrap() {
            far.pairs[0].receive(buffer).unwrap();
        }
        swap(connection, &far.pairs[0].endpoint().to_bytes());
        (0..COUNT).for_each(|number| assert_eq!(far.next().data()[GRH_LEN..], number.to_be_bytes()));
    });
    let pd =
        Device::open(&format!("sim:fabric={},{sender}", peer.fabric)).unwrap().protection_domain().unwrap();
    let mut near = Pairs::new(&pd, 1, &options);
    near.pairs[0].activate().unwrap();
    let far = Endpoint::from_bytes(&swap(&mut peer.connection, &[0; Endpoint::BYTES])).unwrap();
    let address = pd.address_handle(&far).unwrap();
    peer.stop();
    for number in (0..COUNT).map(u32::to_be_bytes) {
        near.pairs[0].post(Request::send(&number).to(&address, far.queue_pair(), far.qkey())).unwrap();
        near.expect(1, Status::Success);
    }
    let _sender = sender_stays.then_some((near, address, pd));
    peer.resume();
    peer.finish();
}

/// The requester is the one that stops. Its ring fills up, and then its message is taken and the queue pair destroyed.
#[test]
fn a_last_acknowledgement_waits_for_room() {
    const FILLERS: usize = 600;
    let plan = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&plan, "[[rule]]\naction = 'delay'\ndelay = '1s'\ndirection = 'in'\nopcode = 'write'")
        .unwrap();
    let options = usual().timeout(20).retries(0);
    let mut peer =
        Peer::start_with([&format!("faults={}", plan.path().display()), ""], |_, connection, _| {
            let mut sender = Pairs::across(connection, 1 + FILLERS, &options);
            let remote = Remote::from_bytes(&swap(connection, &[0; Remote::BYTES])).unwrap();
            sender.pairs[0].write(&[1; 8], remote).unwrap();
            swap(connection, b"sent");
            sender.expect(1, Status::Success);
        });
    let mut near = Pairs::across(&mut peer.connection, 1 + FILLERS, &options);
    let region = peer.pd.region(8).unwrap();
    let export = region.export(.., Access::WRITE).unwrap();
    swap(&mut peer.connection, &export.remote().to_bytes());
    swap(&mut peer.connection, b"sent");
    peer.stop();
    near.pairs[1..].iter_mut().for_each(|pair| pair.write(&[0; 8], peer.remote).unwrap());
    eventually("the write arrives", || region.words()[0].load(Acquire) != 0);
    drop(near.pairs.remove(0));
    peer.resume();
    peer.finish();
}
