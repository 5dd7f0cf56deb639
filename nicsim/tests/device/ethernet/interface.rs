//! An Ethernet function with a send queue, and receive queues of which the first gets every frame.

use std::net::Ipv4Addr;
use std::ops::{Deref, DerefMut};

use hwmodel::cmd::*;
use hwmodel::context::{Cqc, Wq};
use hwmodel::cqe::{Cqe, CqeOpcode, ErrorCqe, Syndrome};
use hwmodel::wqe::{CTRL_CQ_UPDATE, ControlSegment, DataSegment, SendOpcode};
use hwmodel::{Gid, Iova, Layout, Mac, Mkey, Qpn, uar};

use crate::dialogues::sent;
use crate::driver::{Driver, RECORDS};

const CQ: u64 = 0x30000;
const CQ_ENTRIES: u32 = 64;
pub const SEND_RING: u64 = 0x31000;
/// A page for each receive queue.
pub const RECEIVE_RINGS: u64 = 0x32000;
const OUTGOING: u64 = 0x36000;
/// Where every receive queue puts its frames.
pub const INCOMING: u64 = 0x3b000;
const BUFFER_BYTES: u32 = 0x5000;
const CQ_RECORD: u64 = RECORDS + 0x100;
pub const SEND_RECORD: u64 = CQ_RECORD + 8;
/// Eight bytes for each receive queue.
pub const RECEIVE_RECORDS: u64 = SEND_RECORD + 8;
const DEPTH: u16 = 16;
pub const SQ_USER_INDEX: u32 = 0x77;
/// The Ethernet segment's flags.
pub const IP_CHECKSUM: u8 = 0x40;
pub const TRANSPORT_CHECKSUM: u8 = 0x80;

pub fn mac(function: u8) -> [u8; 6] {
    [0x02, 0x62, 127, 255, 0, function]
}

pub fn modify_vport(
    driver: &mut Driver,
    select: &ModifyNicVportFieldSelect,
    context: &NicVportContext,
    list: &[u8],
) -> Result<CommandOut, Status> {
    driver.run(ModifyNicVportContextIn::new().set_field_select(*select).set_nic_vport_context(*context), list)
}

pub fn set_list(driver: &mut Driver, list: AddressList, macs: &[[u8; 6]]) {
    let context =
        *NicVportContext::new().set_allowed_list_type(list).set_allowed_list_size(macs.len() as u16);
    let entries: Vec<_> = macs.iter().flat_map(|mac| [&[0; 2], &mac[..]].concat()).collect();
    modify_vport(driver, ModifyNicVportFieldSelect::new().set_addresses_list(true), &context, &entries)
        .unwrap();
    let read = driver.run(QueryNicVportContextIn::new().set_allowed_list_type(list), &[]).unwrap();
    assert_eq!(usize::from(read.nic_vport_context().allowed_list_size()), macs.len());
    assert_eq!(driver.output_list()[QueryNicVportContextOut::SIZE - 16..][..entries.len()], entries);
}

/// Gives it the IPv4 address 127.255.0.`function`, on a VLAN unless that is zero.
pub fn enable_roce(driver: &mut Driver, function: u8, vlan: u16) {
    let (mut select, mut context) = (ModifyNicVportFieldSelect::new(), NicVportContext::new());
    modify_vport(driver, select.set_roce_en(true), context.set_roce_en(true), &[]).unwrap();
    set_list(driver, AddressList::UNICAST, &[mac(function)]);
    let gid = Gid(Ipv4Addr::new(127, 255, 0, function).to_ipv6_mapped().octets());
    let (high, low) = Mac(mac(function)).parts();
    let mut address = *RoceAddrLayout::new().set_source_l3_address(gid).set_roce_version(ROCE_VERSION_2);
    address.set_source_mac_47_32(high).set_source_mac_31_0(low).set_vlan_valid(vlan != 0).set_vlan_id(vlan);
    driver.run(SetRoceAddressIn::new().set_roce_address(address), &[]).unwrap();
}

/// An Ethernet segment, with the headers that it holds.
pub fn ethernet_segment(flags: u8, mss: u16, headers: &[u8]) -> Vec<u8> {
    let mut segment = vec![0, 0, 0, 0, flags, 0];
    segment.extend([mss, 0, 0, headers.len() as u16].into_iter().flat_map(u16::to_be_bytes));
    segment.extend(headers);
    segment.resize(segment.len().next_multiple_of(16), 0);
    segment
}

pub struct Interface {
    driver: Driver,
    pub buffer_key: Mkey,
    pub queue_cqn: u32,
    pub domain: u32,
    pub tisn: u32,
    pub sqn: u32,
    /// Each has its place here as its user index, one buffer at a time, and a TIR of its own.
    pub rqns: [u32; 4],
    pub tirns: [u32; 4],
    /// The root, of level 9, whose one group has one entry.
    pub table: u32,
    pub group: u32,
    pub posted: u16,
    consumed: u32,
}

