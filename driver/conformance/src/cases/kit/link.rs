//! Shows what the device finds in lent memory, by having it send that memory to itself.
#![allow(unsafe_code, reason = "registrations that outlast a fork or an unmap need the raw layer")]

use bareverbs::raw::{Data, MemoryKey, Rights, Segment};
use bareverbs::{Buffer, ProtectionDomain, Request, Status};

use super::pages::{LEN, fill};
use crate::memory::same_bytes;
use crate::rig::End;
use crate::verdict::{Checked, present};

/// Two queue pairs in loopback. The far one always has a receive of [`LEN`] bytes posted.
pub struct Loopback {
    pub pd: ProtectionDomain,
    pub near: End,
    far: End,
}

/// Registers memory by address, without the cache. The caller drops the key before the memory, unless the case is
/// about not doing so.
#[track_caller]
pub fn register(pd: &ProtectionDomain, memory: &mut [u8]) -> Checked<MemoryKey> {
    // SAFETY: the cases only send from such memory, and wait for each send.
    Ok(unsafe { pd.register(memory.as_mut_ptr(), memory.len(), Rights::LOCAL_WRITE) }?)
}

impl Loopback {
    #[track_caller]
    pub fn on(pd: &ProtectionDomain) -> Checked<Self> {
        let [near, mut far] =
            <[_; 2]>::from(pd.loopback()?).map(|end| End::from_queues(end.into_queues(), pd));
        far.offer(LEN)?;
        Ok(Self { pd: pd.clone(), near, far })
    }

    #[track_caller]
    fn arrival(&mut self) -> Checked<Vec<u8>> {
        let buffer: Buffer = present("the buffer", self.far.received(Status::Success)?.into_buffer())?;
        let bytes = buffer.to_vec();
        self.far.qp.receive(buffer)?;
        Ok(bytes)
    }

    /// Sends from where `part` is, under `key`, and expects `status`.
    #[track_caller]
    pub fn send(&mut self, key: &MemoryKey, part: &[u8], status: Status) -> Checked {
        let list = [Segment { address: part.as_ptr().addr() as u64, len: part.len() as u32, key: key.key() }];
        // SAFETY: the key and the memory are borrowed until the completion.
        unsafe { self.near.qp.post_raw(Request::send(Data::Gather(&list))) }?;
        self.near.sent(status).map(drop)
    }

    /// What the device finds where `part` is, under `key`.
    #[track_caller]
    pub fn carry(&mut self, key: &MemoryKey, part: &[u8]) -> Checked<Vec<u8>> {
        self.send(key, part, Status::Success)?;
        self.arrival()
    }

    /// Rewrites `part`, and the device must find the new bytes under `key`.
    #[track_caller]
    pub fn carries_new_bytes(&mut self, key: &MemoryKey, part: &mut [u8], seed: usize) -> Checked {
        let written = fill(part, seed);
        same_bytes("the message", &self.carry(key, part)?, &written)
    }

    /// Lends `memory` through the cache, and returns what the device finds in its last [`LEN`] bytes.
    #[track_caller]
    pub fn carry_lent(&mut self, memory: &[u8]) -> Checked<Vec<u8>> {
        let near = &mut self.near;
        self.pd.lend(memory, |loan| {
            let end = loan.slice(memory.len().saturating_sub(LEN)..)?.buffer()?;
            Ok(near.complete(Request::send(end)).map(drop))
        })??;
        self.arrival()
    }

    /// Rewrites the end of `memory` and lends all of it. The device must find the new bytes.
    #[track_caller]
    pub fn lends_new_bytes(&mut self, memory: &mut [u8], seed: usize) -> Checked {
        let start = memory.len().saturating_sub(LEN);
        let written = fill(&mut memory[start..], seed);
        same_bytes("the message", &self.carry_lent(memory)?, &written)
    }
}
