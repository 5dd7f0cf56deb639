//! Work requests that change memory keys: windows, invalidation and re-registration.

use hwmodel::cmd::{AllocPdIn, DeallocPdIn, DestroyMkeyIn, QueryMkeyIn, Status};
use hwmodel::context::{ACCESS_MODE_KLMS, ANY_QPN, Mkc, RqType, ServiceType};
use hwmodel::cqe::{CqeOpcode, Syndrome};
use hwmodel::eqe::EventType;
use hwmodel::wqe::{KeyField, RemoteSegment, SendOpcode, UMR_INLINE, UMR_NEEDS_FREE_KEY, UmrSegment};
use hwmodel::{Mkey, Qpn};
use nicsim::{DiagnosticKind, Queue};

use crate::dialogues::settle;
use crate::driver::{DATA, Driver, MTU};

fn change(driver: &mut Driver, key: Mkey, control: UmrSegment, values: Mkc, ranges: &[[u8; 16]]) {
    let segments = [control.0.as_chunks().0, values.0.as_chunks().0, ranges].concat();
    driver.post_changed(SendOpcode::UMR, &segments, |control| control.set_imm(key.0));
}

fn setting(fields: &[KeyField]) -> UmrSegment {
    *UmrSegment::new().set_flags(UMR_INLINE).set_mkey_mask(fields.iter().map(|field| field.0).sum())
}

fn window(driver: &mut Driver) -> Mkey {
    let mut context = *Mkc::new().set_access_mode_1_0(ACCESS_MODE_KLMS).set_qpn(ANY_QPN).set_pd(driver.pd);
    driver.register(*context.set_free(true).set_umr_en(true).set_en_rinval(true).set_lr(true)).unwrap()
}

/// Lets `qpn` write the 16 bytes at offset 100 of the data, as addresses 0 to 15.
fn bind(driver: &mut Driver, window: Mkey, qpn: Qpn, ranges: &[[u8; 16]]) {
    let mut control =
        setting(&[KeyField::FREE, KeyField::QPN, KeyField::LEN, KeyField::START_ADDR, KeyField::RW]);
    control.set_flags(UMR_INLINE | UMR_NEEDS_FREE_KEY).set_klm_octowords(4);
    change(driver, window, control, *Mkc::new().set_qpn(qpn).set_length(16).set_rw(true), ranges);
}

/// A connected pair, and a window of the second.
fn bound(owner: impl FnOnce(&Driver) -> Qpn) -> (Driver, Driver, Mkey) {
    let (a, mut b) = Driver::pair();
    let (key, qpn, range) = (window(&mut b), owner(&b), b.segment(100, 16));
    bind(&mut b, key, qpn, &[range]);
    assert_eq!(b.completions(), [Ok(0)]);
    (a, b, key)
}

fn write(a: &mut Driver, b: &mut Driver, key: Mkey, address: u64) -> Result<u32, Syndrome> {
    a.write(DATA, b"windowed");
    a.post(
        SendOpcode::RDMA_WRITE,
        &[RemoteSegment::new().set_rkey(key).set_raddr(address).0, a.segment(0, 8)],
    );
    settle(a, b);
    a.completions().pop().unwrap()
}

#[test]
fn a_window_shows_its_range_and_no_more() {
    let (mut a, mut b, key) = bound(|b| b.qpn);
    assert_eq!(write(&mut a, &mut b, key, 8), Ok(8));
    assert_eq!(b.bytes(DATA + 107, 10), b"\0windowed\0");
    assert_eq!(write(&mut a, &mut b, key, 9), Err(Syndrome::REMOTE_ACCESS_ERR));
    b.assert_explained("which covers 16 bytes at 0x0");
}

#[test]
fn a_window_serves_only_its_queue_pair_and_only_while_its_key_lives() {
    let (mut a, mut b, key) = bound(|b| Qpn(b.qpn.0 ^ 1));
    assert_eq!(write(&mut a, &mut b, key, 0), Err(Syndrome::REMOTE_ACCESS_ERR));
    b.assert_explained("belongs to another queue pair");

    let (mut a, mut b, key) = bound(|_| ANY_QPN);
    b.run(DestroyMkeyIn::new().set_mkey_index(b.key.index()), &[]).unwrap();
    assert_eq!(write(&mut a, &mut b, key, 0), Err(Syndrome::REMOTE_ACCESS_ERR));
    b.assert_explained("does not exist");
}

#[test]
fn a_window_on_itself_or_on_too_little_gives_nothing() {
    for on_itself in [false, true] {
        let (mut a, mut b) = Driver::pair();
        let key = window(&mut b);
        b.key = if on_itself { key } else { b.key };
        let range = b.segment(0, if on_itself { 16 } else { 7 });
        bind(&mut b, key, ANY_QPN, &[range]);
        assert_eq!(write(&mut a, &mut b, key, 0), Err(Syndrome::REMOTE_ACCESS_ERR));
    }
}

