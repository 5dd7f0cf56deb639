//! An interface's objects: making them, repeating their commands with damage, and checking that they can all go.

use hwmodel::cmd::*;
use hwmodel::cmdq::INLINE_BYTES;
use hwmodel::context::Wq;
use hwmodel::{Layout, Mac, PAGE_SIZE};

use super::{DEPTH, GROUP, GROUP_MAC, Interface, RECEIVE_BYTES, UD, record, ring};
use crate::Reached;
use crate::card::{encode, iova};
use crate::input::Input;

/// The command that destroys what this one has made.
fn undoing(command: &[u8], id: u32) -> Option<Vec<u8>> {
    let opcode = match CommandIn::from_prefix(command).opcode() {
        Opcode::ALLOC_TRANSPORT_DOMAIN => Opcode::DEALLOC_TRANSPORT_DOMAIN,
        Opcode::CREATE_TIS => Opcode::DESTROY_TIS,
        Opcode::CREATE_TIR => Opcode::DESTROY_TIR,
        Opcode::CREATE_RQT => Opcode::DESTROY_RQT,
        Opcode::CREATE_SQ => Opcode::DESTROY_SQ,
        Opcode::CREATE_RQ => Opcode::DESTROY_RQ,
        Opcode::CREATE_FLOW_TABLE => return Some(encode(DestroyFlowTableIn::new().set_table_id(id), &[])),
        Opcode::CREATE_FLOW_GROUP => {
            let table = CreateFlowGroupIn::from_prefix(command).table_id();
            return Some(encode(DestroyFlowGroupIn::new().set_table_id(table).set_group_id(id), &[]));
        }
        Opcode::SET_FLOW_TABLE_ENTRY => {
            let (set, mut delete) = (SetFteIn::from_prefix(command), DeleteFteIn::new());
            return Some(encode(delete.set_table_id(set.table_id()).set_flow_index(set.flow_index()), &[]));
        }
        Opcode::ATTACH_TO_MCG => return Some(encode(&DetachFromMcgIn::from_prefix(command), &[])),
        _ => return None,
    };
    Some([&CommandIn::new().set_opcode(opcode).0[..8], &id.to_be_bytes(), &[0; 4]].concat())
}

fn destination(kind: DestinationType, id: u32) -> [u8; 8] {
    Destination::new().set_destination_type(kind).set_destination_id(id).0
}

impl Interface {
    /// Runs a command. If it succeeds, returns the number of what it has made.
    pub(super) fn attempt(&mut self, command: &[u8]) -> Option<u32> {
        let output = self.card.execute(command, 0x110, |_| ()).output_inline();
        let id = (CommandOut(output).status() == Status::OK).then(|| AllocPdOut(output).pd())?;
        self.undoings.extend(undoing(command, id));
        self.card.ids.extend(Some(id).filter(|&id| id != 0));
        Some(id)
    }

    fn must(&mut self, command: &impl Command, list: &[u8]) -> u32 {
        let command = [&encode(command, &[]), list].concat();
        let id = self.attempt(&command).unwrap_or_else(|| panic!("{:?}", self.card.bus.take_diagnostics()));
        self.commands.push(command);
        id
    }

    fn wq(&self, queue: usize, stride: usize) -> Wq {
        let mut wq = *Wq::new().set_wq_type(WQ_TYPE_CYCLIC).set_pd(self.card.pd).set_uar_page(self.card.uar);
        wq.set_dbr_addr(iova(record(queue))).set_log_wq_sz(DEPTH.ilog2() as u8);
        *wq.set_log_wq_stride(stride.ilog2() as u8)
    }

    /// The command that moves the send queue, which is the first, or a receive queue.
    pub(super) fn moving(&self, queue: usize, from: WqState, to: WqState) -> Vec<u8> {
        let number = self.queues[queue].qpn.0;
        if queue == 0 {
            encode(
                ModifySqIn::new().set_sqn(number).set_sq_state(from).set_ctx(*Sqc::new().set_state(to)),
                &[],
            )
        } else {
            encode(
                ModifyRqIn::new().set_rqn(number).set_rq_state(from).set_ctx(*Rqc::new().set_state(to)),
                &[],
            )
        }
    }

