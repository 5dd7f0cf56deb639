//! Ethernet's commands: what they refuse, and what keeps an object alive.

use hwmodel::cmd::*;

use super::interface::*;
use crate::driver::{Driver, SPARE};

type Attempt = fn(&mut Interface) -> Result<(), Status>;

fn run<C: Command>(a: &mut Interface, command: impl FnOnce(&Interface) -> C) -> Result<(), Status> {
    let command = command(a);
    a.run(&command, &[]).map(drop)
}

fn sq(a: &mut Interface, change: fn(&mut Sqc) -> &mut Sqc) -> Result<(), Status> {
    let context = *change(&mut a.sq_context());
    a.run(CreateSqIn::new().set_ctx(context), &SPARE.to_be_bytes()).map(drop)
}

fn rq(a: &mut Interface, change: fn(&mut Rqc) -> &mut Rqc) -> Result<(), Status> {
    let context = *change(&mut a.rq_context(0));
    a.run(CreateRqIn::new().set_ctx(context), &SPARE.to_be_bytes()).map(drop)
}

fn create_tir(a: &mut Interface, change: fn(&mut Tirc) -> &mut Tirc) -> Result<(), Status> {
    let mut context = *Tirc::new().set_transport_domain(a.domain).set_inline_rqn(a.rqns[0]);
    run(a, |_| *CreateTirIn::new().set_ctx(*change(&mut context)))
}

fn vport(a: &mut Interface, context: &NicVportContext) -> Result<(), Status> {
    modify_vport(a, ModifyNicVportFieldSelect::new().set_mtu(true).set_addresses_list(true), context, &[])
        .map(drop)
}

/// An entry in a new group of indices 1 and 2, which matches a port's high byte.
fn flow(a: &mut Interface, index: u32, port: u16, destinations: &[[u8; 8]]) -> Result<(), Status> {
    let group = a.flow_group(a.table, [1, 2], MatchHeaders::new().set_udp_dport(0xff00)).unwrap();
    a.set_entry(entry(a.table, group, index, MatchHeaders::new().set_udp_dport(port)), destinations)
}

fn assert_refused(status: Status, cases: &[(Attempt, &str)]) {
    for (attempt, words) in cases {
        let mut a = Interface::open(1);
        assert_eq!(attempt(&mut a), Err(status), "{words}");
        a.assert_explained(words);
    }
}

