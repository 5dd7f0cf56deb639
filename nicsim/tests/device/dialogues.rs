//! What two reliable queue pairs say to each other, frame by frame. Packets are numbered from the first PSN.

use std::time::Duration;

use hwmodel::Layout;
use hwmodel::cqe::Syndrome;
use hwmodel::roce::{AckKind, Aeth, Bth, Operation};
use hwmodel::wqe::{AtomicSegment, CTRL_CQ_UPDATE, CTRL_FENCE, RemoteSegment, SendOpcode};

use crate::driver::{DATA, Driver, FIRST_PSN, MTU};

pub const BTH_AT: usize = 42;

/// Takes the frames that a function has sent.
pub fn sent(driver: &mut Driver) -> Vec<Vec<u8>> {
    driver.function.transmit(&mut driver.wire);
    std::iter::from_fn(|| driver.wire.pop()).collect()
}

fn words(frame: &[u8]) -> String {
    let (bth, aeth) = (Bth::from_prefix(&frame[BTH_AT..]), Aeth::from_prefix(&frame[BTH_AT + Bth::SIZE..]));
    let number = bth.psn().since(FIRST_PSN);
    match (bth.operation(), aeth.kind()) {
        (Operation::ACKNOWLEDGE, AckKind::NAK) => format!("NAK({}) {number}", aeth.code()),
        (Operation::ACKNOWLEDGE, kind) => format!("{kind} {number}"),
        (operation, _) => format!("{operation} {number}"),
    }
}

/// Checks what `from` has sent, and delivers it to `to`, except for the frames that are written with a `-` first.
#[track_caller]
fn says(from: &mut Driver, to: &mut Driver, expected: &[&str]) {
    let frames = sent(from);
    let plain: Vec<_> = expected.iter().map(|line| line.trim_start_matches('-')).collect();
    assert_eq!(frames.iter().map(|frame| words(frame)).collect::<Vec<_>>(), plain);
    let kept = frames.iter().zip(expected).filter(|(_, line)| !line.starts_with('-'));
    kept.for_each(|(frame, _)| to.function.receive(frame));
}

/// Delivers one request and its answer.
pub fn settle(a: &mut Driver, b: &mut Driver) {
    sent(a).iter().for_each(|frame| b.function.receive(frame));
    sent(b).iter().for_each(|frame| a.function.receive(frame));
}

/// Lets the function's next timer start and run out, and returns how long that took.
pub fn wait(driver: &mut Driver) -> Duration {
    let start = driver.function.next_deadline().expect("a timer is starting");
    driver.function.tick(start);
    let end = driver.function.next_deadline().expect("a timer is running");
    driver.function.tick(end);
    end - start
}

pub fn remote(peer: &Driver) -> [u8; 16] {
    RemoteSegment::new().set_rkey(peer.key).set_raddr(DATA).0
}

fn fill(driver: &mut Driver) -> Vec<u8> {
    let pattern: Vec<u8> = (0..3 * MTU).map(|at| (at % 251) as u8).collect();
    driver.write(DATA, &pattern);
    pattern
}

#[test]
fn a_gap_is_named_once_and_sent_again_from_there() {
    let (a, b) = &mut Driver::pair();
    let pattern = fill(a);
    b.receive(0, 4 * MTU);
    a.post(SendOpcode::SEND, &[a.segment(0, 3 * MTU + 1)]);
    says(a, b, &["SEND_FIRST 0", "-SEND_MIDDLE 1", "SEND_MIDDLE 2", "SEND_LAST 3"]);
    says(b, a, &["NAK(0) 1"]);
    says(a, b, &["SEND_MIDDLE 1", "SEND_MIDDLE 2", "SEND_LAST 3"]);
    assert_eq!(a.completions(), []);
    says(b, a, &["ACK 3"]);
    assert_eq!((a.completions(), b.completions()), (vec![Ok(3 * MTU + 1)], vec![Ok(3 * MTU + 1)]));
    assert_eq!(b.bytes(DATA, pattern.len()), pattern);
}

#[test]
fn a_lost_acknowledgement_does_not_deliver_twice() {
    let (a, b) = &mut Driver::pair();
    (0..2).for_each(|_| b.receive(0, 8));
    a.post(SendOpcode::SEND, &[a.segment(0, 8)]);
    says(a, b, &["SEND_ONLY 0"]);
    says(b, a, &["-ACK 0"]);
    assert_eq!(wait(a), Duration::from_nanos(4096 << 14));
    says(a, b, &["SEND_ONLY 0"]);
    says(b, a, &["ACK 0"]);
    assert_eq!((a.completions(), b.completions()), (vec![Ok(8)], vec![Ok(8)]));
}

