//! Mistakes in commands get firmware's status, and an explanation.

use hwmodel::caps::{CapType, HcaCap};
use hwmodel::cmd::*;
use hwmodel::cmdq::DeliveryStatus;
use hwmodel::context::Eqc;
use hwmodel::eqe::{Eqe, EventType};
use hwmodel::wqe::SendOpcode;
use hwmodel::{Iova, Layout, Qpn, pci};

use crate::dialogues::settle;
use crate::driver::{COMMANDS, Driver, FIRMWARE_PAGES, MEMORY_BYTES, SPARE};

fn header(opcode: Opcode) -> [u8; 16] {
    CommandIn::new().set_opcode(opcode).0
}

#[test]
fn bring_up_must_go_in_order() {
    let mut driver = Driver::attach(1);
    assert_eq!(driver.run(&AllocPdIn::new(), &[]), Err(Status::BAD_SYS_STATE_ERR));
    driver.run(&EnableHcaIn::new(), &[]).unwrap();
    assert_eq!(driver.run(&InitHcaIn::new(), &[]), Err(Status::BAD_SYS_STATE_ERR));
    driver.assert_explained("SET_ISSI");
    driver.run(SetIssiIn::new().set_current_issi(1), &[]).unwrap();
    assert_eq!(driver.run(&InitHcaIn::new(), &[]), Err(Status::NO_RES_ERR));
    driver.assert_explained("firmware has 0 pages");
}

#[test]
fn firmware_keeps_its_pages_until_tear_down_and_notices_a_changed_one() {
    let mut driver = Driver::open(1);
    let take = *ManagePagesIn::new().set_op_mod(PageOperation::TAKE.0).set_input_num_entries(32);
    let held = driver.function.resource_counts().firmware_pages;
    assert_eq!(driver.run(&take, &[]).unwrap().output_num_entries(), 0);

    driver.write(FIRMWARE_PAGES, b"mine");
    driver.run(&TeardownHcaIn::new(), &[]).unwrap();
    driver.assert_explained("destroyed 6 objects");
    assert_eq!(driver.run(&DisableHcaIn::new(), &[]), Err(Status::BAD_SYS_STATE_ERR));
    assert_eq!(driver.run(&take, &[]).unwrap().output_num_entries() as usize, held);
    driver.assert_explained("page 0x10000 was changed");
    driver.run(&DisableHcaIn::new(), &[]).unwrap();
}

#[test]
fn a_function_receives_for_its_next_driver() {
    let (mut a, mut b) = (Driver::open(1), Driver::open(2));
    b.run(&TeardownHcaIn::new(), &[]).unwrap();
    b.run(ManagePagesIn::new().set_op_mod(PageOperation::TAKE.0).set_input_num_entries(32), &[]).unwrap();
    let mut b = b.initialise();
    a.connect(2, b.qpn);
    b.connect(1, a.qpn);
    b.receive(0, 8);
    a.post(SendOpcode::SEND, &[a.segment(0, 8)]);
    settle(&mut a, &mut b);
    assert_eq!(b.completions(), [Ok(8)]);
}

#[test]
fn a_reserved_bit_is_refused_in_a_command_and_in_its_context() {
    let mut driver = Driver::open(1);
    let mut command = AllocPdIn::new();
    command.0[15] = 1;
    assert_eq!(driver.run(&command, &[]), Err(Status::BAD_PARAM_ERR));
    driver.assert_explained("reserved bit 0x7f");

    let mut key = driver.key_context();
    key.0[0] |= 0x80;
    assert_eq!(driver.register(key), Err(Status::BAD_PARAM_ERR));
    driver.assert_explained("mkc");
}