#[test]
fn a_bad_parameter_is_named() {
    let cases: &[(Attempt, _)] = &[
        (|a| sq(a, |c| c.set_state(WqState::RDY)), "must be in state RST"),
        (|a| sq(a, |c| c.set_tis_lst_sz(2)), "can have one TIS"),
        (|a| sq(a, |c| c.set_reg_umr(true)), "UMRs on an SQ"),
        (|a| sq(a, |c| c.set_wq(*c.wq().set_log_wq_stride(5))), "stride is 64"),
        (|a| sq(a, |c| c.set_wq(*c.wq().set_log_wq_sz(16))), "log_wq_sz is 16"),
        (|a| rq(a, |c| c.set_wq(*c.wq().set_wq_type(0))), "only cyclic"),
        (|a| rq(a, |c| c.set_wq(*c.wq().set_log_wq_stride(3))), "room for a data segment"),
        (|a| rq(a, |c| c.set_wq(*c.wq().set_log_wq_stride(10))), "log_wq_stride is 10"),
        (|a| a.move_sq(WqState::RDY, WqState(2)), "there is no state"),
        (|a| run(a, |a| *ModifySqIn::new().set_sqn(a.sqn).set_modify_bitmask(1)), "only an SQ's state"),
        (|a| run(a, |a| *ModifyRqIn::new().set_rqn(a.rqns[0]).set_modify_bitmask(4)), "only an RQ's state"),
        (|a| create_tir(a, |c| c.set_disp_type(Dispatch(2))), "no disp_type"),
        (|a| create_tir(a, |c| c.set_rx_hash_fn(HashFunction(3))), "no rx_hash_fn"),
        (|a| a.rqt(4, &[a.rqns[0]; 3]).map(drop), "power of two up to 4"),
        (|a| a.rqt(4, &[]).map(drop), "power of two up to 4"),
        (|a| a.rqt(512, &[a.rqns[0]]).map(drop), "can have 256 entries"),
        (|a| run(a, |_| *CreateFlowTableIn::new().set_table_type(1)), "only tables for receiving"),
        (|a| a.flow_table(9, Some(a.table)).map(drop), "level 9 cannot lead to one of level 9"),
        (|a| flow(a, 1, 0, &[table(a.table)]), "level 9 cannot lead to one of level 9"),
        (|a| a.flow_group(a.table, [1, 16], &MatchHeaders::new()).map(drop), "no range 1 to 16"),
        (|a| a.flow_group(a.table, [0, 3], &MatchHeaders::new()).map(drop), "belong to another group"),
        (|a| a.flow_group(a.table, [1, 1], &MatchHeaders([0xff; _])).map(drop), "cannot be matched"),
        (|a| flow(a, 3, 0, &[]), "outside its group's 1..=2"),
        (|a| flow(a, 1, 0x101, &[]), "bits outside its group's mask"),
        (|a| flow(a, 1, 0, &[[0; 8]]), "only to TIRs and to one table"),
        (|a| vport(a, NicVportContext::new().set_mtu(10_001)), "the largest MTU is 10000"),
        (|a| vport(a, NicVportContext::new().set_allowed_list_size(129)), "the limit is 128"),
        (|a| vport(a, NicVportContext::new().set_allowed_list_type(AddressList(3))), "no list of type"),
    ];
    assert_refused(Status::BAD_PARAM_ERR, cases);
    let cases: &[(Attempt, _)] = &[
        (|a| sq(a, |c| c.set_wq(*c.wq().set_log_wq_sz(7))), "do not hold 8192 bytes"),
        (|a| vport(a, NicVportContext::new().set_allowed_list_size(1)), "0 bytes follow"),
    ];
    assert_refused(Status::BAD_INP_LEN_ERR, cases);
}

#[test]
fn an_object_that_does_not_exist_is_named() {
    let cases: &[(Attempt, _)] = &[
        (|a| run(a, |_| CreateTisIn::new()), "transport domain 0x0 does"),
        (|a| sq(a, |c| c.set_tis_num_0(1)), "TIS 0x1 does"),
        (|a| sq(a, |c| c.set_wq(*c.wq().set_uar_page(1))), "UAR 0x1 does"),
        (|a| rq(a, |c| c.set_cqn(1)), "CQ 0x1 does"),
        (|a| rq(a, |c| c.set_wq(*c.wq().set_pd(1))), "PD 0x1 does"),
        (|a| rq(a, |c| c.set_counter_set_id(1)), "counter set 0x1 does"),
        (|a| create_tir(a, |c| c.set_inline_rqn(1)), "RQ 0x1 does"),
        (|a| create_tir(a, |c| c.set_disp_type(Dispatch::INDIRECT)), "RQT 0x0 does"),
        (|a| a.rqt(1, &[a.sqn]).map(drop), "RQ 0x"),
        (|a| flow(a, 1, 0, &[tir(1)]), "TIR 0x1 does"),
        (|a| run(a, |_| SetFlowTableRootIn::new()), "flow table 0x0 does"),
        (|a| run(a, |a| *DeleteFteIn::new().set_table_id(a.table).set_flow_index(1)), "has no entry 1"),
    ];
    assert_refused(Status::BAD_RES_ERR, cases);
}

#[test]
fn a_change_must_start_from_the_state_that_the_object_is_in() {
    let cases: &[(Attempt, _)] = &[
        (|a| a.move_sq(WqState::RST, WqState::RDY), "the SQ is in state RDY, not RST"),
        (
            |a| a.move_rq(0, WqState::RDY, WqState::ERR).and(a.move_rq(0, WqState::ERR, WqState::RDY)),
            "be reset",
        ),
        (|a| a.set_entry(entry(a.table, a.group, 0, &MatchHeaders::new()), &[]), "entry 0 is in use"),
    ];
    assert_refused(Status::BAD_RES_STATE_ERR, cases);
}

