//! Queue pairs: making them, and ending them without losing a buffer.

#![allow(unsafe_code, reason = "divides a DMA mapping between the two work queues")]

mod attributes;
mod options;
mod path;
mod post;
mod state;

use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::Duration;

pub use attributes::Attributes;
use hwmodel::Qpn;
use hwmodel::cmd::{CreateQpIn, DestroyQpIn, QpToErrIn, QpToRstIn};
use hwmodel::context::{PM_STATE_MIGRATED, Qpc, RqType, ServiceType};
use hwmodel::uar::{RECORD_RECEIVE, RECORD_SEND, SEND_DOORBELL};
use hwmodel::wqe::{BLOCK_BYTES, SEGMENT_BYTES};
pub use options::{QpOptions, Transport};
pub use path::{AddressHandle, Path};
pub use post::Batch;
pub use state::{QpInfo, QpState};

use self::attributes::Grant;
use super::queue::{Doorway, Ledger, ReceiveQueue, ReceiveShape, SendQueue, SendShape, Side};
use super::{CqHandle, Event, NoProbe, Probe, ProtectionDomain, queue_pages};
use crate::dma::{DmaMemory, DoorbellRecord};
use crate::error::{Error, Result};
use crate::sys::{ForkFlag, after_locks};

/// The capability of a device that refuses format 0, free-running timestamps. Format 1 is its own default.
const ONLY_REAL_TIME_STAMPS: u8 = 1;
/// How long a dropped queue pair may take to give back the shared receive that it was filling.
const LAST_RECEIVE_TIMEOUT: Duration = Duration::from_secs(1);

/// A send queue and a receive queue.
///
/// Dropping or [resetting](Self::reset) it stops the device first. What was outstanding then comes back through the
/// completion queue as [`Status::Flushed`](super::Status::Flushed).
pub struct QueuePair<P = NoProbe> {
    send: SendQueue,
    receive: ReceiveQueue,
    probe: P,
    object: Object,
}

/// The queue pair as the device knows it.
struct Object {
    epoch: ForkFlag,
    number: Qpn,
    /// The last state asked for. A failure can take the device's further.
    state: QpState,
    first_psn: u32,
    options: QpOptions,
    /// What creation and every state change say alike.
    context: Qpc,
    grant: Grant,
    /// The send side, then the receive side.
    sides: [(CqHandle, Arc<Ledger>); 2],
    memory: DmaMemory,
    record: DoorbellRecord,
    domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// Makes a queue pair whose requests and receives complete on `cq`. Receives can be posted at once, and requests
    /// once it is connected.
    pub fn queue_pair(&self, cq: &impl AsRef<CqHandle>, options: &QpOptions) -> Result<QueuePair> {
        self.queue_pair_with(cq, cq, options)
    }

    /// As [`queue_pair`](Self::queue_pair), with a completion queue for each side.
    pub fn queue_pair_with(
        &self,
        send_cq: &impl AsRef<CqHandle>,
        receive_cq: &impl AsRef<CqHandle>,
        options: &QpOptions,
    ) -> Result<QueuePair> {
        let mut pair = self.raw_queue_pair(send_cq.as_ref(), receive_cq.as_ref(), options)?;
        pair.initialise()?;
        Ok(pair)
    }

    /// Makes a queue pair and leaves it in [`QpState::Reset`], for [`QueuePair::modify`].
    pub fn raw_queue_pair(
        &self,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        options: &QpOptions,
    ) -> Result<QueuePair> {
        let (hca, device) = (self.hca(), self.device());
        device.check()?;
        let shared = options.shared.as_deref();
        let others =
            [Some(send_cq.device()), Some(receive_cq.device()), shared.map(|queue| queue.domain.device())];
        if others.into_iter().flatten().any(|other| other != device) {
            let reason =
                "its completion queues and shared receive queue must be on its own device".to_owned();
            return Err(Error::invalid("queue pair", reason));
        }
        options.attributes().check(device)?;
        let send_shape = SendShape::new(options, device.info(), hca.port().mtu())?;
        let receive_depth = if shared.is_some() { 0 } else { options.receive_depth };
        let receive_shape = ReceiveShape::new(receive_depth, options.max_scatter, false, device.info())?;
        let memory = hca.alloc_dma(receive_shape.bytes() + send_shape.blocks as usize * BLOCK_BYTES)?;
        let record = hca.doorbell_record()?;

        let mut context = Qpc::new();
        context
            .set_st(match options.transport {
                Transport::Rc => ServiceType::RC,
                Transport::Uc => ServiceType::UC,
                Transport::Ud => ServiceType::UD,
            })
            .set_pm_state(PM_STATE_MIGRATED)
            .set_pd(self.number())
            .set_cqn_snd(send_cq.number())
            .set_cqn_rcv(receive_cq.number());
        let (log_page_size, pages) = queue_pages(&memory);
        let mut new = context;
        new.set_uar_page(send_cq.uar().index())
            .set_dbr_addr(record.iova())
            .set_log_page_size(log_page_size)
            .set_ts_format((hca.capabilities().roce.qp_ts_format() == ONLY_REAL_TIME_STAMPS).into())
            .set_log_sq_size(send_shape.blocks.ilog2() as u8);
        match shared {
            Some(queue) => new.set_rq_type(RqType::SHARED).set_srqn_rmpn_xrqn(queue.number),
            None if receive_depth == 0 => new.set_rq_type(RqType::NONE),
            None => new
                .set_log_rq_size(receive_shape.entries.ilog2() as u8)
                .set_log_rq_stride((receive_shape.stride / SEGMENT_BYTES as u32).ilog2() as u8),
        };
        let number = hca.execute_with(CreateQpIn::new().set_qpc(new), &pages)?.qpn();

        let sides = [(send_cq, Side::Send), (receive_cq, Side::Receive)]
            .map(|(cq, side)| open(cq, number, side, options));
        let (epoch, state, options, domain) =
            (ForkFlag::current(), QpState::Reset, options.clone(), self.clone());
        let (first_psn, grant) = (0, Grant::default());
        let object = Object {
            epoch,
            number,
            state,
            first_psn,
            options,
            context,
            grant,
            sides,
            memory,
            record,
            domain,
        };
        let (ring, record) = (object.memory.as_ptr(), object.record.as_ptr());
        let [send_ledger, receive_ledger] = object.ledgers();
        // SAFETY: the memory holds the receive ring and then the send ring, and lives in the same queue pair.
        let (send, receive) = unsafe {
            let doorbell = send_cq.uar().doorbell(SEND_DOORBELL);
            let doorway = Doorway {
                ring: ring.add(receive_shape.bytes()),
                record: record.add(RECORD_SEND).cast(),
                doorbell,
            };
            let receive =
                ReceiveQueue::new(receive_shape, ring, record.add(RECORD_RECEIVE).cast(), receive_ledger);
            (SendQueue::new(send_shape, doorway, send_ledger), receive)
        };
        Ok(QueuePair { send, receive, probe: NoProbe, object })
    }
}