#[test]
fn a_key_needs_what_a_card_needs() {
    let mut driver = Driver::open(1);
    let key = driver.key_context();
    assert_eq!(driver.register(*{ key }.set_qpn(Qpn(0))), Err(Status::BAD_PARAM_ERR));
    assert_eq!(driver.register(*{ key }.set_lr(false)), Err(Status::BAD_PARAM_ERR));
    assert_eq!(driver.register(*{ key }.set_lw(false)), Err(Status::BAD_PARAM_ERR));
    assert_eq!(driver.register(*{ key }.set_pd(1)), Err(Status::BAD_RES_ERR));
    let paged = *{ key }.set_access_mode_1_0(hwmodel::context::ACCESS_MODE_MTT);
    assert_eq!(driver.register(paged), Err(Status::BAD_PARAM_ERR));
    driver.assert_explained("in a key it is absolute");
    assert_eq!(driver.register(*{ paged }.set_log_page_size(12)), Err(Status::BAD_INP_LEN_ERR));
}

#[test]
fn a_queue_pair_cannot_skip_a_state() {
    let mut driver = Driver::open(1);
    let (qpn, context) = (driver.qpn, driver.qp_context());
    assert_eq!(
        driver.run(Rtr2rtsQpIn::new().set_qpn(qpn).set_qpc(context), &[]),
        Err(Status::BAD_QP_STATE_ERR)
    );
    driver.assert_explained("is in state RST, not RTR");
    assert_eq!(
        driver.run(Rst2initQpIn::new().set_qpn(qpn).set_qpc(context), &[]),
        Err(Status::BAD_PARAM_ERR)
    );
    driver.assert_explained("vhca_port_num");
}

#[test]
fn an_object_in_use_cannot_be_destroyed() {
    let mut driver = Driver::open(1);
    let destroy_cq = *DestroyCqIn::new().set_cqn(driver.cqn);
    assert_eq!(driver.run(&destroy_cq, &[]), Err(Status::BAD_RES_STATE_ERR));
    assert_eq!(driver.run(DeallocPdIn::new().set_pd(driver.pd), &[]), Err(Status::BAD_RES_STATE_ERR));
    driver.run(DestroyQpIn::new().set_qpn(driver.qpn), &[]).unwrap();
    driver.run(&destroy_cq, &[]).unwrap();
    assert_eq!(driver.run(&destroy_cq, &[]), Err(Status::BAD_RES_ERR));
}

/// Linux does this when a process exits.
#[test]
fn a_uar_can_be_freed_before_its_queues() {
    let mut driver = Driver::open(1);
    driver.run(DeallocUarIn::new().set_uar(driver.uar), &[]).unwrap();
    driver.run(DestroyQpIn::new().set_qpn(driver.qpn), &[]).unwrap();
    driver.run(DestroyCqIn::new().set_cqn(driver.cqn), &[]).unwrap();
}

/// Linux polls for that command, and has forgotten it by the time that it reads the queue.
#[test]
fn the_command_that_makes_the_command_eq_gets_no_event() {
    let mut driver = Driver::open(1);
    let mut subscriptions = [0; 32];
    subscriptions[..8].copy_from_slice(&(1u64 << EventType::CMD.0).to_be_bytes());
    let context = *Eqc::new().set_log_eq_size(4).set_uar_page(driver.uar);
    let command = *CreateEqIn::new().set_eq_context_entry(context).set_event_bitmask(subscriptions);
    driver.run(&command, &SPARE.to_be_bytes()).unwrap();
    assert_eq!(Eqe::from_prefix(driver.bytes(SPARE, 64)), Eqe::new());
    driver.run(&NopIn::new(), &[]).unwrap();
    assert_eq!(
        Eqe::from_prefix(driver.bytes(SPARE, 64)),
        *Eqe::new().set_kind(EventType::CMD).set_command_slots(1)
    );
}

#[test]
fn the_capabilities_that_linux_never_sets_start_as_it_expects() {
    let mut driver = Driver::open(1);
    driver.run(QueryHcaCapIn::new().set_op_mod(CapType::GENERAL.current()), &[]).unwrap();
    let caps = HcaCap::from_prefix(driver.output_list());
    assert_eq!((caps.cqe_version(), caps.log_bf_reg_size(), caps.bf()), (1, 9, false));
}