#[test]
fn infiniband_has_no_ethernet_objects() {
    let mut driver = Driver::open(1);
    assert_eq!(driver.run(&AllocTransportDomainIn::new(), &[]), Err(Status::BAD_PARAM_ERR));
    assert_eq!(driver.run(&CreateFlowTableIn::new(), &[]), Err(Status::BAD_PARAM_ERR));
    driver.assert_explained("the port is InfiniBand");
}

#[test]
fn an_object_stays_while_another_uses_it_and_none_is_left_in_the_end() {
    let mut a = Interface::open(1);
    let rqtn = a.rqt(2, &[a.rqns[1], a.rqns[1]]).unwrap();
    let mut modify = *ModifyRqtIn::new().set_rqtn(rqtn).set_rqn_list(true);
    let rqn = a.rqns[0].to_be_bytes();
    a.run(modify.set_ctx(*Rqtc::new().set_rqt_actual_size(1)), &rqn).unwrap();
    let hashing = a.tir(*Tirc::new().set_disp_type(Dispatch::INDIRECT).set_indirect_table(rqtn));
    let last = a.flow_table(11, None).unwrap();
    let middle = a.flow_table(10, Some(last)).unwrap();
    a.forward_to(&[tir(hashing), table(middle)]);
    let (root, group, domain, tisn, cqn) = (a.table, a.group, a.domain, a.tisn, a.queue_cqn);
    for queue in 0..4 {
        let destroy_rq = *DestroyRqIn::new().set_rqn(a.rqns[queue]);
        assert_eq!(a.run(&destroy_rq, &[]), Err(Status::BAD_RES_STATE_ERR));
        a.must(|a| *DestroyTirIn::new().set_tirn(a.tirns[queue]));
        assert_eq!(a.run(&destroy_rq, &[]).is_ok(), queue > 0);
    }

    // Each is refused until the one at the given place, which uses it, has gone.
    type Step<'a> = &'a dyn Fn(&mut Interface) -> Result<(), Status>;
    let destroy_table = |a: &mut Interface, id| run(a, |_| *DestroyFlowTableIn::new().set_table_id(id));
    let steps: [(Step, Option<usize>); 12] = [
        (&|a| run(a, |_| *DeleteFteIn::new().set_table_id(root)), None),
        (&|a| run(a, |_| *DestroyFlowGroupIn::new().set_table_id(root).set_group_id(group)), Some(0)),
        (&|a| destroy_table(a, root), Some(1)),
        (&|a| destroy_table(a, middle), Some(0)),
        (&|a| destroy_table(a, last), Some(3)),
        (&|a| run(a, |_| *DestroyTirIn::new().set_tirn(hashing)), Some(0)),
        (&|a| run(a, |_| *DestroyRqtIn::new().set_rqtn(rqtn)), Some(5)),
        (&|a| run(a, |a| *DestroyRqIn::new().set_rqn(a.rqns[0])), Some(6)),
        (&|a| run(a, |a| *DestroySqIn::new().set_sqn(a.sqn)), None),
        (&|a| run(a, |_| *DestroyTisIn::new().set_tisn(tisn)), Some(8)),
        (&|a| run(a, |_| *DeallocTransportDomainIn::new().set_transport_domain(domain)), Some(9)),
        (&|a| run(a, |_| *DestroyCqIn::new().set_cqn(cqn)), Some(8)),
    ];
    for (at, (step, _)) in steps.iter().enumerate() {
        for (held, _) in steps.iter().filter(|(_, user)| *user >= Some(at)) {
            assert_eq!(held(&mut a), Err(Status::BAD_RES_STATE_ERR), "before step {at}");
            a.assert_explained("objects still use");
        }
        step(&mut a).unwrap();
    }
    a.must(|a| *DestroyMkeyIn::new().set_mkey_index(a.buffer_key.index()));
    assert_eq!(a.function.resource_counts().objects, Driver::open(1).function.resource_counts().objects);
}

#[test]
fn a_reset_leaves_nothing() {
    let mut a = Interface::open(1);
    a.function.reset();
    assert_eq!(a.function.resource_counts().objects, 0);
}
