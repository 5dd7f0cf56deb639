//! The memory of messages, with the keys by which rails reach it. The keys always go first.

#![expect(unsafe_code, reason = "registers messages where they lie")]

use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex, PoisonError};

use memmap2::MmapMut;

use super::protocol::frame::Bytes;
use super::protocol::net::RailId;
use crate::raw::{self, MemoryKey, Rights, Segment};
use crate::{Access, ProtectionDomain, QueuePair, Refusal, Remote, Request};

/// A message that is being sent.
pub struct Source {
    keys: Vec<(RailId, MemoryKey)>,
    holding: Holding,
}

enum Holding {
    Shared(Arc<Vec<u8>>),
    /// Only one that is too short to be exposed lies inline, and so can move.
    Copied(Bytes),
    Borrowed(*const [u8]),
}

// SAFETY: the pointer stands for a shared slice of bytes.
unsafe impl Send for Source {}

impl From<&[u8]> for Source {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self { keys: Vec::new(), holding: Holding::Copied(Bytes::from(bytes)) }
    }
}

impl Source {
    pub fn shared(owner: Arc<Vec<u8>>) -> Self {
        Self { keys: Vec::new(), holding: Holding::Shared(owner) }
    }

    /// # Safety
    ///
    /// The source must be dropped before the borrow ends.
    pub unsafe fn borrowed(bytes: &[u8]) -> Self {
        Self { keys: Vec::new(), holding: Holding::Borrowed(bytes) }
    }

    pub fn expose(&mut self, rail: RailId, domain: &ProtectionDomain) -> Option<Remote> {
        let (bytes, rights) = (self.as_ref(), Rights::LOCAL_READ.with_remote(Access::READ));
        // SAFETY: the bytes outlive the key, which cannot write, and they are behind shared references only.
        let key = unsafe { domain.register_cached(bytes.as_ptr().cast_mut(), bytes.len(), rights) };
        let key = key.inspect_err(note_copying).ok()?;
        let remote = Remote::new(key.address(), bytes.len() as u64, key.key());
        self.keys.push((rail, key));
        Some(remote)
    }

    pub fn forget(&mut self, rail: RailId) {
        self.keys.retain(|(own, _)| *own != rail);
    }
}

impl AsRef<[u8]> for Source {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        match &self.holding {
            Holding::Shared(bytes) => bytes,
            Holding::Copied(bytes) => bytes,
            // SAFETY: the bytes are borrowed for longer than `self` lives.
            Holding::Borrowed(bytes) => unsafe { &**bytes },
        }
    }
}

fn note_copying(error: &crate::Error) {
    tracing::debug!("a large message will be copied: {error}");
}

/// The memory of received messages that have been dropped. Using it again keeps the registration cache warm.
#[derive(Clone)]
pub struct Spares {
    maps: Arc<Mutex<Vec<MmapMut>>>,
    most_bytes: usize,
}

impl Spares {
    pub fn new(most_bytes: usize) -> Self {
        Self { maps: Arc::default(), most_bytes }
    }

    pub fn target(&self, len: usize) -> Option<Target> {
        let mut maps = self.maps.lock().unwrap_or_else(PoisonError::into_inner);
        let mut map = match maps.iter().rposition(|map| map.len() >= len && map.len() / 2 <= len) {
            Some(index) => maps.remove(index),
            None => MmapMut::map_anon(len).ok()?,
        };
        let start = map.as_mut_ptr();
        Some(Target { keys: Vec::new(), start, pages: Pages { map: Some(map), len, home: self.clone() } })
    }
}

/// The bytes of a large message, which no device can reach.
pub struct Pages {
    /// None only during the drop.
    map: Option<MmapMut>,
    len: usize,
    home: Spares,
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.map.as_deref().map_or(&[], |map| &map[..self.len])
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // Waiting is not worth it, and in a forked child would be for ever.
        let Ok(mut maps) = self.home.maps.try_lock() else { return };
        maps.extend(self.map.take());
        let mut bytes: usize = maps.iter().map(|map| map.len()).sum();
        while bytes > self.home.most_bytes && maps.len() > 1 {
            bytes -= maps.remove(0).len();
        }
    }
}

/// A large message that is being pulled.
pub struct Target {
    /// None where the registration failed.
    keys: Vec<(RailId, Option<MemoryKey>)>,
    /// Taken once, since no reference to the bytes may be made while a device writes to them.
    start: *mut u8,
    pages: Pages,
}

// SAFETY: the pointer is to pages that it owns.
unsafe impl Send for Target {}

impl Target {
    fn key(&self, rail: RailId) -> Option<&Option<MemoryKey>> {
        self.keys.iter().find_map(|(own, key)| (*own == rail).then_some(key))
    }

    pub fn prepare(&mut self, rail: RailId, domain: &ProtectionDomain) -> bool {
        if self.key(rail).is_none() {
            // SAFETY: the pages outlive the key, which gives peers no rights.
            let key = unsafe { domain.register_cached(self.start, self.pages.len, Rights::LOCAL_WRITE) };
            self.keys.push((rail, key.inspect_err(note_copying).ok()));
        }
        matches!(self.key(rail), Some(Some(_)))
    }

    /// The rail must have no read posted.
    pub fn forget(&mut self, rail: RailId) {
        self.keys.retain(|(own, _)| *own != rail);
    }

    /// Posts a read of `from` into `range`, on a queue pair of a rail that is prepared.
    pub fn read(
        &mut self,
        (rail, pair): (RailId, &mut QueuePair),
        range: Range<usize>,
        from: Remote,
        id: u64,
    ) -> Result<(), Refusal> {
        let key = self.key(rail).and_then(Option::as_ref).expect("the rail is prepared");
        let segment =
            Segment { address: key.address() + range.start as u64, len: range.len() as u32, key: key.key() };
        // SAFETY: no reference to the bytes exists until `finish`, which destroys the key first.
        unsafe { pair.post_raw(Request::read(raw::Data::Gather(&[segment]), from).id(id).signalled(true)) }
    }

    pub fn fill(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset.checked_add(bytes.len()).is_some_and(|end| end <= self.pages.len));
        // SAFETY: the range lies in the mapping, and no read is posted for it.
        unsafe { self.start.add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub fn finish(self) -> Pages {
        drop(self.keys);
        self.pages
    }
}
