//! The firmware: it checks each command, and builds or changes the objects that the hardware then uses.

mod boot;
mod caps;
mod error;
mod ethernet;
mod flow;
mod mad;
mod memic;
mod objects;
mod pages;
mod qp;
mod queue;
mod registers;
mod srq;
#[cfg(test)]
mod tests;
mod umem;
mod vport;

use hwmodel::Layout;
use hwmodel::caps::HcaCap;
use hwmodel::cmd::{Command, CommandIn, CommandOut, Opcode, Status};
use hwmodel::context::QpState;

use self::error::{CommandError, no_reserved_bits, refuse};
use self::pages::Pages;
pub(crate) use self::queue::{CommandQueue, LOG_ENTRY_BYTES, LOG_SLOTS};
use self::umem::Umems;
use crate::device::DiagnosticKind;
use crate::device::roce::Engine;
use crate::device::{Nic, Quirks, Table, log_limit};
use crate::fault::FaultKind;

/// Bits in the input that every command starts with.
const HEADER_BITS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Disabled,
    Enabled,
    Initialised,
}

/// What firmware remembers, apart from the objects that the hardware uses.
pub(crate) struct Firmware {
    stage: Stage,
    issi: u16,
    caps: HcaCap,
    pages: Pages,
    xrcds: Table<()>,
    uars: Table<()>,
    counter_sets: Table<()>,
    umems: Umems,
}

impl Firmware {
    pub(crate) fn new(nic: &Nic) -> Self {
        let salt = nic.vport.address.to_bits();
        Self {
            stage: Stage::Disabled,
            issi: 0,
            caps: caps::initial(nic),
            pages: Pages::default(),
            xrcds: Table::new(24, log_limit::XRCDS, salt ^ 0x4b_9c07),
            uars: Table::new(log_limit::UARS, log_limit::UARS, salt),
            counter_sets: Table::new(8, 8, salt),
            umems: Umems::new(salt ^ 0x17_b3e9),
        }
    }

    /// Logarithm of the distance between UARs in the BAR.
    #[inline(always)]
    pub(crate) fn log_uar_bytes(&self) -> u32 {
        u32::from(hwmodel::LOG_PAGE_SIZE) + u32::from(self.caps.log_uar_page_sz())
    }

    pub(crate) fn pages_held(&self) -> usize {
        self.pages.len()
    }

    /// Objects that the driver has made and not destroyed.
    pub(crate) fn objects(&self, nic: &Nic, engine: &Engine) -> usize {
        let Nic { memory, cqs, eqs, srqs, .. } = nic;
        let own = self.xrcds.len() + self.uars.len() + self.counter_sets.len() + self.umems.len();
        own + memory.pds.len()
            + memory.keys.table().len()
            + memory.device.len()
            + cqs.len()
            + eqs.len()
            + srqs.len()
            + engine.qps.len()
            + engine.ethernet.objects()
    }
}

/// The whole device, while firmware runs a command on it.
pub(crate) struct Executor<'a> {
    pub(crate) firmware: &'a mut Firmware,
    pub(crate) nic: &'a mut Nic,
    pub(crate) engine: &'a mut Engine,
}

/// A command's output, and the list that follows it.
struct Reply<T>(T, Vec<u8>);

impl<T> From<T> for Reply<T> {
    fn from(output: T) -> Self {
        Self(output, Vec::new())
    }
}

type Outcome<T = CommandOut> = Result<T, CommandError>;
const DONE: Outcome = Ok(CommandOut::new());

