//! UC, UD and shared receive queues.

use bareverbs::{Access, Event, GRH_LEN, QpOptions, QpState, Refusal, Request, Status, Transport};

use crate::support::*;

#[test]
fn uc_sends_and_writes_but_does_not_read() {
    let domain = domain();
    let mut cq = domain.device().completion_queue(8).unwrap();
    let options = QpOptions::default().transport(Transport::Uc);
    let [mut near, mut far] = [(); 2].map(|()| domain.queue_pair(&cq, &options).unwrap());
    join(&mut near, &mut far);
    let region = domain.region(4).unwrap();
    let grant = region.export(.., Access::all()).unwrap();
    far.receive(domain.buffer(8).unwrap()).unwrap();
    near.write(b"data", grant.remote()).unwrap();
    near.send(b"done").unwrap();
    assert_eq!((0..3).flat_map(|_| next(&mut cq).data().to_vec()).collect::<Vec<_>>(), b"done");
    let mut written = [0; 4];
    region.read(0, &mut written).unwrap();
    assert_eq!(&written, b"data");
    assert_says(near.read(domain.buffer(4).unwrap(), grant.remote()).unwrap_err(), "need an RC");
}

#[test]
fn datagrams_cross_between_devices_and_go_on_after_a_failure() {
    for link in ["", ",ib"] {
        let fabric = private_fabric() + link;
        let [(domain, mut cq, mut near), (far_domain, mut far_cq, mut far)] = [(); 2].map(|()| {
            let domain = domain_on(&fabric);
            let cq = domain.device().completion_queue(8).unwrap();
            let mut pair = domain.queue_pair(&cq, &QpOptions::default().transport(Transport::Ud)).unwrap();
            pair.activate().unwrap();
            (domain, cq, pair)
        });
        let (peer, mtu) = (far.endpoint(), domain.device().port().unwrap().mtu as usize);
        let address = domain.address_handle(&peer).unwrap();
        let datagram = |buffer| Request::send(buffer).to(&address, peer.queue_pair(), peer.qkey());
        assert_says(near.send(b"to nobody").unwrap_err(), "each with an address");
        let too_long = near.post(datagram(domain.buffer(mtu + 1).unwrap())).unwrap_err();
        assert!(matches!(too_long.reason(), Refusal::TooLong { limit, .. } if limit == mtu as u64));

        near.post(datagram(far_domain.buffer(1).unwrap())).unwrap();
        assert_eq!(next(&mut cq).status(), Status::LocalProtection);
        assert_eq!(near.query().unwrap().state, QpState::SendError);
        near.activate().unwrap();

        far.receive(far_domain.buffer(GRH_LEN + mtu).unwrap()).unwrap();
        near.post(datagram(holding(&domain, &vec![5; mtu]))).unwrap();
        let received = next(&mut far_cq);
        assert_eq!(
            (&received.data()[GRH_LEN..], received.source().queue_pair),
            (&vec![5; mtu][..], near.number())
        );
        assert!(next(&mut cq).is_ok());
    }
}

#[test]
fn a_shared_queue_serves_two_completion_queues_in_any_order() {
    let domain = domain();
    let (events, pool) = (domain.device().events().unwrap(), domain.pool(6, 8).unwrap());
    let mut shared = domain.shared_receive_queue(5, 1).unwrap();
    let mut links = [(); 2].map(|()| {
        let [cq, far_cq] = [(); 2].map(|()| domain.device().completion_queue(8).unwrap());
        let mut near = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
        let mut far = domain.queue_pair(&far_cq, &QpOptions::default().shared_receives(&shared)).unwrap();
        join(&mut near, &mut far);
        (near, cq, far, far_cq)
    });
    assert_says(links[0].2.receive(pool.take().unwrap()).unwrap_err(), "shared receive queue");

    for round in 0..100u8 {
        while shared.receive(pool.take().unwrap()).is_ok() {}
        assert_eq!(pool.available(), 1);
        for (side, (near, cq, ..)) in (0..).zip(&mut links) {
            near.send(&[round, side]).unwrap();
            assert!(next(cq).is_ok());
        }
        // The later one is polled and replaced first.
        assert_eq!(next(&mut links[1].3).data(), [round, 1]);
        shared.receive(pool.take().unwrap()).unwrap();
        assert_eq!(next(&mut links[0].3).data(), [round, 0]);
    }

    shared.arm_limit(4).unwrap();
    assert_eq!(shared.limit().unwrap(), 4);
    links[0].0.send(b"low").unwrap();
    assert_eq!(events.wait(PATIENCE), Some(Event::SharedQueueLow { queue: shared.number() }));
    links[1].2.fail().unwrap();
    assert_eq!(events.wait(PATIENCE), Some(Event::LastReceive { queue_pair: links[1].2.number() }));
    drop((shared, links));
    assert_eq!(pool.available(), 6);
}
