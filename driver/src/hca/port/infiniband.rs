//! Reads what the subnet manager has made of an InfiniBand port.
//!
//! Firmware that virtualises the port (`ib_virt`) answers vport queries. Other firmware is asked as a subnet manager
//! would ask it, with management datagrams.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use hwmodel::cmd::{
    HcaVportContext, IB_PORT_ACTIVE, MAD_BASE_VERSION, MAD_CLASS_SUBNET, MAD_GET, MAD_GUID_INFO,
    MAD_PORT_INFO, MadIfcIn, Opcode, PortInfo, QueryHcaVportContextIn, QueryHcaVportGidIn, Smp,
};
use hwmodel::{Gid, Layout, Mac};

use super::{GID_INDEX, LinkInfo, LinkLayer, PORT_NUMBER, choose_mtu, largest_mtu, read_mtu_register};
use crate::error::{DeviceFailure, Result};
use crate::hca::caps::Capabilities;
use crate::hca::command::CommandQueue;
use crate::spec::NetworkOptions;
use crate::sys::lock;

const REMEDY: &str = "the subnet manager sets that";

/// MAD_IFC's `op_mod`: skip the checks of the management key and the baseboard key.
const IGNORE_KEYS: u16 = 3;

pub(super) fn is_up(commands: &CommandQueue, caps: &Capabilities) -> Result<bool> {
    let state = if caps.general.ib_virt() {
        query_vport(commands)?.vport_state()
    } else {
        query_port(commands)?.port_state()
    };
    Ok(state == IB_PORT_ACTIVE)
}

/// What the subnet manager has set at one time.
struct Settings {
    lid: u16,
    gid: Gid,
    /// The most payload that the port takes.
    room: u32,
    grh_required: bool,
}

/// The latest settings. Readers take no lock, which a forked child might have inherited held.
#[derive(Debug, Default)]
pub(super) struct Subnet {
    lid: AtomicU16,
    /// The prefix and the GUID.
    gid: [AtomicU64; 2],
    mtu: AtomicU32,
    /// How many asynchronous events had come before they were read.
    events: AtomicU64,
    writing: Mutex<()>,
}

impl Subnet {
    pub(super) fn lid(&self) -> u16 {
        self.lid.load(Relaxed)
    }

    pub(super) fn gid(&self) -> Gid {
        let [prefix, guid] = self.gid.each_ref().map(|half| u128::from(half.load(Relaxed)));
        Gid((prefix << 64 | guid).to_be_bytes())
    }

    pub(super) fn mtu(&self) -> u32 {
        self.mtu.load(Relaxed)
    }

    pub(super) fn follow(
        &self,
        commands: &CommandQueue,
        caps: &Capabilities,
        mtu: Option<u32>,
        events: u64,
    ) -> Result<()> {
        if self.events.load(Acquire) < events {
            self.store(&read_settings(commands, caps)?, mtu, events);
        }
        Ok(())
    }

    fn store(&self, settings: &Settings, asked_mtu: Option<u32>, events: u64) {
        let _writing = lock(&self.writing);
        if self.events.load(Relaxed) > events {
            return;
        }
        self.lid.store(settings.lid, Relaxed);
        for (half, &bytes) in self.gid.iter().zip(settings.gid.0.as_chunks().0) {
            half.store(u64::from_be_bytes(bytes), Relaxed);
        }
        self.mtu.store(largest_mtu(settings.room.min(asked_mtu.unwrap_or(u32::MAX))), Relaxed);
        self.events.store(events, Release);
    }
}

pub(super) fn configure(
    commands: &CommandQueue,
    caps: &Capabilities,
    network: &NetworkOptions,
) -> Result<LinkInfo> {
    let (settings, subnet) = (read_settings(commands, caps)?, Subnet::default());
    subnet.store(&settings, network.mtu, 0);
    Ok(LinkInfo {
        layer: LinkLayer::InfiniBand,
        mac: Mac::default(),
        gid: settings.gid,
        mtu: choose_mtu(network.mtu, settings.room, REMEDY)?,
        grh_required: settings.grh_required,
        subnet: Some(Arc::new(subnet)),
    })
}

fn read_settings(commands: &CommandQueue, caps: &Capabilities) -> Result<Settings> {
    let mut gid = Gid::default();
    let (lid, room, grh_required) = if caps.general.ib_virt() {
        let query = *QueryHcaVportGidIn::new().set_gid_index(GID_INDEX.into());
        gid.0.copy_from_slice(&commands.exchange(&query, &[], size_of::<Gid>())?.1);
        let vport = query_vport(commands)?;
        (vport.lid(), read_mtu_register(commands)?.oper_mtu().into(), vport.grh_required())
    } else {
        let port = query_port(commands)?;
        gid.0[..8].copy_from_slice(&port.gid_prefix().to_be_bytes());
        gid.0[8..].copy_from_slice(&get_attribute(commands, MAD_GUID_INFO, 0)?[..8]);
        (port.lid(), 128 << port.neighbor_mtu(), false)
    };
    Ok(Settings { lid, gid, room, grh_required })
}

fn query_vport(commands: &CommandQueue) -> Result<HcaVportContext> {
    Ok(commands.execute(&QueryHcaVportContextIn::new())?.hca_vport_context())
}

fn query_port(commands: &CommandQueue) -> Result<PortInfo> {
    Ok(PortInfo::from_prefix(&get_attribute(commands, MAD_PORT_INFO, PORT_NUMBER.into())?))
}

fn get_attribute(commands: &CommandQueue, attribute: u16, modifier: u32) -> Result<[u8; 64]> {
    let mut request = Smp::new();
    request.set_base_version(MAD_BASE_VERSION).set_mgmt_class(MAD_CLASS_SUBNET).set_class_version(1);
    request.set_method(MAD_GET).set_attr_id(attribute).set_attr_mod(modifier);
    let command = *MadIfcIn::new().set_op_mod(IGNORE_KEYS).set_port(PORT_NUMBER).set_mad(request.0);
    let answer = Smp(commands.execute(&command)?.response_mad_packet());
    if answer.status() != 0 {
        let detail = format!("status {:#x} for attribute {attribute:#x}", answer.status());
        return Err(commands.function().fail(DeviceFailure::BadAnswer { opcode: Opcode::MAD_IFC, detail }));
    }
    Ok(answer.data())
}