impl Executor<'_> {
    fn has(&self, quirk: Quirks) -> bool {
        self.nic.quirks.contains(quirk)
    }

    /// Runs a command and returns its output, or `None` if it must wait for the driver to give more pages.
    fn execute(&mut self, input: &[u8], output_len: usize) -> Option<Vec<u8>> {
        let opcode = CommandIn::from_prefix(input).opcode();
        match self.dispatch(opcode, input, output_len) {
            Ok(output) => Some(output),
            Err(CommandError::NeedsPages) => None,
            Err(CommandError::Failed { status, syndrome, why }) => {
                self.nic.signals.explain(
                    DiagnosticKind::CommandFailed,
                    format_args!("command {opcode} failed with {status}: {why}"),
                );
                Some(CommandOut::new().set_status(status).set_syndrome(syndrome).0.to_vec())
            }
        }
    }

    /// Decodes the input for `handler`, which also gets what follows it, and encodes the answer.
    fn call<C: Command, R: Into<Reply<C::Output>>>(
        &mut self,
        input: &[u8],
        handler: impl FnOnce(&mut Self, C, &[u8]) -> Outcome<R>,
    ) -> Outcome<Vec<u8>> {
        let command = C::from_prefix(input);
        no_reserved_bits(&command, HEADER_BITS)?;
        let Reply(output, list) = handler(self, command, input.get(C::SIZE..).unwrap_or_default())?.into();
        Ok([output.as_bytes(), &list].concat())
    }

    fn dispatch(&mut self, opcode: Opcode, input: &[u8], output_len: usize) -> Outcome<Vec<u8>> {
        if self.nic.faults.take(FaultKind::BadStatus) {
            refuse!(Status::INT_ERR, "the fault was injected");
        }
        self.check_stage(opcode)?;
        match opcode {
            Opcode::ENABLE_HCA => self.call(input, Self::enable),
            Opcode::DISABLE_HCA => self.call(input, Self::disable),
            Opcode::QUERY_ISSI => self.call(input, Self::query_issi),
            Opcode::SET_ISSI => self.call(input, Self::set_issi),
            Opcode::QUERY_PAGES => self.call(input, Self::query_pages),
            Opcode::MANAGE_PAGES => {
                self.call(input, |this, command, list| this.manage_pages(command, list, output_len))
            }
            Opcode::QUERY_HCA_CAP => self.call(input, Self::query_caps),
            Opcode::SET_HCA_CAP => self.call(input, Self::set_caps),
            Opcode::QUERY_ADAPTER => self.call(input, Self::query_adapter),
            Opcode::INIT_HCA => self.call(input, Self::initialise),
            Opcode::TEARDOWN_HCA => self.call(input, Self::tear_down),
            Opcode::NOP => self.call(input, |_, _: hwmodel::cmd::NopIn, _| DONE),

            Opcode::ALLOC_PD => self.call(input, Self::alloc_pd),
            Opcode::DEALLOC_PD => self.call(input, Self::dealloc_pd),
            Opcode::ALLOC_UAR => self.call(input, Self::alloc_uar),
            Opcode::DEALLOC_UAR => self.call(input, Self::dealloc_uar),
            Opcode::CREATE_EQ => self.call(input, Self::create_eq),
            Opcode::QUERY_EQ => self.call(input, Self::query_eq),
            Opcode::DESTROY_EQ => self.call(input, Self::destroy_eq),
            Opcode::CREATE_CQ => self.call(input, Self::create_cq),
            Opcode::QUERY_CQ => self.call(input, Self::query_cq),
            Opcode::MODIFY_CQ => self.call(input, Self::modify_cq),
            Opcode::DESTROY_CQ => self.call(input, Self::destroy_cq),
            Opcode::CREATE_MKEY => self.call(input, Self::create_key),
            Opcode::QUERY_MKEY => self.call(input, Self::query_key),
            Opcode::DESTROY_MKEY => self.call(input, Self::destroy_key),
            Opcode::ALLOC_MEMIC => self.call(input, Self::alloc_memic),
            Opcode::DEALLOC_MEMIC => self.call(input, Self::dealloc_memic),
            Opcode::CREATE_UMEM => self.call(input, Self::create_umem),
            Opcode::DESTROY_UMEM => self.call(input, Self::destroy_umem),
            Opcode::CREATE_RMP => self.call(input, Self::create_rmp),
            Opcode::MODIFY_RMP => self.call(input, Self::modify_rmp),
            Opcode::QUERY_RMP => self.call(input, Self::query_rmp),
            Opcode::DESTROY_RMP => self.call(input, Self::destroy_rmp),
            Opcode::ALLOC_XRCD => self.call(input, Self::alloc_xrcd),
            Opcode::DEALLOC_XRCD => self.call(input, Self::dealloc_xrcd),
            Opcode::CREATE_XRC_SRQ => self.call(input, Self::create_xrc_srq),
            Opcode::ARM_XRC_SRQ => self.call(input, Self::arm_xrc_srq),
            Opcode::QUERY_XRC_SRQ => self.call(input, Self::query_xrc_srq),
            Opcode::DESTROY_XRC_SRQ => self.call(input, Self::destroy_xrc_srq),

            Opcode::CREATE_QP => self.call(input, Self::create_qp),
            Opcode::DESTROY_QP => self.call(input, Self::destroy_qp),
            Opcode::RST2INIT_QP => {
                self.call(input, |this, command, _| this.modify_qp(command, QpState::RST, QpState::INIT))
            }
            Opcode::INIT2INIT_QP => {
                self.call(input, |this, command, _| this.modify_qp(command, QpState::INIT, QpState::INIT))
            }
            Opcode::INIT2RTR_QP => {
                self.call(input, |this, command, _| this.modify_qp(command, QpState::INIT, QpState::RTR))
            }
            Opcode::RTR2RTS_QP => {
                self.call(input, |this, command, _| this.modify_qp(command, QpState::RTR, QpState::RTS))
            }
            Opcode::RTS2RTS_QP => {
                self.call(input, |this, command, _| this.modify_qp(command, QpState::RTS, QpState::RTS))
            }
            Opcode::SQERR2RTS_QP => {
                self.call(input, |this, command, _| this.modify_qp(command, QpState::SQER, QpState::RTS))
            }
            Opcode::TO_ERR_QP => self.call(input, |this, command, _| this.stop_qp(command, QpState::ERR)),
            Opcode::TO_RST_QP => self.call(input, |this, command, _| this.stop_qp(command, QpState::RST)),
            Opcode::QUERY_QP => self.call(input, Self::query_qp),
            Opcode::ALLOC_Q_COUNTER => self.call(input, Self::alloc_counters),
            Opcode::DEALLOC_Q_COUNTER => self.call(input, Self::dealloc_counters),
            Opcode::QUERY_Q_COUNTER => self.call(input, Self::query_counters),

            Opcode::ATTACH_TO_MCG => self.call(input, Self::join_group),
            Opcode::DETACH_FROM_MCG => self.call(input, Self::leave_group),

            Opcode::ALLOC_TRANSPORT_DOMAIN => self.call(input, Self::alloc_transport_domain),
            Opcode::DEALLOC_TRANSPORT_DOMAIN => self.call(input, Self::dealloc_transport_domain),
            Opcode::CREATE_TIS => self.call(input, Self::create_tis),
            Opcode::MODIFY_TIS => self.call(input, Self::modify_tis),
            Opcode::DESTROY_TIS => self.call(input, Self::destroy_tis),
            Opcode::CREATE_TIR => self.call(input, Self::create_tir),
            Opcode::MODIFY_TIR => self.call(input, Self::modify_tir),
            Opcode::DESTROY_TIR => self.call(input, Self::destroy_tir),
            Opcode::CREATE_RQT => self.call(input, Self::create_rqt),
            Opcode::MODIFY_RQT => self.call(input, Self::modify_rqt),
            Opcode::DESTROY_RQT => self.call(input, Self::destroy_rqt),
            Opcode::CREATE_SQ => self.call(input, Self::create_sq),
            Opcode::MODIFY_SQ => self.call(input, Self::modify_sq),
            Opcode::QUERY_SQ => self.call(input, Self::query_sq),
            Opcode::DESTROY_SQ => self.call(input, Self::destroy_sq),
            Opcode::CREATE_RQ => self.call(input, Self::create_rq),
            Opcode::MODIFY_RQ => self.call(input, Self::modify_rq),
            Opcode::QUERY_RQ => self.call(input, Self::query_rq),
            Opcode::DESTROY_RQ => self.call(input, Self::destroy_rq),

            Opcode::CREATE_FLOW_TABLE => self.call(input, Self::create_flow_table),
            Opcode::MODIFY_FLOW_TABLE => self.call(input, Self::modify_flow_table),
            Opcode::DESTROY_FLOW_TABLE => self.call(input, Self::destroy_flow_table),
            Opcode::SET_FLOW_TABLE_ROOT => self.call(input, Self::set_flow_table_root),
            Opcode::CREATE_FLOW_GROUP => self.call(input, Self::create_flow_group),
            Opcode::DESTROY_FLOW_GROUP => self.call(input, Self::destroy_flow_group),
            Opcode::SET_FLOW_TABLE_ENTRY => self.call(input, Self::set_flow_entry),
            Opcode::DELETE_FLOW_TABLE_ENTRY => self.call(input, Self::delete_flow_entry),

            Opcode::ACCESS_REG => self.call(input, Self::access_register),
            Opcode::QUERY_VPORT_STATE => self.call(input, Self::query_port_state),
            Opcode::MODIFY_VPORT_STATE => self.call(input, Self::modify_uplink),
            Opcode::QUERY_NIC_VPORT_CONTEXT => self.call(input, Self::query_ethernet_port),
            Opcode::MODIFY_NIC_VPORT_CONTEXT => self.call(input, Self::modify_ethernet_port),
            Opcode::SET_L2_TABLE_ENTRY => self.call(input, Self::set_l2_table_entry),
            Opcode::SET_ROCE_ADDRESS => self.call(input, Self::set_roce_address),
            Opcode::QUERY_ROCE_ADDRESS => self.call(input, Self::query_roce_address),
            Opcode::QUERY_HCA_VPORT_CONTEXT => self.call(input, Self::query_infiniband_port),
            Opcode::MODIFY_HCA_VPORT_CONTEXT => self.call(input, Self::modify_infiniband_port),
            Opcode::QUERY_HCA_VPORT_GID => self.call(input, Self::query_gid),
            Opcode::QUERY_HCA_VPORT_PKEY => self.call(input, Self::query_pkey),
            Opcode::MAD_IFC => self.call(input, Self::management_datagram),
            Opcode::QUERY_VPORT_COUNTER => self.call(input, Self::query_port_counters),
            _ => refuse!(Status::BAD_OP_ERR, "the model has no such command"),
        }
    }

    fn check_stage(&self, opcode: Opcode) -> Outcome<()> {
        let (first, last) = match opcode {
            Opcode::NOP => return Ok(()),
            Opcode::ENABLE_HCA => (Stage::Disabled, Stage::Disabled),
            Opcode::DISABLE_HCA | Opcode::SET_ISSI | Opcode::SET_HCA_CAP | Opcode::INIT_HCA => {
                (Stage::Enabled, Stage::Enabled)
            }
            Opcode::QUERY_ISSI
            | Opcode::QUERY_PAGES
            | Opcode::MANAGE_PAGES
            | Opcode::QUERY_HCA_CAP
            | Opcode::QUERY_ADAPTER
            | Opcode::ACCESS_REG => (Stage::Enabled, Stage::Initialised),
            _ => (Stage::Initialised, Stage::Initialised),
        };
        let stage = self.firmware.stage;
        if !(first..=last).contains(&stage) {
            refuse!(Status::BAD_SYS_STATE_ERR, "the function is {stage:?}, and must be {first:?}");
        }
        Ok(())
    }
}
