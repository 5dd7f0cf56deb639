//! No buffer is lost or used twice, whatever is dropped, forgotten, reset or moved to another thread.

use std::any::Any;

use bareverbs::{Access, Device, QpOptions, QpState, Refusal, Remote, Request, Status};

use crate::support::*;

#[test]
fn a_failure_returns_what_came_before_it_and_after() {
    let (domain, mut near, _far) = loopback(QpOptions::default());
    let grant = domain.region(8).unwrap().export(.., Access::WRITE).unwrap();
    let (good, pool) = (grant.remote(), domain.pool(4, 8).unwrap());
    let bad = Remote::new(good.address(), 8, good.key() ^ 1);
    near.receive(pool.take().unwrap()).unwrap();
    let mut batch = near.batch();
    [good, bad, good]
        .into_iter()
        .for_each(|to| batch.post(Request::write(pool.take().unwrap(), to)).unwrap());
    drop(batch);

    let mut completions: Vec<_> = (0..4).map(|_| next(near.queues().1)).collect();
    completions.sort_by_key(|completion| completion.operation() as u8);
    let statuses: Vec<_> = completions.iter().map(|completion| completion.status()).collect();
    assert_eq!(statuses, [Status::Success, Status::RemoteAccess, Status::Flushed, Status::Flushed]);
    assert_eq!(pool.available(), 0);
    drop(completions);
    assert_eq!((pool.available(), near.query().unwrap().state), (4, QpState::Error));

    near.send(holding(&domain, b"late")).unwrap();
    assert_eq!(near.wait().unwrap_err().into_completion().unwrap().data(), b"late");
}

#[test]
fn a_dropped_queue_pair_hands_everything_back_in_order() {
    let (domain, near, mut far) = loopback(QpOptions::default());
    let (mut pair, mut cq) = near.into_queues();
    far.receive(domain.buffer(8).unwrap()).unwrap();
    far.send(b"unanswered").unwrap();
    // The second and third find no receive, and stay outstanding.
    (0..3).for_each(|id| pair.post(Request::send(holding(&domain, &[id])).id(id.into())).unwrap());
    far.wait().unwrap();
    drop(pair);
    for id in 0..3 {
        let completion = cq.poll().unwrap();
        assert_eq!((completion.id(), completion.data()), (id.into(), &[id][..]));
        assert!(id == 0 || completion.status() == Status::Flushed);
    }
    assert!(cq.poll().is_none());
}

#[test]
fn completions_from_before_a_reset_are_not_taken_for_those_after() {
    let domain = domain();
    let mut cq = domain.device().completion_queue(256).unwrap();
    let mut far_cq = domain.device().completion_queue(256).unwrap();
    let mut near = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
    let mut far = domain.queue_pair(&far_cq, &QpOptions::default()).unwrap();
    for round in 0..20u8 {
        join(&mut near, &mut far);
        (0..2).for_each(|_| near.receive(domain.buffer(1).unwrap()).unwrap());
        far.send(&[round]).unwrap();
        assert!(next(&mut far_cq).is_ok());
        near.reset().unwrap();
        far.reset().unwrap();
        assert_eq!(near.send(b"").unwrap_err().reason(), Refusal::NotReady);
    }
    for round in 0..20u8 {
        assert_eq!(cq.poll().unwrap().data(), [round]);
        assert_eq!(cq.poll().unwrap().status(), Status::Flushed);
    }
    assert!(cq.poll().is_none());
}

#[test]
fn any_order_of_drops_with_work_pending_frees_everything() {
    let fabric = private_fabric();
    for order in 0..120 {
        let device = Device::open(&fabric).unwrap();
        let domain = device.protection_domain().unwrap();
        let (cq, pool) = (device.completion_queue(16).unwrap(), domain.pool(3, 64).unwrap());
        let mut pair = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
        pair.connect(&pair.endpoint()).unwrap();
        pair.receive(pool.take().unwrap()).unwrap();
        (0..2).for_each(|_| pair.send(pool.take().unwrap()).unwrap());
        let grant = domain.region(8).unwrap().export(.., Access::all()).unwrap();

        let mut parts: Vec<Box<dyn Any>> =
            vec![Box::new(device.clone()), Box::new(domain), Box::new(cq), Box::new(pair), Box::new(grant)];
        (1..=5).rev().fold(order, |rest, left| {
            drop(parts.remove(rest % left));
            device.check().unwrap();
            rest / left
        });
        assert_eq!(pool.available(), 3, "order {order}");
    }
}

