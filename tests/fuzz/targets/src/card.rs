//! The least driver that brings a function up and connects a queue pair of each kind. Unlike the real one, it will
//! send anything.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use hwmodel::cmd::*;
use hwmodel::cmdq::{
    BLOCK_ALIGN, BLOCK_DATA_BYTES, CommandEntry, ENTRY_KIND_PCIE, INLINE_BYTES, MailboxBlock,
};
use hwmodel::context::*;
use hwmodel::{Gid, Iova, Layout, Mac, Mkey, PAGE_SIZE as PAGE, Psn, Qpn, init_seg, pci};

use crate::Reached;
use crate::completions::Completions;
use crate::memory::{BASE, GUARD, Memory};

// Where things lie in memory. The command queue comes first.
const INBOX: usize = PAGE;
const OUTBOX: usize = 3 * PAGE;
/// Doorbell records: those of the queue pairs, then of the SRQ, then of the CQ.
pub const RECORDS: usize = 5 * PAGE;
pub const RECORD_BYTES: usize = 8;
pub const CQ_RECORD: usize = RECORDS + (SHARED + 1) * RECORD_BYTES;
const EQ: usize = 6 * PAGE;
pub const CQ: usize = 7 * PAGE;
/// A page for each queue pair, receives first, and one for the SRQ.
pub const RINGS: usize = 8 * PAGE;
pub const READ_ONLY: Range<usize> = 13 * PAGE..14 * PAGE;
/// The pages of the key that grants everything. They are out of order, with guards between them.
const DATA_PAGES: [usize; 3] = [19 * PAGE, 15 * PAGE, 17 * PAGE];
pub const GUARDS: [Range<usize>; 4] =
    [14 * PAGE..15 * PAGE, 16 * PAGE..17 * PAGE, 17 * PAGE + SKEW..19 * PAGE + SKEW, 20 * PAGE..21 * PAGE];
const FIRMWARE_PAGES: Range<usize> = 21..45;
/// A resized CQ takes these in turn.
pub const RESIZED_CQS: [Range<usize>; 2] = [45 * PAGE..49 * PAGE, 49 * PAGE..53 * PAGE];
/// Lists that UMRs fetch.
pub const LISTS: usize = 53 * PAGE;
/// A page for the records of Ethernet queues, and one for each ring.
pub const ETHERNET: usize = 54 * PAGE;
/// The one page that is data from end to end, between two guards.
pub const WHOLE_PAGE: usize = DATA_PAGES[1];

const SKEW: usize = 72;
/// The addresses that the key that grants everything covers.
pub const DATA: Range<u64> = 0x7000_0000 + SKEW as u64..0x7000_0000 + (SKEW + 2 * PAGE) as u64;
pub const READ_ONLY_BYTE: u8 = 0x11;
pub const CQ_ENTRIES: usize = 64;
pub const SEND_BLOCKS: usize = 32;
pub const RECEIVES: usize = 16;
pub const RECEIVE_BYTES: usize = 64;
pub const QKEY: u32 = 7;
/// Each queue pair answers itself. The second takes its receives from the SRQ.
pub const PLAIN: Services = [ServiceType::RC, ServiceType::RC, ServiceType::UC, ServiceType::UD];
/// The first is the target of the second, and the SRQ is XRC's.
pub const XRC: Services = [ServiceType::XRC, ServiceType::XRC, ServiceType::REG_UMR, ServiceType::UD];
/// The SRQ's place among the rings and records.
pub const SHARED: usize = 4;
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 255, 1, 1);

pub type Services = [ServiceType; SHARED];

/// How registers are reached.
pub trait Bus {
    const ACK_TIMEOUT: u8 = 8;

    fn config_write(&mut self, offset: u64, data: &[u8]);
    fn bar_write(&mut self, offset: u64, data: &[u8]);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    Ipv4,
    TaggedIpv6,
    InfiniBand,
}

