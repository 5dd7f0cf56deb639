//! The kinds of queue pair that only other people's drivers make: XRC, and those for management.

use hwmodel::Qpn;
use hwmodel::cmd::*;
use hwmodel::context::{RqType, ServiceType};
use hwmodel::cqe::Syndrome;
use hwmodel::roce::{DEFAULT_PKEY, GENERAL_SERVICES_QPN};
use hwmodel::wqe::{AddressVector, RemoteSegment, SendOpcode, XrcSegment};

use crate::dialogues::{remote, sent, settle, wait};
use crate::driver::{DATA, Driver, MTU, RECORDS, SPARE};

const USER_INDEX: u32 = 77;

fn xrc_domain(driver: &mut Driver) -> u32 {
    driver.run(&AllocXrcdIn::new(), &[]).unwrap().xrcd()
}

/// An initiator, a target, and the segment that names a queue of the target's with one receive.
fn xrc_pair(same_domain: bool) -> (Driver, Driver, [u8; 16]) {
    let (mut a, mut b) = (Driver::open(1), Driver::open(2));
    for (driver, target) in [(&mut a, false), (&mut b, true)] {
        let xrcd = xrc_domain(driver);
        // The target's own domain has no keys: a request gets that of the queue it names.
        let pd = if target { driver.run(&AllocPdIn::new(), &[]).unwrap().pd() } else { driver.pd };
        driver.remake(|qp| {
            qp.set_st(ServiceType::XRC)
                .set_xrcd(xrcd)
                .set_pd(pd)
                .set_rq_type(RqType::SHARED)
                .set_no_sq(target)
        });
    }
    a.connect(2, b.qpn);
    b.connect(1, a.qpn);

    let own = b.run(QueryQpIn::new().set_qpn(b.qpn), &[]).unwrap().qpc().xrcd();
    let xrcd = if same_domain { own } else { xrc_domain(&mut b) };
    let mut context = *XrcSrqc::new().set_xrcd(xrcd).set_cqn(b.cqn).set_pd(b.pd).set_user_index(USER_INDEX);
    context.set_log_xrc_srq_size(1).set_log_rq_stride(1).set_db_record_addr_l((RECORDS as u32 + 16) >> 2);
    let made = b.run(CreateXrcSrqIn::new().set_xrc_srq_context_entry(context), &SPARE.to_be_bytes()).unwrap();
    b.write(SPARE + 16, &b.segment(0, 2 * MTU));
    b.write(RECORDS + 16, &1u32.to_be_bytes());
    (a, b, XrcSegment::new().set_xrc_srqn(made.xrc_srqn()).0)
}

#[test]
fn an_xrc_request_gets_the_receives_and_the_keys_of_the_queue_that_it_names() {
    let (mut a, mut b, queue) = xrc_pair(true);
    let message: Vec<u8> = (0..MTU + 9).map(|at| (at % 251) as u8).collect();
    a.write(DATA, &message);
    a.post(SendOpcode::SEND, &[queue, a.segment(0, MTU + 9)]);
    a.post(SendOpcode::RDMA_READ, &[queue, remote(&b), a.segment(0x1000, MTU + 9)]);
    settle(&mut a, &mut b);
    assert_eq!((a.completions(), b.completions()), (vec![Ok(MTU + 9); 2], vec![Ok(MTU + 9)]));
    assert_eq!(b.cqe(0).srqn_uidx(), USER_INDEX);
    assert_eq!(a.bytes(DATA + 0x1000, message.len()), message);
}

#[test]
fn an_xrc_request_cannot_reach_another_domain() {
    let (mut a, mut b, queue) = xrc_pair(false);
    a.post(SendOpcode::SEND, &[queue, a.segment(0, 8)]);
    settle(&mut a, &mut b);
    assert_eq!((a.completions(), b.completions()), (vec![Err(Syndrome::REMOTE_INVAL_REQ_ERR)], vec![]));
    b.assert_explained("no shared receive queue of this XRC domain");
}

#[test]
fn a_repeated_xrc_read_gets_the_keys_of_its_own_queue_and_no_others() {
    for queue_survives in [true, false] {
        let (mut a, mut b, for_sends) = xrc_pair(true);
        let xrcd = b.run(QueryQpIn::new().set_qpn(b.qpn), &[]).unwrap().qpc().xrcd();
        let pd = b.run(&AllocPdIn::new(), &[]).unwrap().pd();
        let key = b.register(*b.key_context().set_pd(pd)).unwrap();
        let context = *XrcSrqc::new().set_xrcd(xrcd).set_cqn(b.cqn).set_pd(pd).set_log_rq_stride(1);
        let made = b.run(CreateXrcSrqIn::new().set_xrc_srq_context_entry(context), &SPARE.to_be_bytes());
        let srqn = made.unwrap().xrc_srqn();
        let source = RemoteSegment::new().set_rkey(key).set_raddr(DATA).0;
        a.post(SendOpcode::RDMA_READ, &[XrcSegment::new().set_xrc_srqn(srqn).0, source, a.segment(0, 8)]);
        if queue_survives {
            a.post(SendOpcode::SEND, &[for_sends, a.segment(0, MTU + 9)]);
        }

        // The read's answer is lost, and so is the end of the send.
        sent(&mut a).iter().take(2).for_each(|frame| b.function.receive(frame));
        sent(&mut b);
        if !queue_survives {
            b.run(DestroyXrcSrqIn::new().set_xrc_srqn(srqn), &[]).unwrap();
        }
        wait(&mut a);
        settle(&mut a, &mut b);
        let expected =
            if queue_survives { &[Ok(8), Ok(MTU + 9)][..] } else { &[Err(Syndrome::REMOTE_ACCESS_ERR)] };
        assert_eq!(a.completions(), expected);
    }
}

fn management(lid: u8, service: ServiceType) -> Driver {
    let mut driver = Driver::open(lid);
    driver.remake(|qp| qp.set_st(service));
    driver.connect(0, Qpn(0));
    driver
}

fn send_datagram(driver: &mut Driver, qpn: Qpn) {
    let vector = AddressVector::new().set_rlid(2).set_dqp(qpn).0;
    driver.post(SendOpcode::SEND, &[vector.as_chunks().0, &[driver.segment(0, 256)]].concat());
}

#[test]
fn qp1_is_number_1_on_the_wire_and_there_is_one() {
    let (mut a, mut b) = (management(1, ServiceType::QP1), management(2, ServiceType::QP1));
    (0..2).for_each(|_| b.receive(0, 512));
    send_datagram(&mut a, b.qpn);
    send_datagram(&mut a, GENERAL_SERVICES_QPN);
    settle(&mut a, &mut b);
    assert_eq!(b.completions(), [Ok(40 + 256)]);
    let cqe = b.cqe(0);
    assert_eq!(
        (cqe.source_qpn(), cqe.slid(), cqe.immediate()),
        (GENERAL_SERVICES_QPN, 1, DEFAULT_PKEY.into())
    );

    let second = *CreateQpIn::new().set_qpc(*b.qp_context().set_st(ServiceType::QP1));
    assert_eq!(b.run(&second, &SPARE.to_be_bytes()), Err(Status::BAD_PARAM_ERR));
}

#[test]
fn qp0_says_that_it_is_a_placeholder() {
    let mut driver = management(1, ServiceType::QP0);
    send_datagram(&mut driver, Qpn(0));
    assert_eq!(driver.completions(), [Err(Syndrome::LOCAL_QP_OP_ERR)]);
    driver.assert_explained("placeholder");
    assert!(driver.wire.is_empty());
}