/// Starts a ledger for one side of a queue pair.
fn open(cq: &CqHandle, number: Qpn, side: Side, options: &QpOptions) -> (CqHandle, Arc<Ledger>) {
    let ledger = match (side, &options.shared) {
        (Side::Send, _) => Ledger::new(number, side, options.send_depth, None),
        (Side::Receive, None) => Ledger::new(number, side, options.receive_depth, None),
        (Side::Receive, shared) => Ledger::new(number, side, 0, shared.clone()),
    };
    cq.attach(&ledger);
    (cq.clone(), ledger)
}

impl Object {
    fn ledgers(&self) -> [Arc<Ledger>; 2] {
        self.sides.each_ref().map(|(_, ledger)| ledger.clone())
    }

    /// Ends the device's work on the queue pair, and lets the completion queues hand back what is outstanding.
    fn stop(&mut self) -> Stopped {
        let trouble = self.return_shared_receive().err();
        if self.state != QpState::Reset {
            // If the device refuses this, it loses all access to memory.
            self.domain.hca().destroy(QpToRstIn::new().set_qpn(self.number));
        }
        self.state = QpState::Reset;
        for (cq, ledger) in &self.sides {
            cq.retire(ledger);
        }
        Stopped { sides: self.sides.clone(), trouble }
    }

    /// A reset would silently swallow a shared receive that is half filled. The error state completes it.
    fn return_shared_receive(&self) -> Result<()> {
        if self.options.shared.is_none() || matches!(self.state, QpState::Reset | QpState::Init) {
            return Ok(());
        }
        // Not a channel, for which the process may have no descriptor left.
        let ((heard, last_receive), own) =
            (mpsc::channel(), Event::LastReceive { queue_pair: self.number.0 });
        let _hook = self.domain.device().on_event(move |event| {
            if event == own || event == Event::DeviceFailed {
                _ = heard.send(());
            }
        })?;
        if self.query()?.state != QpState::Error {
            self.domain.hca().execute(QpToErrIn::new().set_qpn(self.number))?;
            _ = last_receive.recv_timeout(LAST_RECEIVE_TIMEOUT);
        }
        Ok(())
    }

    /// After [`stop`](Self::stop), starts both sides afresh.
    fn reopen(&mut self) {
        self.sides =
            self.sides.each_ref().map(|(cq, ledger)| open(cq, self.number, ledger.side, &self.options));
    }
}

/// The part of a stop that runs the program's code: a notice, the logger, and the drop of buffers that have no
/// completion queue to go to. So this is dropped only once the queue pair is in order again.
#[must_use]
struct Stopped {
    sides: [(CqHandle, Arc<Ledger>); 2],
    trouble: Option<Error>,
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.sides.iter().for_each(|(cq, ledger)| cq.announce(ledger));
        if let Some(error) = self.trouble.take() {
            let number = self.sides[0].1.number;
            after_locks(move || {
                tracing::debug!(
                    "queue pair {number} may keep a shared receive until its queue is dropped: {error}"
                );
            });
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            // The number is given up last, so that no other queue pair's completions can pass for this one's.
            let _stopped = self.stop();
            self.domain.hca().destroy(DestroyQpIn::new().set_qpn(self.number));
        }
    }
}

impl<P> QueuePair<P> {
    /// The number by which peers, completions and events name it.
    pub fn number(&self) -> u32 {
        self.object.number.0
    }

    /// The service that it gives.
    pub fn transport(&self) -> Transport {
        self.object.options.transport
    }

    /// The domain that its buffers must come from.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.object.domain
    }

    /// Hands the queue pair to `probe` to watch.
    pub fn with_probe<Q: Probe>(self, probe: Q) -> QueuePair<Q> {
        QueuePair { send: self.send, receive: self.receive, probe, object: self.object }
    }

    /// The queue pair's probe.
    pub fn probe(&mut self) -> &mut P {
        &mut self.probe
    }

    pub(crate) fn options(&self) -> &QpOptions {
        &self.object.options
    }

    /// Chosen anew at each reset, so that packets of an earlier connection do not fit the next.
    pub(crate) fn first_psn(&self) -> u32 {
        self.object.first_psn
    }

    pub(crate) fn completes_only_on(&self, cq: &CqHandle) -> bool {
        self.object.sides.iter().all(|(own, _)| own.device() == cq.device() && own.number() == cq.number())
    }
}

impl<P> fmt::Debug for QueuePair<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QueuePair({}, {:?})", self.object.number, self.transport())
    }
}