    pub(super) fn join_group(&mut self) {
        self.must(AttachToMcgIn::new().set_qpn(self.card.queues[UD].qpn).set_multicast_gid(GROUP), &[]);
    }

    pub(super) fn create(&mut self, input: &mut Input) {
        let domain = self.must(&AllocTransportDomainIn::new(), &[]);
        self.create_queues(domain);
        let tirs = self.create_tirs(input, domain);
        self.create_tables(tirs);
        let mut select = *ModifyNicVportFieldSelect::new().set_addresses_list(true).set_promisc(true);
        let mut context = *NicVportContext::new().set_allowed_list_type(AddressList::MULTICAST);
        context
            .set_allowed_list_size(1)
            .set_promisc_uc(input.any())
            .set_mtu(1522)
            .set_roce_en(!input.one_in(4));
        select.set_mtu(input.any()).set_roce_en(true);
        let vport = *ModifyNicVportContextIn::new().set_field_select(select).set_nic_vport_context(context);
        self.must(&vport, &MacAddressLayout::from(Mac(GROUP_MAC)).0);
        self.must(&QueryNicVportContextIn::new(), &[]);
        for id in [RegisterId::PAOS, RegisterId::PMTU, RegisterId::PFCC, RegisterId::PPCNT] {
            self.must(AccessRegisterIn::new().set_register_id(id).set_op_mod(REGISTER_READ), &[0, 1, 0, 0]);
        }
    }

    fn create_queues(&mut self, domain: u32) {
        let tisn = self.must(CreateTisIn::new().set_ctx(*Tisc::new().set_transport_domain(domain)), &[]);
        self.must(ModifyTisIn::new().set_tisn(tisn).set_prio(true), &[]);
        for queue in 0..self.queues.len() {
            let (page, cqn) = (iova(ring(queue)).0.to_be_bytes(), self.card.cqn);
            self.queues[queue].qpn.0 = if queue == 0 {
                let mut sq = *Sqc::new().set_cqn(cqn).set_wq(self.wq(queue, PAGE_SIZE / DEPTH));
                sq.set_flush_in_error_en(true).set_tis_lst_sz(1).set_tis_num_0(tisn);
                self.must(CreateSqIn::new().set_ctx(sq), &page)
            } else {
                let mut rq = *Rqc::new().set_cqn(cqn).set_wq(self.wq(queue, RECEIVE_BYTES));
                self.must(
                    CreateRqIn::new().set_ctx(*rq.set_flush_in_error_en(true).set_vsd(queue == 2)),
                    &page,
                )
            };
            self.attempt(&self.moving(queue, WqState::RST, WqState::RDY)).expect("a new queue can start");
            self.commands.extend([WqState::RDY, WqState::ERR].map(|to| self.moving(queue, WqState::RDY, to)));
        }
        self.must(QuerySqIn::new().set_sqn(self.queues[0].qpn.0), &[]);
        self.must(QueryRqIn::new().set_rqn(self.queues[1].qpn.0), &[]);
    }

    /// One that hashes, and one that does not.
    fn create_tirs(&mut self, input: &mut Input, domain: u32) -> [u32; 2] {
        let list = [1, 2].map(|queue| self.queues[queue].qpn.0.to_be_bytes());
        let table = *Rqtc::new().set_rqt_max_size(4).set_rqt_actual_size(2);
        let rqtn = self.must(CreateRqtIn::new().set_rqt_context(table), list.as_flattened());
        self.must(ModifyRqtIn::new().set_rqtn(rqtn).set_rqn_list(true).set_ctx(table), list.as_flattened());
        let mut direct = *Tirc::new().set_transport_domain(domain).set_inline_rqn(self.queues[2].qpn.0);
        let mut hashing = *direct.set_self_lb_block(SELF_LOOPBACK_UNICAST | SELF_LOOPBACK_MULTICAST);
        hashing.set_disp_type(Dispatch::INDIRECT).set_indirect_table(rqtn).set_rx_hash_symmetric(input.any());
        hashing.set_rx_hash_fn(input.pick(&[HashFunction::TOEPLITZ, HashFunction::INVERTED_XOR8]));
        let fields = *HashFields::new().set_ipv6(input.any()).set_selected_fields(0xf);
        hashing.set_rx_hash_toeplitz_key([0x6d; _]).set_rx_hash_field_selector_outer(fields);
        let tirs = [hashing, direct].map(|context| self.must(CreateTirIn::new().set_ctx(context), &[]));
        self.must(
            ModifyTirIn::new().set_tirn(tirs[0]).set_hash(true).set_self_lb_en(true).set_ctx(hashing),
            &[],
        );
        tirs
    }

