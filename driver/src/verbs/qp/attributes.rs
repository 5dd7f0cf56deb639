//! What a state change sets, and how the queue pair's context encodes it.

use hwmodel::context::{ATOMIC_MODE_IB_SPEC, OptParam, PathMtu, Qpc};
use hwmodel::uar::INDEX_MASK;
use hwmodel::{Psn, Qpn};

use super::{Path, QpOptions, Transport};
use crate::error::{Error, Result};
use crate::sys::after_locks;
use crate::verbs::{Access, Device, within};

/// The arguments of [`QueuePair::modify`](super::QueuePair::modify), as in `ibv_qp_attr`. Start from the default.
///
/// The codes are those of [`QpOptions`]. A value that the state change does not take is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// What the peer may do, if its key allows. Any change may set it. Reads and atomics are granted only from
    /// ready-to-receive on, and only if `responder_reads` is not 0.
    pub access: Option<Access>,
    /// A UD queue pair's key. Any change may set it.
    pub qkey: Option<u32>,
    /// The way to the peer. RC and UC need it to become ready to receive.
    pub path: Option<Path>,
    /// The peer's queue pair. Likewise.
    pub remote_queue_pair: Option<u32>,
    /// The path MTU in bytes, on becoming ready to receive. The default is the port's. A larger one is accepted, as
    /// by Linux, but the port drops the packets that are too long for it.
    pub mtu: Option<u32>,
    /// The peer's first sequence number, on becoming ready to receive.
    pub receive_psn: Option<u32>,
    /// How many reads and atomics the peer may have outstanding, on becoming ready to receive.
    pub responder_reads: Option<u32>,
    /// The pause for a peer that finds no receive, on becoming ready to receive or later.
    pub rnr_delay: Option<u8>,
    /// This side's first sequence number, on becoming ready to send.
    pub send_psn: Option<u32>,
    /// How many reads and atomics this side may have outstanding, on becoming ready to send.
    pub initiator_reads: Option<u32>,
    /// The acknowledgement timeout, on becoming ready to send.
    pub timeout: Option<u8>,
    /// The retries after a timeout, on becoming ready to send.
    pub retries: Option<u8>,
    /// The retries when the peer has no receive, on becoming ready to send.
    pub rnr_retries: Option<u8>,
}

impl QpOptions {
    /// The attributes that do not depend on the peer.
    pub(crate) fn attributes(&self) -> Attributes {
        Attributes {
            mtu: self.mtu,
            rnr_delay: Some(self.rnr_delay),
            send_psn: self.first_psn,
            timeout: Some(self.timeout),
            retries: Some(self.retries),
            rnr_retries: Some(self.rnr_retries),
            ..Attributes::default()
        }
    }
}

fn path_mtu(bytes: u32) -> Result<PathMtu> {
    (1..=5)
        .map(PathMtu)
        .find(|mtu| mtu.bytes() == Some(bytes))
        .ok_or_else(|| Error::invalid("path MTU", format!("{bytes} is not 256, 512, 1024, 2048 or 4096")))
}

fn log_reads(reads: Option<u32>) -> u8 {
    reads.unwrap_or(1).next_power_of_two().ilog2() as u8
}

/// What a connected queue pair lets its peer do.
#[derive(Clone, Copy, Default)]
pub(super) struct Grant {
    pub(super) access: Access,
    /// Whether the responder has room for reads and atomics. Until then, only writes are granted.
    pub(super) has_reads: bool,
}

impl Grant {
    /// Sets the rights, and returns the mask that says so.
    pub(super) fn encode(self, device: &Device, transport: Transport, context: &mut Qpc) -> u32 {
        let atomic = self.has_reads && self.access.contains(Access::ATOMIC) && device.info().atomics;
        context
            .set_rwe(self.access.contains(Access::WRITE))
            .set_rre(self.has_reads && self.access.contains(Access::READ))
            .set_rae(atomic)
            .set_atomic_mode(if atomic { ATOMIC_MODE_IB_SPEC } else { 0 });
        OptParam::RWE.0 | if transport == Transport::Rc { OptParam::RRE.0 | OptParam::RAE.0 } else { 0 }
    }
}

impl Attributes {
    /// Refuses what would not fit its field, or what the device does not offer.
    pub(super) fn check(&self, device: &Device) -> Result<()> {
        let limits = [
            ("remote queue pair number", self.remote_queue_pair, INDEX_MASK),
            ("receive sequence number", self.receive_psn, INDEX_MASK),
            ("send sequence number", self.send_psn, INDEX_MASK),
            ("responder_reads", self.responder_reads, device.info().max_reads),
            ("initiator_reads", self.initiator_reads, device.info().max_reads),
            ("rnr_delay", self.rnr_delay.map(u32::from), 31),
            ("timeout", self.timeout.map(u32::from), 31),
            ("retries", self.retries.map(u32::from), 7),
            ("rnr_retries", self.rnr_retries.map(u32::from), 7),
        ];
        limits.into_iter().try_for_each(|(what, value, limit)| within(what, value.unwrap_or(0), limit))?;
        self.mtu.map(path_mtu).transpose()?;
        self.path.as_ref().map_or(Ok(()), Path::check)
    }

    /// Sets what a connected queue pair needs to become ready to receive.
    pub(super) fn encode_peer(&self, device: &Device, local: Qpn, context: &mut Qpc) -> Result<()> {
        let (Some(path), Some(remote)) = (&self.path, self.remote_queue_pair.map(Qpn)) else {
            let reason = "a connected queue pair needs `path` and `remote_queue_pair` to receive".to_owned();
            return Err(Error::invalid("state change", reason));
        };
        let room = device.hca().port().mtu();
        let mtu = self.mtu.unwrap_or(room);
        if mtu > room {
            after_locks(move || {
                tracing::warn!("the path MTU {mtu} is above the port's {room}, so longer packets may be lost")
            });
        }
        let mut address = context.primary_address_path();
        path.encode(device, context.st(), [local, remote], &mut address);
        context
            .set_primary_address_path(address)
            .set_remote_qpn(remote)
            .set_mtu(path_mtu(mtu)?)
            .set_log_msg_max(device.info().max_message.ilog2() as u8)
            .set_next_rcv_psn(Psn::new(self.receive_psn.unwrap_or(0)));
        Ok(())
    }

    /// Sets what only an RC queue pair needs to become ready to receive.
    pub(super) fn encode_responder(&self, context: &mut Qpc) {
        context.set_log_rra_max(log_reads(self.responder_reads)).set_min_rnr_nak(self.rnr_delay.unwrap_or(0));
    }

    /// Sets what only an RC queue pair needs to become ready to send.
    pub(super) fn encode_requester(&self, context: &mut Qpc) {
        let address = *context.primary_address_path().set_ack_timeout(self.timeout.unwrap_or(0));
        context
            .set_primary_address_path(address)
            .set_log_sra_max(log_reads(self.initiator_reads))
            .set_retry_count(self.retries.unwrap_or(0))
            .set_rnr_retry(self.rnr_retries.unwrap_or(0));
    }
}