#[test]
fn forgetting_keeps_the_memory_out_of_use() {
    let (domain, mut near, far) = loopback(QpOptions::default());
    let (mut pair, cq) = far.into_queues();
    let pool = domain.pool(2, 8).unwrap();
    (0..2).for_each(|_| pair.receive(pool.take().unwrap()).unwrap());
    std::mem::forget(pair);
    drop(cq);
    assert!(pool.take().is_none());

    let mut batch = near.batch();
    batch.post(Request::send(b"first")).unwrap();
    std::mem::forget(batch);
    near.send(b"second").unwrap();
    assert!(near.wait().is_ok() && near.wait().is_ok());
}

#[test]
fn threads_post_reset_and_drop_while_another_polls() {
    const EACH: usize = 2_000;
    let domain = domain();
    let mut cq = domain.device().completion_queue(128).unwrap();
    let pool = domain.pool(32, 8).unwrap();
    let grant = domain.region(8).unwrap().export(.., Access::WRITE).unwrap();
    std::thread::scope(|threads| {
        for _ in 0..3 {
            let (handle, domain, pool, remote) = (cq.handle(), &domain, &pool, grant.remote());
            threads.spawn(move || {
                let make = || domain.queue_pair(&handle, &QpOptions::default()).unwrap();
                let mut pair = make();
                for id in 0..EACH as u64 {
                    if id % 100 == 0 {
                        if id % 200 == 0 {
                            pair = make()
                        } else {
                            pair.reset().unwrap()
                        }
                        pair.connect(&pair.endpoint()).unwrap();
                    }
                    let mut buffer = loop {
                        match pool.take() {
                            Some(buffer) => break buffer,
                            None => std::thread::yield_now(),
                        }
                    };
                    buffer.set(&id.to_ne_bytes()).unwrap();
                    pair.post(Request::write(buffer, remote).id(id).signalled(id % 4 == 3)).unwrap();
                }
            });
        }
        for _ in 0..3 * EACH {
            let completion = next(&mut cq);
            assert_eq!(completion.data(), completion.id().to_ne_bytes());
            assert!(matches!(completion.status(), Status::Success | Status::Flushed), "{completion:?}");
        }
    });
    assert!(cq.poll().is_none());
    assert_eq!(pool.available(), 32);
}

#[test]
#[expect(unsafe_code, reason = "forks")]
fn a_forked_child_is_told_and_the_parent_goes_on() {
    let (domain, mut near, mut far) = loopback(QpOptions::default());
    let buffer = holding(&domain, b"the parent's");
    far.receive(domain.buffer(16).unwrap()).unwrap();
    // SAFETY: the child only uses the handles, which is what is under test, and leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let told = near.send(buffer).unwrap_err().reason() == Refusal::Inherited
            && matches!(far.wait().unwrap_err().error(), bareverbs::Error::Inherited)
            && near.reset().is_err()
            && domain.buffer(1).is_err();
        drop((domain, near, far));
        // SAFETY: it ends the process.
        unsafe { libc::_exit(i32::from(!told)) };
    }
    let mut status = -1;
    // SAFETY: `status` is a valid place.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    near.send(buffer).unwrap();
    assert_eq!(far.wait().unwrap().data(), b"the parent's");
}

#[test]
fn thousands_of_queue_pairs_share_one_completion_queue() {
    const PAIRS: u32 = 4096;
    let domain = domain();
    let mut cq = domain.device().completion_queue(2 * PAIRS).unwrap();
    let options = QpOptions::default().send_depth(1).receive_depth(1);
    let busy = |buffer| {
        let mut pair = domain.queue_pair(&cq, &options).unwrap();
        pair.connect(&pair.endpoint()).unwrap();
        pair.receive(buffer).unwrap();
        pair.send(&pair.number().to_ne_bytes()).unwrap();
        pair
    };
    let _pairs: Vec<_> = domain.buffers(PAIRS as usize, 4).unwrap().into_iter().map(busy).collect();
    let completions = (0..2 * PAIRS).map(|_| next(&mut cq));
    let own = completions.filter(|completion| completion.data() == completion.queue_pair().to_ne_bytes());
    assert_eq!(own.count(), PAIRS as usize);
}

#[test]
fn queues_cross_threads() {
    let (domain, near, mut far) = loopback(QpOptions::default());
    let shared = domain.shared_receive_queue(1, 1).unwrap();
    far.receive(domain.buffer(8).unwrap()).unwrap();
    let (mut pair, mut cq) = near.into_queues();
    let buffer = holding(&domain, b"moved");
    let poller = std::thread::spawn(move || (next(&mut cq), far.wait().unwrap(), shared));
    let _pair = std::thread::spawn(move || pair.send(buffer).map(|()| pair)).join().unwrap().unwrap();
    let (sent, received, _) = poller.join().unwrap();
    assert_eq!((sent.data(), received.data()), (&b"moved"[..], &b"moved"[..]));
}
