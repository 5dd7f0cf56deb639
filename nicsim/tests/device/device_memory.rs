//! Memory on the card: allocating it, and reaching it through the BAR and through keys.

use hwmodel::cmd::{AllocMemicIn, DeallocMemicIn, Status};
use hwmodel::context::ACCESS_MODE_MEMIC;
use hwmodel::cqe::Syndrome;
use hwmodel::uar;
use hwmodel::wqe::{AtomicSegment, ControlSegment, DataSegment, RemoteSegment, SendOpcode};
use nicsim::BAR_BYTES;

use crate::dialogues::{remote, settle};
use crate::driver::{DATA, Driver, RECORDS};

const START: u64 = BAR_BYTES - 0x10000;

fn allocate(driver: &mut Driver, start: u64, len: u32, log_alignment: u8) -> Result<u64, Status> {
    let mut command = *AllocMemicIn::new().set_range_start_addr(start).set_range_size(4096);
    command.set_memic_size(len).set_log_memic_addr_alignment(log_alignment);
    driver.run(&command, &[]).map(|answer| answer.memic_start_addr())
}

fn free(driver: &mut Driver, start: u64, len: u32) -> Result<(), Status> {
    driver.run(DeallocMemicIn::new().set_memic_start_addr(start).set_memic_size(len), &[]).map(drop)
}

#[test]
fn allocations_are_aligned_do_not_overlap_and_stay_in_their_range() {
    let mut driver = Driver::open(1);
    assert_eq!(allocate(&mut driver, START, 64, 0), Ok(START));
    assert_eq!(allocate(&mut driver, START, 128, 2), Ok(START + 256));
    assert_eq!(allocate(&mut driver, START, 192, 0), Ok(START + 64));
    assert_eq!(allocate(&mut driver, START, 4096 - 320, 0), Err(Status::NO_RES_ERR));
    assert_eq!(allocate(&mut driver, START, 100, 0), Err(Status::BAD_PARAM_ERR));
    assert_eq!(allocate(&mut driver, BAR_BYTES - 64, 64, 0), Err(Status::BAD_PARAM_ERR));
    assert_eq!(free(&mut driver, START + 256, 64), Err(Status::BAD_RES_ERR));
    assert_eq!(free(&mut driver, START + 256, 128), Ok(()));
    assert_eq!(allocate(&mut driver, START, 4096 - 256, 0), Ok(START + 256));
}

#[test]
fn a_peer_and_the_host_see_the_same_bytes_until_they_are_freed() {
    let (mut a, mut b) = Driver::pair();
    let start = allocate(&mut b, START, 64, 0).unwrap();
    let mut context = b.key_context();
    context.set_access_mode_4_2(ACCESS_MODE_MEMIC >> 2).set_access_mode_1_0(ACCESS_MODE_MEMIC);
    assert_eq!(b.register(*context.set_start_addr(start + 16).set_length(49)), Err(Status::BAD_PARAM_ERR));
    let key = b.register(*context.set_length(48)).unwrap();
    let at = |address| RemoteSegment::new().set_rkey(key).set_raddr(address).0;

    b.function.bar_write(start + 16, &40u64.to_ne_bytes());
    a.write(DATA, b"sent");
    a.post(SendOpcode::RDMA_WRITE, &[at(8), a.segment(0, 4)]);
    a.post(SendOpcode::ATOMIC_FA, &[at(0), AtomicSegment::new().set_swap_add(2).0, a.segment(8, 8)]);
    settle(&mut a, &mut b);
    a.post(SendOpcode::RDMA_READ, &[at(0), a.segment(16, 12)]);
    settle(&mut a, &mut b);
    let mut seen = [0; 12];
    b.function.bar_read(start + 16, &mut seen);
    assert_eq!(seen[..], [&42u64.to_ne_bytes()[..], b"sent"].concat());
    assert_eq!(a.bytes(DATA + 16, 12), seen);
    assert!(a.completions().iter().all(Result::is_ok));

    free(&mut b, start, 64).unwrap();
    a.post(SendOpcode::RDMA_WRITE, &[at(8), a.segment(0, 4)]);
    settle(&mut a, &mut b);
    assert_eq!(a.completions(), [Err(Syndrome::REMOTE_ACCESS_ERR)]);
    b.assert_explained("has been freed");
}

#[test]
fn a_wqe_does_not_overtake_the_writes_that_come_before_its_doorbell() {
    let (mut a, mut b) = Driver::pair();
    let start = allocate(&mut a, START, 64, 0).unwrap();
    let mut context = *a.key_context().set_start_addr(start).set_length(64);
    context.set_access_mode_4_2(ACCESS_MODE_MEMIC >> 2).set_access_mode_1_0(ACCESS_MODE_MEMIC);
    let source = DataSegment::new().set_lkey(a.register(context).unwrap()).set_byte_count(4).0;
    for _ in 0..2 {
        a.write_wqe(SendOpcode::RDMA_WRITE, &[remote(&b), source], |control| control);
    }
    // The record counts both, while the second one's data and doorbell are still on their way.
    a.write(RECORDS + uar::RECORD_SEND as u64, &2u32.to_be_bytes());
    for (index, data) in [(0, b"old!"), (1, b"new!")] {
        a.function.bar_write(start, data);
        let doorbell = ControlSegment::new().set_qpn(a.qpn).set_wqe_index(index).0;
        a.function.bar_write(u64::from(a.uar) * 4096 + uar::SEND_DOORBELL, &doorbell[..8]);
        settle(&mut a, &mut b);
        assert_eq!(b.bytes(DATA, 4), data);
    }
}