#[test]
fn a_send_invalidates_a_window_and_no_ordinary_key() {
    for len in [8, MTU + 8] {
        let (mut a, mut b, key) = bound(|b| b.qpn);
        b.receive(0x1000, len);
        a.post_changed(SendOpcode::SEND_INVAL, &[a.segment(0, len)], |control| control.set_imm(key.0));
        settle(&mut a, &mut b);
        let received = b.cqe(1);
        assert_eq!(
            (received.opcode(), received.immediate(), received.byte_cnt()),
            (CqeOpcode::RESP_SEND_INV, key.0, len)
        );
        assert_eq!(write(&mut a, &mut b, key, 0), Err(Syndrome::REMOTE_ACCESS_ERR));
        b.assert_explained("is free");
    }

    let (mut a, mut b) = Driver::pair();
    b.receive(0, 8);
    a.post_changed(SendOpcode::SEND_INVAL, &[a.segment(0, 8)], |control| control.set_imm(b.key.0));
    settle(&mut a, &mut b);
    assert_eq!(a.completions(), [Err(Syndrome::REMOTE_ACCESS_ERR)]);
    b.assert_explained("without en_rinval");
}

#[test]
fn a_change_that_is_not_allowed_or_not_offered_fails() {
    type Attempt = fn(&mut Driver, Mkey);
    let cases: [(Attempt, &str); 6] = [
        (|b, key| bind(b, key, ANY_QPN, &[b.segment(0, 16)]), "it is not free"),
        (|b, key| bind(b, key, ANY_QPN, &[b.segment(0, 8); 2]), "only one range"),
        (|b, _| change(b, b.key, setting(&[KeyField::RW]), Mkc::new(), &[]), "without umr_en"),
        (|b, key| change(b, key, setting(&[KeyField(2)]), Mkc::new(), &[]), "a field that is not offered"),
        (|b, key| change(b, key, setting(&[KeyField::PD]), Mkc::new(), &[]), "another protection domain"),
        (
            |b, _| {
                let key = b.register(*b.key_context().set_umr_en(true)).unwrap();
                change(b, key, setting(&[KeyField::LEN]), *Mkc::new().set_length(1 << 40), &[]);
            },
            "only a window",
        ),
    ];
    for (attempt, words) in cases {
        let (_, mut b, key) = bound(|_| ANY_QPN);
        attempt(&mut b, key);
        assert_eq!(b.completions(), [Err(Syndrome::MW_BIND_ERR)], "{words}");
        b.assert_explained(words);
    }
}

#[test]
fn a_umr_queue_pair_moves_a_key_and_its_hold_to_another_domain() {
    let mut driver = Driver::open(1);
    driver.remake(|qp| qp.set_st(ServiceType::REG_UMR).set_pd(0).set_rq_type(RqType::NONE));
    driver.connect(0, Qpn(0));
    let [old, new] = [(); 2].map(|()| driver.run(&AllocPdIn::new(), &[]).unwrap().pd());
    let key = driver.register(*driver.key_context().set_umr_en(true).set_pd(old)).unwrap();
    change(&mut driver, key, setting(&[KeyField::PD]), *Mkc::new().set_pd(new), &[]);
    assert_eq!(driver.completions(), [Ok(0)]);
    let queried = driver.run(QueryMkeyIn::new().set_mkey_index(key.index()), &[]).unwrap();
    assert_eq!(queried.memory_key_mkey_entry().pd(), new);
    let freed = [old, new].map(|pd| driver.run(DeallocPdIn::new().set_pd(pd), &[]).err());
    assert_eq!(freed, [None, Some(Status::BAD_RES_STATE_ERR)]);
}

#[test]
fn a_diagnostic_names_its_queue_request_and_key() {
    let (mut a, mut b, key) = bound(|b| b.qpn);
    assert_eq!(write(&mut a, &mut b, key, 9), Err(Syndrome::REMOTE_ACCESS_ERR));
    let fields = |driver: &mut Driver| {
        let diagnostic = driver.function.take_diagnostics().pop().unwrap();
        assert_eq!(diagnostic.queue, Some(Queue::Qp(driver.qpn)));
        (diagnostic.kind, diagnostic.request, diagnostic.key)
    };
    assert_eq!(fields(&mut a), (DiagnosticKind::SendFailed(Syndrome::REMOTE_ACCESS_ERR), Some(0), None));
    assert_eq!(fields(&mut b), (DiagnosticKind::QueueFailed(EventType::WQ_ACCESS_ERROR), None, Some(key)));
}