impl Deref for Interface {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.driver
    }
}

impl DerefMut for Interface {
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.driver
    }
}

impl Interface {
    pub fn open(function: u8) -> Self {
        Self::open_as("vf", function)
    }

    pub fn open_as(options: &str, function: u8) -> Self {
        let mut driver = Driver::open_as(options, function);
        set_list(&mut driver, AddressList::UNICAST, &[mac(function)]);
        let key = *driver.key_context().set_start_addr(OUTGOING).set_length((2 * BUFFER_BYTES).into());
        let mut cq = driver.run(QueryCqIn::new().set_cqn(driver.cqn), &[]).unwrap().cq_context();
        let cq: Cqc = *cq.set_log_cq_size(CQ_ENTRIES.ilog2() as u8).set_dbr_addr(Iova(CQ_RECORD));
        driver.write(CQ, &[0xf1; 4096]);
        let domain = driver.run(&AllocTransportDomainIn::new(), &[]).unwrap().transport_domain();
        let tis = *CreateTisIn::new().set_ctx(*Tisc::new().set_transport_domain(domain));
        let mut this = Self {
            buffer_key: driver.register(key).unwrap(),
            queue_cqn: driver.run(CreateCqIn::new().set_cq_context(cq), &CQ.to_be_bytes()).unwrap().cqn(),
            tisn: driver.run(&tis, &[]).unwrap().tisn(),
            driver,
            domain,
            sqn: 0,
            rqns: [0; 4],
            tirns: [0; 4],
            table: 0,
            group: 0,
            posted: 0,
            consumed: 0,
        };
        this.open_sq(this.sq_context());
        for queue in 0..4 {
            let (ring, context) = (RECEIVE_RINGS + queue as u64 * 4096, this.rq_context(queue));
            let rq = this.run(CreateRqIn::new().set_ctx(context), &ring.to_be_bytes());
            this.rqns[queue] = rq.unwrap().rqn();
            this.move_rq(queue, WqState::RST, WqState::RDY).unwrap();
            // Two pieces, so that every frame is scattered.
            let list = [this.buffer(INCOMING, 21), this.buffer(INCOMING + 21, BUFFER_BYTES - 21)];
            this.write(ring, &list.as_flattened().repeat(DEPTH.into()));
            this.give_buffer(queue);
            this.tirns[queue] = this.tir(*Tirc::new().set_inline_rqn(this.rqns[queue]));
        }
        this.table = this.flow_table(9, None).unwrap();
        this.group = this.flow_group(this.table, [0, 0], &MatchHeaders::new()).unwrap();
        let entry = entry(this.table, this.group, 0, &MatchHeaders::new());
        this.set_entry(entry, &[tir(this.tirns[0])]).unwrap();
        this.set_root(this.table);
        this
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn must<C: Command>(&mut self, command: impl FnOnce(&Self) -> C) -> C::Output {
        let command = command(self);
        self.run(&command, &[]).unwrap()
    }

    fn wq(&self, record: u64, log_stride: u8) -> Wq {
        let mut wq = *Wq::new().set_wq_type(WQ_TYPE_CYCLIC).set_pd(self.pd).set_uar_page(self.uar);
        *wq.set_dbr_addr(Iova(record)).set_log_wq_sz(DEPTH.ilog2() as u8).set_log_wq_stride(log_stride)
    }

    pub fn sq_context(&self) -> Sqc {
        let mut sq = *Sqc::new().set_cqn(self.queue_cqn).set_wq(self.wq(SEND_RECORD, 6));
        *sq.set_flush_in_error_en(true)
            .set_user_index(SQ_USER_INDEX)
            .set_tis_lst_sz(1)
            .set_tis_num_0(self.tisn)
    }

    pub fn rq_context(&self, queue: usize) -> Rqc {
        let wq = self.wq(RECEIVE_RECORDS + queue as u64 * 8, 5);
        *Rqc::new()
            .set_cqn(self.queue_cqn)
            .set_wq(wq)
            .set_flush_in_error_en(true)
            .set_user_index(queue as u32)
    }

    /// Makes the queue that sends from now on.
    pub fn open_sq(&mut self, context: Sqc) {
        self.sqn = self.run(CreateSqIn::new().set_ctx(context), &SEND_RING.to_be_bytes()).unwrap().sqn();
        self.move_sq(WqState::RST, WqState::RDY).unwrap();
    }

    pub fn move_sq(&mut self, from: WqState, to: WqState) -> Result<(), Status> {
        let mut command = *ModifySqIn::new().set_sqn(self.sqn).set_sq_state(from);
        self.run(command.set_ctx(*Sqc::new().set_state(to)), &[]).map(drop)
    }

    pub fn move_rq(&mut self, queue: usize, from: WqState, to: WqState) -> Result<(), Status> {
        let mut command = *ModifyRqIn::new().set_rqn(self.rqns[queue]).set_rq_state(from);
        self.run(command.set_ctx(*Rqc::new().set_state(to)), &[]).map(drop)
    }

    /// Of the send queue, and of the first receive queue.
    pub fn states(&mut self) -> [WqState; 2] {
        let sq = self.must(|this| *QuerySqIn::new().set_sqn(this.sqn)).sq_context();
        [sq.state(), self.must(|this| *QueryRqIn::new().set_rqn(this.rqns[0])).rq_context().state()]
    }

    /// In the send queue's domain, unless it has one.
    pub fn tir(&mut self, mut context: Tirc) -> u32 {
        if context.transport_domain() == 0 {
            context.set_transport_domain(self.domain);
        }
        self.must(|_| *CreateTirIn::new().set_ctx(context)).tirn()
    }

    pub fn rqt(&mut self, max_size: u16, rqns: &[u32]) -> Result<u32, Status> {
        let context = *Rqtc::new().set_rqt_max_size(max_size).set_rqt_actual_size(rqns.len() as u16);
        let list: Vec<_> = rqns.iter().copied().flat_map(u32::to_be_bytes).collect();
        Ok(self.run(CreateRqtIn::new().set_rqt_context(context), &list)?.rqtn())
    }

    /// Of 16 entries.
    pub fn flow_table(&mut self, level: u8, miss: Option<u32>) -> Result<u32, Status> {
        let context = *table_context(miss).set_level(level).set_log_size(4);
        Ok(self.run(CreateFlowTableIn::new().set_flow_table_context(context), &[])?.table_id())
    }

    pub fn set_root(&mut self, table: u32) {
        self.must(|_| *SetFlowTableRootIn::new().set_table_id(table));
    }

    pub fn flow_group(
        &mut self,
        table: u32,
        [first, last]: [u32; 2],
        mask: &MatchHeaders,
    ) -> Result<u32, Status> {
        let mut command =
            *CreateFlowGroupIn::new().set_table_id(table).set_match_criteria_enable(MATCH_OUTER);
        command.set_start_flow_index(first).set_end_flow_index(last);
        Ok(self.run(command.set_match_criteria(*MatchParam::new().set_outer_headers(*mask)), &[])?.group_id())
    }

    /// With no destination, the entry drops.
    pub fn set_entry(&mut self, mut command: SetFteIn, destinations: &[[u8; 8]]) -> Result<(), Status> {
        let action = if destinations.is_empty() { FlowAction::DROP } else { FlowAction::FORWARD };
        let mut context = command.flow_context();
        context.set_action(action).set_destination_list_size(destinations.len() as u32);
        self.run(command.set_flow_context(context), destinations.as_flattened()).map(drop)
    }

    /// Changes where every frame goes.
    pub fn forward_to(&mut self, destinations: &[[u8; 8]]) {
        let mut command = entry(self.table, self.group, 0, &MatchHeaders::new());
        command.set_op_mod(MODIFY_ENTRY).set_modify_enable_mask(MODIFY_ACTION | MODIFY_DESTINATIONS);
        self.set_entry(command, destinations).unwrap();
    }

    pub fn buffer(&self, at: u64, len: u32) -> [u8; 16] {
        DataSegment::new().set_lkey(self.buffer_key).set_addr(at).set_byte_count(len).0
    }

    /// Data segments for these bytes, in two pieces.
    pub fn data(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.write(OUTGOING, bytes);
        [self.buffer(OUTGOING, 1), self.buffer(OUTGOING + 1, bytes.len() as u32 - 1)].concat()
    }

    /// Posts a signalled WQE that `change` has had its way with, and rings.
    pub fn submit(
        &mut self,
        segments: &[u8],
        change: impl FnOnce(&mut ControlSegment) -> &mut ControlSegment,
    ) {
        let mut control = *ControlSegment::new().set_opcode(SendOpcode::SEND).set_qpn(Qpn(self.sqn));
        control
            .set_wqe_index(self.posted)
            .set_ds(1 + (segments.len() / 16) as u8)
            .set_fm_ce_se(CTRL_CQ_UPDATE);
        for block in [&change(&mut control).0, segments].concat().chunks(64) {
            self.driver.write(SEND_RING + u64::from(self.posted % DEPTH) * 64, block);
            self.posted += 1;
        }
        self.ring_sq();
    }

    pub fn ring_sq(&mut self) {
        self.driver.write(SEND_RECORD + 4, &u32::from(self.posted).to_be_bytes());
        let (register, control) =
            (u64::from(self.uar) * 4096, ControlSegment::new().set_qpn(Qpn(self.sqn)).0);
        self.function.bar_write(register + uar::SEND_DOORBELL, &control[..8]);
    }

    /// Posts bytes behind an Ethernet segment.
    pub fn post_bytes(&mut self, opcode: SendOpcode, ethernet: Vec<u8>, bytes: &[u8]) {
        let segments = [ethernet, self.data(bytes)].concat();
        self.submit(&segments, |control| control.set_opcode(opcode));
    }

    /// Sends a frame with no offload, and returns what reaches the wire.
    pub fn send(&mut self, frame: &[u8]) -> Vec<Vec<u8>> {
        self.post_bytes(SendOpcode::SEND, ethernet_segment(0, 0, &[]), frame);
        sent(self)
    }

    pub fn give_buffer(&mut self, queue: usize) {
        self.bytes(RECEIVE_RECORDS + queue as u64 * 8, 4)[3] += 1;
    }

    /// Consumes the new completions, and replaces the buffers that frames have filled.
    pub fn poll(&mut self) -> Vec<Cqe> {
        let mut cqes = Vec::new();
        loop {
            let cqe =
                Cqe::from_prefix(self.driver.bytes(CQ + u64::from(self.consumed % CQ_ENTRIES) * 64, 64));
            if cqe.opcode() == CqeOpcode::INVALID || cqe.owner() != (self.consumed & CQ_ENTRIES != 0) {
                self.driver.write(CQ_RECORD, &self.consumed.to_be_bytes());
                return cqes;
            }
            if cqe.opcode() == CqeOpcode::RESP_SEND {
                self.give_buffer(cqe.srqn_uidx() as usize);
            }
            self.consumed += 1;
            cqes.push(cqe);
        }
    }

    /// The WQE counter of each new completion, and the syndrome of each failure.
    pub fn outcomes(&mut self) -> Vec<(u16, Option<Syndrome>)> {
        let failed = |cqe: &Cqe| matches!(cqe.opcode(), CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR);
        let outcome = |cqe: Cqe| (cqe.wqe_counter(), failed(&cqe).then(|| ErrorCqe(cqe.0).syndrome()));
        self.poll().into_iter().map(outcome).collect()
    }

    /// The receive queues that have had a frame since the last poll.
    pub fn receivers(&mut self) -> Vec<u32> {
        self.poll().iter().filter(|cqe| cqe.opcode() == CqeOpcode::RESP_SEND).map(Cqe::srqn_uidx).collect()
    }

    pub fn steer(&mut self, frame: &[u8]) -> Vec<u32> {
        self.function.receive(frame);
        self.receivers()
    }

    pub fn takes(&mut self, frame: &[u8]) -> bool {
        !self.steer(frame).is_empty()
    }

    /// The completion of a frame that one queue gets, and what it has stored.
    #[track_caller]
    pub fn deliver(&mut self, frame: &[u8]) -> ([u8; 64], Vec<u8>) {
        self.function.receive(frame);
        let [cqe] = self.poll()[..] else { panic!("there must be one completion") };
        (cqe.0, self.bytes(INCOMING, cqe.byte_cnt() as usize).into())
    }

    /// Writes a register, and returns it as it then reads.
    pub fn write_register<R: Layout>(&mut self, id: RegisterId, register: &R) -> R {
        self.run(AccessRegisterIn::new().set_register_id(id).set_op_mod(REGISTER_WRITE), register.as_bytes())
            .unwrap();
        R::from_prefix(self.output_list())
    }

    pub fn set_port(&mut self, status: u8) -> u8 {
        let register = *PaosReg::new().set_local_port(1).set_ase(true).set_admin_status(status);
        self.write_register(RegisterId::PAOS, &register).oper_status()
    }
}

pub fn table_context(miss: Option<u32>) -> FlowTableContext {
    let action = if miss.is_some() { MissAction::FORWARD } else { MissAction::DEFAULT };
    *FlowTableContext::new().set_table_miss_action(action).set_table_miss_id(miss.unwrap_or(0))
}

pub fn entry(table: u32, group: u32, index: u32, value: &MatchHeaders) -> SetFteIn {
    let mut context = *FlowContext::new().set_group_id(group);
    context.set_match_value(*MatchParam::new().set_outer_headers(*value));
    *SetFteIn::new().set_table_id(table).set_flow_index(index).set_flow_context(context)
}

pub fn tir(tirn: u32) -> [u8; 8] {
    Destination::new().set_destination_type(DestinationType::TIR).set_destination_id(tirn).0
}

pub fn table(id: u32) -> [u8; 8] {
    Destination::new().set_destination_type(DestinationType::FLOW_TABLE).set_destination_id(id).0
}