#[test]
fn silence_uses_up_the_retries_and_flushes_the_rest() {
    let (a, b) = &mut Driver::pair();
    (0..2).for_each(|_| a.post(SendOpcode::SEND, &[]));
    for _ in 0..3 {
        says(a, b, &["-SEND_ONLY 0", "-SEND_ONLY 1"]);
        a.function.tick(a.function.next_deadline().unwrap());
        if !a.function.has_output() {
            a.function.tick(a.function.next_deadline().unwrap());
        }
    }
    says(a, b, &[]);
    assert_eq!(a.completions(), [Err(Syndrome::TRANSPORT_RETRY_EXC_ERR), Err(Syndrome::WR_FLUSH_ERR)]);
}

#[test]
fn a_receiver_that_is_not_ready_sets_the_wait() {
    let (a, b) = &mut Driver::pair();
    a.post(SendOpcode::SEND, &[]);
    says(a, b, &["SEND_ONLY 0"]);
    says(b, a, &["RNR_NAK 0"]);
    says(a, b, &[]);
    assert_eq!(wait(a), Duration::from_micros(1280));
    says(a, b, &["SEND_ONLY 0"]);
    says(b, a, &["RNR_NAK 0"]);
    assert_eq!(a.completions(), [Err(Syndrome::RNR_RETRY_EXC_ERR)]);
}

#[test]
fn a_read_asks_again_only_for_what_is_missing() {
    let (a, b) = &mut Driver::pair();
    let pattern = fill(b);
    a.post(SendOpcode::RDMA_READ, &[remote(b), a.segment(0, 3 * MTU)]);
    says(a, b, &["RDMA_READ_REQUEST 0"]);
    says(b, a, &["RDMA_READ_RESPONSE_FIRST 0", "-RDMA_READ_RESPONSE_MIDDLE 1", "RDMA_READ_RESPONSE_LAST 2"]);
    says(a, b, &["RDMA_READ_REQUEST 1"]);
    says(b, a, &["RDMA_READ_RESPONSE_FIRST 1", "RDMA_READ_RESPONSE_LAST 2"]);
    assert_eq!(a.completions(), [Ok(3 * MTU)]);
    assert_eq!(a.bytes(DATA, pattern.len()), pattern);
}

#[test]
fn an_atomic_whose_answer_is_lost_runs_once() {
    let (a, b) = &mut Driver::pair();
    b.write(DATA, &40u64.to_ne_bytes());
    a.post(SendOpcode::ATOMIC_FA, &[remote(b), AtomicSegment::new().set_swap_add(2).0, a.segment(0, 8)]);
    says(a, b, &["FETCH_ADD 0"]);
    says(b, a, &["-ATOMIC_ACKNOWLEDGE 0"]);
    wait(a);
    says(a, b, &["FETCH_ADD 0"]);
    says(b, a, &["ATOMIC_ACKNOWLEDGE 0"]);
    assert_eq!(
        (&*a.bytes(DATA, 8), &*b.bytes(DATA, 8)),
        (&40u64.to_be_bytes()[..], &42u64.to_ne_bytes()[..])
    );
}

#[test]
fn an_unsignalled_write_is_acknowledged_late() {
    let (a, b) = &mut Driver::pair();
    a.post_changed(SendOpcode::RDMA_WRITE, &[remote(b), a.segment(0, 8)], |control| control.set_fm_ce_se(0));
    says(a, b, &["RDMA_WRITE_ONLY 0"]);
    says(b, a, &[]);
    wait(b);
    says(b, a, &["ACK 0"]);
    a.function.tick(Duration::from_secs(1));
    assert_eq!((a.completions(), a.function.next_deadline()), (vec![], None));
}

#[test]
fn the_shortcut_for_short_messages_sends_what_the_general_path_sends() {
    for len in [1, 2, 3, 8, 9, MTU] {
        // A fence, with no read to wait for, changes nothing but the path.
        let [short, general] = [CTRL_CQ_UPDATE, CTRL_CQ_UPDATE | CTRL_FENCE].map(|flags| {
            let (a, b) = &mut Driver::pair();
            fill(a);
            a.post_changed(SendOpcode::SEND, &[a.segment(1, len)], |control| control.set_fm_ce_se(flags));
            a.post_changed(SendOpcode::RDMA_WRITE, &[remote(b), a.segment(1, len)], |control| {
                control.set_fm_ce_se(flags)
            });
            sent(a)
        });
        assert_eq!((short.len(), &short), (2, &general));
    }
}
