//! The two ends that a check runs between, and the waits on their completions.

use std::collections::VecDeque;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bareverbs::raw::Attributes;
use bareverbs::{
    Access, Completion, CompletionQueue, Device, Operation, Payload, ProtectionDomain, QpOptions, QpState,
    QueuePair, Request, Status, Transport,
};

use crate::memory::{filled, pattern, same_bytes};
use crate::verdict::{Checked, Stop, present, same, skip_unless};

/// How long something that must happen may take.
pub const DEADLINE: Duration = Duration::from_secs(20);
/// How long to watch for something that must not happen.
pub const QUIET: Duration = Duration::from_millis(20);
/// How long a VF's link may take to come up. Opening a PF waits for its own.
const LINK_DEADLINE: Duration = Duration::from_secs(3);

/// Gives the port of a device that has just been opened time to become active.
pub fn await_link(device: &Device) -> bareverbs::Result<()> {
    let (events, start) = (device.events()?, Instant::now());
    while !device.port()?.active && events.wait(LINK_DEADLINE.saturating_sub(start.elapsed())).is_some() {}
    Ok(())
}

/// Where checks run: each end has a protection domain of its own.
pub struct Rig {
    pub(crate) near: ProtectionDomain,
    pub(crate) far: ProtectionDomain,
    pub(crate) mtu: usize,
    pub(crate) one_function: bool,
}

impl Rig {
    /// Both ends on one function, which needs no cable and no peer.
    pub fn loopback(device: &Device) -> bareverbs::Result<Self> {
        Ok(Self { one_function: true, ..Self::between(device, device)? })
    }

    /// One end on each of two functions that can reach each other.
    pub fn between(near: &Device, far: &Device) -> bareverbs::Result<Self> {
        let mtu = near.port()?.mtu.min(far.port()?.mtu) as usize;
        Ok(Self { near: near.protection_domain()?, far: far.protection_domain()?, mtu, one_function: false })
    }

    /// The sizes at which segmentation changes, and one of many packets.
    pub(crate) fn sizes(&self) -> [usize; 7] {
        [0, 1, self.mtu - 1, self.mtu, self.mtu + 1, 2 * self.mtu, 37 * self.mtu + 5]
    }

    /// Connected RC queue pairs: the near end, then the far one.
    #[track_caller]
    pub(crate) fn pair(&self) -> Checked<(End, End)> {
        self.pair_with(&QpOptions::default())
    }

    #[track_caller]
    pub(crate) fn pair_with(&self, options: &QpOptions) -> Checked<(End, End)> {
        connect(End::new(&self.near, options)?, End::new(&self.far, options)?)
    }

    /// A pair whose far queue pair allows only `access`, whatever the keys say.
    pub(crate) fn pair_granting(&self, access: Access) -> Checked<(End, End)> {
        let ((near, mut far), mut attributes) = (self.pair()?, Attributes::default());
        attributes.access = Some(access);
        far.qp.modify(QpState::ReadyToSend, &attributes)?;
        Ok((near, far))
    }
}

#[track_caller]
pub fn connect(mut near: End, mut far: End) -> Checked<(End, End)> {
    near.qp.connect(&far.qp.endpoint())?;
    far.qp.connect(&near.qp.endpoint())?;
    Ok((near, far))
}

/// A queue pair and its completion queue, whose send and receive completions are handed out apart.
pub struct End {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
    pub pd: ProtectionDomain,
    early: [VecDeque<Completion>; 2],
}

impl End {
    /// Enough for both queues of any check.
    pub const COMPLETIONS: u32 = 512;

    #[track_caller]
    pub fn new(pd: &ProtectionDomain, options: &QpOptions) -> Checked<Self> {
        Self::on(pd.device().completion_queue(Self::COMPLETIONS)?, pd, options)
    }

    #[track_caller]
    pub fn on(cq: CompletionQueue, pd: &ProtectionDomain, options: &QpOptions) -> Checked<Self> {
        let qp = pd.queue_pair(&cq, options)?;
        let reachable = qp.transport() == Transport::Rc || pd.device().port()?.active;
        skip_unless(reachable, "the port is down, and only RC has loopback")?;
        Ok(Self::from_queues((qp, cq), pd))
    }

    pub fn from_queues((qp, cq): (QueuePair, CompletionQueue), pd: &ProtectionDomain) -> Self {
        Self { qp, cq, pd: pd.clone(), early: Default::default() }
    }

    /// Posts a receive of `capacity` bytes.
    #[track_caller]
    pub fn offer(&mut self, capacity: usize) -> Checked {
        Ok(self.qp.receive(self.pd.buffer(capacity)?)?)
    }

    /// The next completion of the receive queue or of the send queue, whatever its status.
    #[track_caller]
    pub fn next(&mut self, receive: bool) -> Checked<Completion> {
        loop {
            if let Some(completion) = self.early[usize::from(receive)].pop_front() {
                return Ok(completion);
            }
            let completion = next_from(&mut self.cq)?;
            let received = matches!(completion.operation(), Operation::Receive | Operation::ReceiveWrite);
            self.early[usize::from(received)].push_back(completion);
        }
    }

    #[track_caller]
    pub fn sent(&mut self, status: Status) -> Checked<Completion> {
        let completion = self.next(false)?;
        same("the requester's status", completion.status(), status)?;
        Ok(completion)
    }

    #[track_caller]
    pub fn received(&mut self, status: Status) -> Checked<Completion> {
        let completion = self.next(true)?;
        same("the receiver's status", completion.status(), status)?;
        Ok(completion)
    }

    #[track_caller]
    pub fn received_bytes(&mut self, expected: &[u8]) -> Checked<Completion> {
        let completion = self.received(Status::Success)?;
        same_bytes("the message", completion.data(), expected)?;
        Ok(completion)
    }

    /// Posts a request, which must succeed.
    #[track_caller]
    pub fn complete(&mut self, request: Request<impl Payload>) -> Checked<Completion> {
        self.qp.post(request)?;
        self.sent(Status::Success)
    }

    /// Sends `len` bytes, which must arrive intact.
    #[track_caller]
    pub fn deliver(&mut self, peer: &mut Self, len: usize) -> Checked {
        let message = pattern(len, len);
        peer.offer(len)?;
        self.complete(Request::send(filled(&self.pd, &message)?))?;
        peer.received_bytes(&message).map(drop)
    }

    #[track_caller]
    pub fn stays_quiet(&mut self) -> Checked {
        let early = self.early.iter_mut().find_map(VecDeque::pop_front);
        match early.or(self.cq.wait(QUIET)?) {
            Some(stray) => Err(Stop::failed(format_args!("unexpected {stray:?}"))),
            None => Ok(()),
        }
    }

    #[track_caller]
    pub fn is_in(&self, state: QpState) -> Checked {
        same("the queue pair's state", self.qp.query()?.state, state)
    }
}

#[track_caller]
pub fn next_from(cq: &mut CompletionQueue) -> Checked<Completion> {
    present("after the deadline, a completion", cq.wait(DEADLINE)?)
}

/// Waits for something that raises no completion.
pub fn eventually(mut check: impl FnMut() -> Checked) -> Checked {
    let start = Instant::now();
    while start.elapsed() < DEADLINE {
        if check().is_ok() {
            return Ok(());
        }
        sleep(Duration::from_millis(1));
    }
    check()
}
