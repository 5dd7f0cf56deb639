//! Commands that only other people's drivers send.

use std::net::Ipv4Addr;

use hwmodel::cmd::*;
use hwmodel::context::{Cqc, Eqc};
use hwmodel::{Iova, Layout};

use super::{Executor, Firmware, Stage};
use crate::device::Nic;
use crate::device::roce::Engine;

fn with_running_function(options: &str, test: impl FnOnce(&mut Executor)) {
    let mut nic = Nic::new(options.parse::<crate::Config>().unwrap().as_ref(), Ipv4Addr::new(127, 1, 2, 3));
    let mut firmware = Firmware { stage: Stage::Initialised, ..Firmware::new(&nic) };
    test(&mut Executor {
        firmware: &mut firmware,
        nic: &mut nic,
        engine: &mut Engine::new(0, Default::default()),
    });
}

fn run<C: Command>(executor: &mut Executor, command: &C, pages: &[u64]) -> Result<C::Output, Status> {
    let mut input = command.as_bytes().to_vec();
    input[..2].copy_from_slice(&C::OPCODE.0.to_be_bytes());
    input.extend(pages.iter().flat_map(|page| page.to_be_bytes()));
    let output = executor.execute(&input, C::Output::SIZE).unwrap();
    match CommandOut::from_prefix(&output).status() {
        Status::OK => Ok(C::Output::from_prefix(&output)),
        status => Err(status),
    }
}

fn one_page_umem(executor: &mut Executor, page_offset: u32, pages: &[u64]) -> Result<u32, Status> {
    let umem = *Umem::new().set_num_of_mtt(1).set_page_offset(page_offset);
    run(executor, CreateUmemIn::new().set_umem(umem), pages).map(|made| made.umem_id())
}

#[test]
fn a_umem_must_list_its_pages_and_start_in_the_first() {
    with_running_function("", |executor| {
        assert_eq!(one_page_umem(executor, 0, &[]), Err(Status::BAD_INP_LEN_ERR));
        assert_eq!(one_page_umem(executor, 4096, &[0x1000 | MTT_READ]), Err(Status::BAD_PARAM_ERR));
    });
}

#[test]
fn a_queue_must_fit_its_umems_and_then_holds_them() {
    with_running_function("", |executor| {
        let uar = run(executor, &AllocUarIn::new(), &[]).unwrap().uar();
        let eq = *CreateEqIn::new().set_eq_context_entry(*Eqc::new().set_uar_page(uar));
        let eqn = run(executor, &eq, &[0x1000]).unwrap().eq_number();
        let ring = one_page_umem(executor, 0, &[0x2000 | MTT_READ | MTT_WRITE]).unwrap();
        let dbrec = one_page_umem(executor, 4088, &[0x3000 | MTT_READ]).unwrap();
        let mut create = |ring, ring_offset, record_offset| {
            let mut context = Cqc::new();
            context.set_uar_page(uar).set_c_eqn_or_apu_element(eqn.into()).set_log_cq_size(6);
            context.set_dbr_umem_valid(true).set_dbr_umem_id(dbrec).set_dbr_addr(Iova(record_offset));
            let mut command = CreateCqIn::new();
            command.set_cq_umem_valid(true).set_cq_umem_id(ring).set_cq_umem_offset(ring_offset);
            run(executor, command.set_cq_context(context), &[]).map(|made| made.cqn())
        };
        assert_eq!(create(0, 0, 0), Err(Status::BAD_RES_ERR));
        assert_eq!(create(dbrec, 0, 0), Err(Status::BAD_PARAM_ERR));
        assert_eq!(create(ring, 64, 0), Err(Status::BAD_INP_LEN_ERR));
        assert_eq!(create(ring, 0, 4), Err(Status::BAD_INP_LEN_ERR));
        let cqn = create(ring, 0, 0).unwrap();

        let destroy_both = |executor: &mut Executor| {
            [ring, dbrec].map(|id| run(executor, DestroyUmemIn::new().set_umem_id(id), &[]).err())
        };
        assert_eq!(destroy_both(executor), [Some(Status::BAD_RES_STATE_ERR); 2]);
        run(executor, DestroyCqIn::new().set_cqn(cqn), &[]).unwrap();
        assert_eq!(destroy_both(executor), [None; 2]);
    });
}

fn get(executor: &mut Executor, attribute: u16, vport: u32) -> Result<Smp, Status> {
    let mut packet = Smp::new();
    packet.set_base_version(MAD_BASE_VERSION).set_mgmt_class(MAD_CLASS_SUBNET).set_class_version(1);
    packet.set_method(MAD_GET).set_attr_id(attribute).set_attr_mod(vport);
    run(executor, MadIfcIn::new().set_port(1).set_mad(packet.0), &[])
        .map(|out| Smp(out.response_mad_packet()))
}

/// Linux does not register a port that cannot answer this.
#[test]
fn an_ethernet_port_has_partition_keys_too() {
    with_running_function("eth", |executor| assert!(run(executor, &QueryHcaVportPkeyIn::new(), &[]).is_ok()));
}

#[test]
fn port_info_follows_the_port_and_nothing_else_is_answered() {
    with_running_function("ib,pf", |executor| {
        for (up, state) in [(false, IB_PORT_DOWN), (true, IB_PORT_ACTIVE)] {
            executor.nic.change_vport(|vport| vport.admin_up = up);
            let answer = get(executor, MAD_PORT_INFO, 1).unwrap();
            let info = PortInfo::from_prefix(&answer.data());
            assert_eq!((answer.method(), answer.status()), (MAD_GET_RESPONSE, 0));
            assert_eq!((info.port_state(), info.lid()), (state, 0x0203));
        }
        assert_eq!(get(executor, MAD_PORT_INFO, 2).unwrap().status(), MAD_BAD_VALUE);
        assert_eq!(get(executor, 0x7777, 1).unwrap().status(), MAD_UNSUPPORTED);
    });
    with_running_function("eth", |executor| {
        assert_eq!(get(executor, MAD_PORT_INFO, 1), Err(Status::BAD_PARAM_ERR));
    });
}