    /// The root copies UDP to the second TIR, and passes everything on to a table that leads to the first.
    fn create_tables(&mut self, [hashing, direct]: [u32; 2]) {
        let mut context = *FlowTableContext::new().set_log_size(8).set_level(9);
        let last = self.must(CreateFlowTableIn::new().set_flow_table_context(context), &[]);
        context.set_level(1).set_table_miss_action(MissAction::FORWARD).set_table_miss_id(last);
        let root = self.must(CreateFlowTableIn::new().set_flow_table_context(context), &[]);
        let mut modify = *ModifyFlowTableIn::new().set_table_id(root).set_flow_table_context(context);
        self.must(modify.set_modify_field_select(MODIFY_TABLE_MISS), &[]);
        self.must(SetFlowTableRootIn::new().set_table_id(root), &[]);
        let copies =
            [destination(DestinationType::TIR, direct), destination(DestinationType::FLOW_TABLE, last)];
        for (table, protocol, list) in
            [(last, 0, &[destination(DestinationType::TIR, hashing)][..]), (root, 17, &copies)]
        {
            let param = *MatchParam::new().set_outer_headers(*MatchHeaders::new().set_ip_protocol(protocol));
            let mut group = *CreateFlowGroupIn::new().set_table_id(table).set_end_flow_index(3);
            let group =
                self.must(group.set_match_criteria_enable(MATCH_OUTER).set_match_criteria(param), &[]);
            let mut flow = *FlowContext::new().set_group_id(group).set_match_value(param);
            flow.set_action(FlowAction::FORWARD).set_destination_list_size(list.len() as u32);
            let mut entry = *SetFteIn::new().set_table_id(table).set_flow_context(flow);
            self.must(&entry, list.as_flattened());
            self.must(entry.set_op_mod(MODIFY_ENTRY).set_modify_enable_mask(0xff), list.as_flattened());
        }
    }

    /// Repeats or undoes a command. It keeps its opcode, so it makes no key and the guards stand.
    pub(super) fn issue(&mut self, input: &mut Input) {
        let choices = if input.one_in(6) { &self.undoings } else { &self.commands };
        let sound = input.pick(choices);
        let mut command = sound.clone();
        for _ in 0..input.below(3) {
            // Most of a command is reserved, so the damage goes to a word in use or to the next.
            let in_use: Vec<_> =
                (0..command.len() / 4).filter(|word| command[word * 4..][..4] != [0; 4]).collect();
            let at = (input.pick(&in_use) + input.below(2)).clamp(1, command.len() / 4 - 1) * 4;
            match input.below(6) {
                0..3 => input.damage(&mut command[at..at + 4]),
                3 => command[at..at + 4].copy_from_slice(&input.pick(&self.card.ids).to_be_bytes()),
                4 => input.damage(&mut command[4..]),
                _ => command.resize(INLINE_BYTES + input.below(0x500), 0),
            }
        }
        if self.attempt(&command).is_some() && command != sound {
            self.card.reached |= Reached::CHANGED_COMMAND;
        }
    }

    /// Destroys whatever can be, until nothing more can. A wrong count of users leaves something behind.
    pub(super) fn destroy(&mut self) {
        let mut left = std::mem::take(&mut self.undoings);
        left.reverse();
        loop {
            let before = left.len();
            left.retain(|command| self.attempt(command).is_none());
            if left.len() == before {
                return;
            }
        }
    }
}