impl Network {
    pub fn gid(self, address: Ipv4Addr) -> Gid {
        Gid::from(if self == Self::Ipv4 {
            IpAddr::V4(address)
        } else {
            IpAddr::V6(address.to_ipv6_compatible())
        })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Queue {
    pub qpn: Qpn,
    pub sent: u16,
    pub received: u16,
}

pub struct Card<B> {
    /// Before the memory, so that it is dropped first.
    pub bus: B,
    pub memory: Memory,
    pub network: Network,
    pub services: Services,
    pub peer: Ipv4Addr,
    /// The commands that brought it up.
    pub history: Vec<Vec<u8>>,
    /// The numbers of the objects that they made.
    pub ids: Vec<u32>,
    pub pd: u32,
    pub uar: u32,
    pub data_key: Mkey,
    pub read_only_key: Mkey,
    /// Another key over the data, whose rights a UMR may change.
    pub changing_key: Mkey,
    pub window: Mkey,
    /// The addresses that the window was last told to show, unless it has since been invalidated.
    pub shown: Option<Range<u64>>,
    /// Free at first. Only a queue pair for UMRs may give it pages.
    pub paged_key: Mkey,
    /// The addresses that it was last told to cover.
    pub paged: Option<Range<u64>>,
    pub lists_key: Mkey,
    /// The guards stand until that queue pair's work is damaged, after which it may rightly name any page.
    guarded: bool,
    pub cqn: u32,
    pub srqn: u32,
    /// The queue pairs, then the SRQ.
    pub queues: [Queue; SHARED + 1],
    pub completions: Completions,
    /// What each request will have reached if it succeeds, by its queue pair and counter.
    pub aims: HashMap<(Qpn, u16), Reached>,
    pub reached: Reached,
}

pub fn iova(at: usize) -> Iova {
    Iova(BASE + at as u64)
}

/// A command's input, with a list of pages after it.
pub fn encode<C: Command>(command: &C, pages: &[usize]) -> Vec<u8> {
    let mut input = command.as_bytes().to_vec();
    input[..2].copy_from_slice(&C::OPCODE.0.to_be_bytes());
    input.extend(pages.iter().flat_map(|&page| iova(page).0.to_be_bytes()));
    input
}

impl<B: Bus> Card<B> {
    /// The queue pairs are connected to their own numbers at `peer`.
    pub fn start(bus: B, memory: Memory, network: Network, services: Services, peer: Ipv4Addr) -> Self {
        let mut card = Self {
            bus,
            memory,
            network,
            services,
            peer,
            history: Vec::new(),
            ids: Vec::new(),
            pd: 0,
            uar: 0,
            data_key: Mkey(0),
            read_only_key: Mkey(0),
            queues: Default::default(),
            changing_key: Mkey(0),
            window: Mkey(0),
            shown: None,
            paged_key: Mkey(0),
            paged: None,
            lists_key: Mkey(0),
            guarded: true,
            cqn: 0,
            srqn: 0,
            completions: Completions::default(),
            aims: HashMap::new(),
            reached: Reached::empty(),
        };
        card.boot();
        card.pd = card.create(&AllocPdIn::new(), &[]);
        card.create_keys(card.pd);
        card.create_queues(card.pd);
        for queue in 0..SHARED {
            for input in card.connection(queue) {
                card.must(input);
            }
        }
        card
    }

    /// Runs a command, whatever comes of it. `spoil` is shown each mailbox block and the queue entry.
    pub fn execute(
        &mut self,
        input: &[u8],
        output_len: usize,
        mut spoil: impl FnMut(&mut [u8]),
    ) -> CommandEntry {
        let (inline, rest) = input.split_at(input.len().min(INLINE_BYTES));
        let output = vec![0; output_len.saturating_sub(INLINE_BYTES)];
        for (mailbox, contents) in [(INBOX, rest), (OUTBOX, &output)] {
            for (number, data) in contents.chunks(BLOCK_DATA_BYTES).enumerate() {
                let at = mailbox + number * BLOCK_ALIGN;
                let mut block = MailboxBlock::from_prefix(data);
                spoil(
                    &mut block.set_block_num(number as u32).set_next(iova(at + BLOCK_ALIGN)).0
                        [BLOCK_DATA_BYTES..],
                );
                self.memory.write(at, &block.0);
            }
        }
        let mut entry = *CommandEntry::new().set_kind(ENTRY_KIND_PCIE).set_ownership(true);
        entry.set_input_inline(CommandIn::from_prefix(inline).0);
        entry.set_input_length(input.len() as u32).set_input_mailbox(iova(INBOX));
        spoil(&mut entry.set_output_length(output_len as u32).set_output_mailbox(iova(OUTBOX)).0);
        self.memory.write(0, &entry.0);
        self.bus.bar_write(init_seg::CMD_DBELL, &1u32.to_be_bytes());
        CommandEntry::from_prefix(&self.memory.read(0, CommandEntry::SIZE))
    }

    fn must(&mut self, input: Vec<u8>) -> [u8; INLINE_BYTES] {
        let entry = self.execute(&input, INLINE_BYTES, |_| ());
        let (opcode, output) = (CommandIn::from_prefix(&input).opcode(), CommandOut(entry.output_inline()));
        assert!(
            !entry.ownership() && entry.status().0 == 0 && output.status() == Status::OK,
            "{opcode}: {output:?}"
        );
        self.history.push(input);
        output.0
    }

    /// Every object's number is where a domain's is.
    fn create(&mut self, command: &impl Command, pages: &[usize]) -> u32 {
        let id = AllocPdOut(self.must(encode(command, pages))).pd();
        self.ids.push(id);
        id
    }

    fn boot(&mut self) {
        self.bus.config_write(pci::COMMAND, &(pci::COMMAND_MEMORY | pci::COMMAND_MASTER).to_le_bytes());
        self.bus.bar_write(init_seg::CMDQ_ADDR_H, &((BASE >> 32) as u32).to_be_bytes());
        self.must(encode(&EnableHcaIn::new(), &[]));
        self.must(encode(SetIssiIn::new().set_current_issi(1), &[]));
        let pages: Vec<_> = FIRMWARE_PAGES.map(|page| page * PAGE).collect();
        let mut give = *ManagePagesIn::new().set_op_mod(PageOperation::GIVE.0);
        self.must(encode(give.set_input_num_entries(pages.len() as u32), &pages));
        self.must(encode(&InitHcaIn::new(), &[]));
        if self.network == Network::InfiniBand {
            return;
        }
        let mut roce =
            *ModifyNicVportContextIn::new().set_nic_vport_context(*NicVportContext::new().set_roce_en(true));
        self.must(encode(roce.set_field_select(*ModifyNicVportFieldSelect::new().set_roce_en(true)), &[]));
        let select = *ModifyNicVportFieldSelect::new().set_addresses_list(true);
        let mut list = *ModifyNicVportContextIn::new().set_field_select(select);
        list.set_nic_vport_context(*NicVportContext::new().set_allowed_list_size(1));
        self.must([&encode(&list, &[])[..], &MacAddressLayout::from(Mac::from_ipv4(ADDRESS)).0].concat());
        let ((high, low), tagged) = (Mac::from_ipv4(ADDRESS).parts(), self.network == Network::TaggedIpv6);
        let mut address = *RoceAddrLayout::new().set_source_l3_address(self.network.gid(ADDRESS));
        address.set_source_mac_47_32(high).set_source_mac_31_0(low).set_roce_version(ROCE_VERSION_2);
        address.set_roce_l3_type(ROCE_L3_TYPE_IPV4 ^ u8::from(tagged)).set_vlan_valid(tagged).set_vlan_id(5);
        self.must(encode(SetRoceAddressIn::new().set_roce_address(address), &[]));
    }

    fn create_keys(&mut self, pd: u32) {
        GUARDS.into_iter().for_each(|guard| self.memory.fill(guard, GUARD));
        self.memory.fill(READ_ONLY, READ_ONLY_BYTE);
        let mut key = *Mkc::new().set_pd(pd).set_qpn(ANY_QPN).set_lr(true).set_rr(true);
        key.set_start_addr(iova(READ_ONLY.start).0).set_length(READ_ONLY.len() as u64);
        self.read_only_key =
            Mkey::new(self.create(CreateMkeyIn::new().set_memory_key_mkey_entry(key), &[]), 0);
        let lists = *{ key }.set_start_addr(iova(LISTS).0);
        self.lists_key = Mkey::new(self.create(CreateMkeyIn::new().set_memory_key_mkey_entry(lists), &[]), 0);
        key.set_lw(true)
            .set_rw(true)
            .set_a(true)
            .set_start_addr(DATA.start)
            .set_length(DATA.end - DATA.start);
        key.set_access_mode_1_0(ACCESS_MODE_MTT).set_log_page_size(12).set_translations_octword_size(2);
        let mut command = *CreateMkeyIn::new().set_translations_octword_actual_size(2);
        self.data_key = Mkey::new(self.create(command.set_memory_key_mkey_entry(key), &DATA_PAGES), 0);
        key.set_umr_en(true);
        self.changing_key = Mkey::new(self.create(command.set_memory_key_mkey_entry(key), &DATA_PAGES), 0);
        key.set_free(true).set_translations_octword_size(8);
        self.paged_key = Mkey::new(self.create(CreateMkeyIn::new().set_memory_key_mkey_entry(key), &[]), 0);
        let mut window = *Mkc::new().set_pd(pd).set_qpn(ANY_QPN).set_access_mode_1_0(ACCESS_MODE_KLMS);
        window
            .set_free(true)
            .set_umr_en(true)
            .set_en_rinval(true)
            .set_lr(true)
            .set_translations_octword_size(8);
        self.window = Mkey::new(self.create(CreateMkeyIn::new().set_memory_key_mkey_entry(window), &[]), 0);
    }

    fn create_queues(&mut self, pd: u32) {
        let log = |count: usize| count.ilog2() as u8;
        let record = |queue| iova(RECORDS + queue * RECORD_BYTES);
        self.uar = self.create(&AllocUarIn::new(), &[]);
        let eq = *Eqc::new().set_log_eq_size(6).set_uar_page(self.uar);
        let eqn = self.create(CreateEqIn::new().set_eq_context_entry(eq).set_event_bitmask([0xff; _]), &[EQ]);
        let mut cq = *Cqc::new().set_log_cq_size(log(CQ_ENTRIES)).set_uar_page(self.uar);
        cq.set_c_eqn_or_apu_element(eqn).set_dbr_addr(iova(CQ_RECORD));
        self.memory.fill(CQ..CQ + PAGE, 0xff);
        let cqn = self.create(CreateCqIn::new().set_cq_context(cq), &[CQ]);
        let (xrcd, ring) = (self.create(&AllocXrcdIn::new(), &[]), [RINGS + SHARED * PAGE]);
        let srqn = if self.services == XRC {
            let (mut srq, record) =
                (*XrcSrqc::new().set_xrcd(xrcd).set_cqn(cqn).set_pd(pd), record(SHARED).0);
            srq.set_db_record_addr_h((record >> 32) as u32).set_db_record_addr_l(record as u32 >> 2);
            srq.set_log_xrc_srq_size(log(RECEIVES)).set_log_rq_stride(log(RECEIVE_BYTES / 16)).set_lwm(2);
            self.create(CreateXrcSrqIn::new().set_xrc_srq_context_entry(srq), &ring)
        } else {
            let mut wq = *Wq::new().set_pd(pd).set_dbr_addr(record(SHARED)).set_lwm(2);
            wq.set_log_wq_sz(log(RECEIVES)).set_log_wq_stride(log(RECEIVE_BYTES));
            self.create(CreateRmpIn::new().set_ctx(*Rmpc::new().set_state(RmpState::RDY).set_wq(wq)), &ring)
        };
        (self.cqn, self.srqn) = (cqn, srqn);
        for (queue, service) in self.services.into_iter().enumerate() {
            let mut qp = *Qpc::new().set_st(service).set_pm_state(PM_STATE_MIGRATED).set_pd(pd);
            qp.set_uar_page(self.uar).set_cqn_snd(cqn).set_cqn_rcv(cqn).set_dbr_addr(record(queue));
            qp.set_log_sq_size(log(SEND_BLOCKS)).set_log_rq_size(log(RECEIVES));
            qp.set_log_rq_stride(log(RECEIVE_BYTES / 16));
            match service {
                ServiceType::XRC => qp.set_rq_type(RqType::SHARED).set_xrcd(xrcd).set_no_sq(queue == 0),
                ServiceType::REG_UMR => qp.set_rq_type(RqType::NONE).set_fre(true),
                _ if queue == 1 => qp.set_rq_type(RqType::SHARED).set_srqn_rmpn_xrqn(srqn),
                _ => &mut qp,
            };
            self.queues[queue].qpn = Qpn(self.create(CreateQpIn::new().set_qpc(qp), &[RINGS + queue * PAGE]));
        }
    }

    pub fn has_own_receives(&self, queue: usize) -> bool {
        queue != 1 && !matches!(self.services[queue], ServiceType::XRC | ServiceType::REG_UMR)
    }

    /// The queue pair that takes this one's requests.
    pub fn partner(&self, queue: usize) -> usize {
        queue ^ usize::from(self.services[queue] == ServiceType::XRC)
    }

    /// The commands that take a queue pair from reset to ready. Its sequence numbers are about to wrap.
    fn connection(&self, queue: usize) -> [Vec<u8>; 3] {
        let (qpn, psn, (high, low)) =
            (self.queues[queue].qpn, Psn::new(0xff_fffc), Mac::from_ipv4(self.peer).parts());
        let mut path = *Ads::new().set_vhca_port_num(1).set_ack_timeout(B::ACK_TIMEOUT).set_rlid(low as u16);
        path.set_rmac_47_32(high).set_rmac_31_0(low).set_rgid_rip(self.network.gid(self.peer));
        let mut qp = *Qpc::new().set_primary_address_path(path).set_q_key(QKEY);
        qp.set_remote_qpn(self.queues[self.partner(queue)].qpn);
        qp.set_rre(true).set_rwe(true).set_rae(true).set_log_rra_max(2).set_log_sra_max(2);
        qp.set_mtu(PathMtu::BYTES_256).set_log_msg_max(30).set_next_rcv_psn(psn).set_next_send_psn(psn);
        qp.set_retry_count(3).set_rnr_retry(3).set_min_rnr_nak(1);
        [
            encode(Rst2initQpIn::new().set_qpn(qpn).set_qpc(qp), &[]),
            encode(Init2rtrQpIn::new().set_qpn(qpn).set_qpc(qp), &[]),
            encode(Rtr2rtsQpIn::new().set_qpn(qpn).set_qpc(qp), &[]),
        ]
    }

    /// Resets a queue pair and its partner and connects them again, if the function still lets it.
    pub fn reconnect(&mut self, queue: usize) {
        self.reconnect_one(queue);
        if self.partner(queue) != queue {
            self.reconnect_one(self.partner(queue));
        }
    }

    fn reconnect_one(&mut self, queue: usize) {
        let qpn = self.queues[queue].qpn;
        self.aims.retain(|&(owner, _), _| owner != qpn);
        self.queues[queue] = Queue { qpn, ..Queue::default() };
        self.memory.write(RECORDS + queue * RECORD_BYTES, &[0; RECORD_BYTES]);
        for input in [encode(QpToRstIn::new().set_qpn(qpn), &[])].into_iter().chain(self.connection(queue)) {
            self.execute(&input, INLINE_BYTES, |_| ());
        }
    }

    /// Notes that this queue's ring is about to be damaged.
    pub fn distrust(&mut self, queue: usize) {
        if self.services.get(queue) == Some(&ServiceType::REG_UMR) {
            self.check_guards();
            self.guarded = false;
            GUARDS.into_iter().for_each(|guard| self.memory.fill(guard, 0));
        }
    }

    /// Checks that nothing was written outside a key that allows it.
    pub fn check_guards(&self) {
        if !self.guarded {
            return;
        }
        GUARDS.into_iter().for_each(|guard| self.memory.assert_filled(guard, GUARD));
        self.memory.assert_filled(READ_ONLY, READ_ONLY_BYTE);
    }
}