/// Linux 5.10 asks for 18, and warns if it cannot have that.
#[test]
fn the_driver_chooses_the_limit_on_queue_pairs() {
    let set = |log_max_qp| {
        let mut driver = Driver::attach(1);
        driver.run(&EnableHcaIn::new(), &[]).unwrap();
        driver.run(&SetHcaCapIn::new(), &HcaCap::new().set_log_max_qp(log_max_qp).0).map(|_| driver)
    };
    assert!(set(18).is_ok() && set(19).is_err());
    let mut driver = set(0).unwrap().initialise();
    let second = *CreateQpIn::new().set_qpc(driver.qp_context());
    assert_eq!(driver.run(&second, &SPARE.to_be_bytes()), Err(Status::LIM_ERR));
}

#[test]
fn the_host_can_announce_its_services_and_nothing_else() {
    let (mut driver, connection_manager, subnet_manager) = (Driver::open(1), 1 << 16, 1 << 1);
    let mut announce = |bit| {
        let context = *HcaVportContext::new().set_cap_mask1(u32::MAX).set_cap_mask1_field_select(bit);
        driver.run(ModifyHcaVportContextIn::new().set_hca_vport_context(context), &[]).err()
    };
    assert_eq!([connection_manager, subnet_manager].map(&mut announce), [None, Some(Status::BAD_PARAM_ERR)]);
    let context = driver.run(&QueryHcaVportContextIn::new(), &[]).unwrap().hca_vport_context();
    assert_eq!(context.cap_mask1(), connection_manager);
}

#[test]
fn an_unknown_command_gets_a_status() {
    let mut driver = Driver::open(1);
    let output = driver.submit(&header(Opcode(0x7777)), |entry| entry).output_inline();
    assert_eq!(CommandOut(output).status(), Status::BAD_OP_ERR);
    driver.assert_explained("0x7777");
}

#[test]
fn a_bad_entry_or_mailbox_is_not_delivered() {
    let mut driver = Driver::open(1);
    let input = [header(Opcode::NOP), [0; 16]].concat();
    assert_eq!(driver.submit(&input, |entry| entry).status(), DeliveryStatus::OK);
    assert_eq!(driver.submit(&input, |entry| entry.set_kind(0)).status(), DeliveryStatus::CMD_DESCR_ERR);
    assert_eq!(driver.submit(&input, |entry| entry.set_token(9)).status(), DeliveryStatus::TOK_ERR);
    assert_eq!(
        driver.submit(&input, |entry| entry.set_input_length(4)).status(),
        DeliveryStatus::IN_LENGTH_ERR
    );
    let misaligned = driver.submit(&input, |entry| entry.set_input_mailbox(Iova(0x2200)));
    assert_eq!(misaligned.status(), DeliveryStatus::IN_PTR_ALIGN_ERR);
    let unmapped = driver.submit(&input, |entry| entry.set_input_mailbox(Iova(MEMORY_BYTES)));
    assert_eq!(
        (unmapped.status(), driver.function.resource_counts().dma_faults),
        (DeliveryStatus::FW_ERR, 1)
    );
}

#[test]
fn nothing_is_fetched_without_bus_mastering_or_a_mapping() {
    let mut driver = Driver::open(1);
    driver.function.config_write(pci::COMMAND, &pci::COMMAND_MEMORY.to_le_bytes());
    assert!(driver.submit(&header(Opcode::NOP), |entry| entry).ownership());

    let mut driver = Driver::open(1);
    driver.function.dma_unmap(COMMANDS, 4096);
    assert!(driver.submit(&header(Opcode::NOP), |entry| entry).ownership());
    driver.assert_explained("nothing is mapped there");
}
