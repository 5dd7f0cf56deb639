//! A WQE that follows a like one is not decoded again. It must fare just as it would after any other.

use hwmodel::cmd::DestroyMkeyIn;
use hwmodel::cqe::Syndrome;
use hwmodel::roce::Bth;
use hwmodel::wqe::{CTRL_CQ_UPDATE, CTRL_SOLICITED, DataSegment, INLINE_SEG, RemoteSegment, SendOpcode};
use hwmodel::{Layout, Mkey};

use crate::dialogues::{BTH_AT, remote, sent, settle, wait};
use crate::driver::{DATA, Driver};

type Request = (SendOpcode, u8, Vec<[u8; 16]>);

fn inline(len: usize, byte: u8) -> Vec<[u8; 16]> {
    let mut bytes = [&(INLINE_SEG | len as u32).to_be_bytes()[..], &vec![byte; len]].concat();
    bytes.resize(bytes.len().next_multiple_of(16), 0xff);
    bytes.as_chunks().0.to_vec()
}

/// Pairs of these differ in one thing only. `salt` changes what a template must not keep.
fn requests(a: &Driver, b: &Driver, salt: u8) -> Vec<Request> {
    let pointer = |len| a.segment(salt.into(), len);
    let terminated = DataSegment(pointer(8)).set_lkey(Mkey::TERMINATOR).0;
    let lists = [
        vec![],
        inline(0, salt),
        inline(7, salt),
        inline(8, salt),
        inline(70, salt),
        vec![pointer(8)],
        vec![pointer(9)],
        vec![terminated],
        vec![pointer(8), pointer(3 + u32::from(salt))],
        vec![inline(8, salt)[0], pointer(3 + u32::from(salt))],
        vec![pointer(300)],
    ];
    let target = *RemoteSegment(remote(b)).set_raddr(DATA + u64::from(salt));
    let of_list = |list: Vec<_>| {
        let write = [&[target.0], &list[..]].concat();
        [
            (SendOpcode::SEND, 0, list.clone()),
            (SendOpcode::SEND, CTRL_SOLICITED, list.clone()),
            (SendOpcode::SEND_IMM, 0, list),
            (SendOpcode::RDMA_WRITE_IMM, 0, write),
        ]
    };
    lists.into_iter().flat_map(of_list).collect()
}

/// Its frames, without their sequence numbers.
fn frames_of(driver: &mut Driver, (opcode, flags, segments): &Request, immediate: u32) -> Vec<Vec<u8>> {
    driver.post_changed(*opcode, segments, |control| control.set_fm_ce_se(*flags).set_imm(immediate));
    let mut frames = sent(driver);
    frames.iter_mut().for_each(|frame| frame[BTH_AT + Bth::SIZE - 3..][..3].fill(0));
    frames
}

#[test]
fn a_request_makes_the_same_frames_whatever_came_before_it() {
    let pair = || {
        let (mut a, b) = Driver::pair();
        a.write(DATA, &(0..400).map(|at| at as u8).collect::<Vec<_>>());
        (a, b)
    };
    let (a, b) = pair();
    for second in requests(&a, &b, 2) {
        let alone = frames_of(&mut pair().0, &second, 2);
        assert!(!alone.is_empty());
        for first in requests(&a, &b, 1) {
            let (mut a, _) = pair();
            frames_of(&mut a, &first, 1);
            assert_eq!(frames_of(&mut a, &second, 2), alone, "{second:?} after {first:?}");
        }
    }
}

#[test]
fn a_key_that_was_used_last_is_still_refused_once_it_is_gone() {
    for at_receiver in [false, true] {
        let (mut a, mut b) = Driver::pair();
        (0..4).for_each(|_| b.receive(0, 8));
        for round in 0..4 {
            if round == 3 {
                let owner = if at_receiver { &mut b } else { &mut a };
                owner.run(DestroyMkeyIn::new().set_mkey_index(owner.key.index()), &[]).unwrap();
            }
            a.post(SendOpcode::SEND, &[a.segment(0, 8)]);
            settle(&mut a, &mut b);
        }
        let failed = if at_receiver { &mut b } else { &mut a };
        assert_eq!(failed.completions(), [Ok(8), Ok(8), Ok(8), Err(Syndrome::LOCAL_PROT_ERR)]);
    }
}

#[test]
fn unsignalled_messages_are_sent_again_from_the_first_that_was_lost() {
    let (mut a, mut b) = Driver::pair();
    for number in 0..6 {
        b.receive(number * 8, 8);
        let flags = if number == 5 { CTRL_CQ_UPDATE } else { 0 };
        a.post_changed(SendOpcode::SEND, &inline(8, number as u8), |control| control.set_fm_ce_se(flags));
    }
    sent(&mut a).iter().take(2).for_each(|frame| b.function.receive(frame));
    wait(&mut b);
    settle(&mut a, &mut b);
    wait(&mut a);
    let again = sent(&mut a);
    assert_eq!(again.len(), 4);
    again.iter().for_each(|frame| b.function.receive(frame));
    settle(&mut a, &mut b);
    assert_eq!((a.completions(), b.completions().len()), (vec![Ok(8)], 6));
    assert_eq!(b.bytes(DATA, 48), (0..48).map(|at| at / 8).collect::<Vec<u8>>());
}

#[test]
fn a_key_that_goes_before_a_retry_fails_its_own_message_and_not_the_one_before() {
    let (mut a, mut b) = Driver::pair();
    (0..2).for_each(|_| b.receive(0, 8));
    a.post(SendOpcode::SEND, &inline(8, 1));
    a.post(SendOpcode::SEND, &[a.segment(0, 8)]);
    sent(&mut a).iter().for_each(|frame| b.function.receive(frame));
    assert_eq!(sent(&mut b).len(), 1, "the acknowledgement that is lost");
    a.run(DestroyMkeyIn::new().set_mkey_index(a.key.index()), &[]).unwrap();
    wait(&mut a);
    settle(&mut a, &mut b);
    assert_eq!(a.completions(), [Ok(8), Err(Syndrome::LOCAL_PROT_ERR)]);
}
