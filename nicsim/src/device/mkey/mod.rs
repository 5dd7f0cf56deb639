//! Memory keys: access checks and translation, for single ranges and for gather and scatter lists.

mod umr;

use std::fmt;

use hwmodel::Mkey;
use hwmodel::context::{ACCESS_MODE_KLMS, ANY_QPN, Mkc};
use hwmodel::wqe::{DataSegment, SEGMENT_BYTES, ZERO_BYTE_COUNT_MEANS};

pub(super) use self::umr::Umr;
use super::{Table, log_limit};
use crate::device::dma::{DmaFault, DmaRegion, Iommu};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Rights: u8 {
        const LOCAL_READ = 1;
        const LOCAL_WRITE = 2;
        const REMOTE_READ = 4;
        const REMOTE_WRITE = 8;
        const ATOMIC = 16;
    }
}

impl Rights {
    fn granted_by(context: &Mkc) -> Self {
        let mut rights = Self::empty();
        rights.set(Self::LOCAL_READ, context.lr());
        rights.set(Self::LOCAL_WRITE, context.lw());
        rights.set(Self::REMOTE_READ, context.rr());
        rights.set(Self::REMOTE_WRITE, context.rw());
        rights.set(Self::ATOMIC, context.a());
        rights
    }
}

/// A key, with what the common access needs of its context ready to hand.
#[derive(Debug)]
pub(crate) struct MkeyContext {
    variant: u8,
    /// None, if an access needs more checks than these fields allow.
    rights: Rights,
    pub(crate) pd: u32,
    start: u64,
    len: u64,
    region: DmaRegion,
    pub(super) details: Box<Details>,
}

#[derive(Debug)]
pub(super) struct Details {
    context: Mkc,
    /// The range of another key that a window shows.
    pub(super) window: DataSegment,
}

impl MkeyContext {
    pub(crate) fn new(context: Mkc, region: DmaRegion) -> Self {
        let details = Box::new(Details { context, window: DataSegment::new() });
        let mut key = Self { variant: 0, rights: Rights::empty(), pd: 0, start: 0, len: 0, region, details };
        key.set_context(context);
        key
    }

    /// The first address and the length.
    pub(crate) fn span(context: &Mkc) -> (u64, u64) {
        if context.length64() { (0, u64::MAX) } else { (context.start_addr(), context.length()) }
    }

    pub(crate) fn context(&self) -> Mkc {
        self.details.context
    }

    pub(super) fn set_context(&mut self, context: Mkc) {
        self.details.context = context;
        let plain = !context.free() && !self.is_window() && context.qpn() == ANY_QPN;
        self.rights = if plain { Rights::granted_by(&context) } else { Rights::empty() };
        (self.variant, self.pd, (self.start, self.len)) =
            (context.mkey_7_0(), context.pd(), Self::span(&context));
    }

    pub(super) fn is_window(&self) -> bool {
        self.details.context.access_mode_1_0() == ACCESS_MODE_KLMS
    }
}

/// Why a key did not give access. It is boxed, so that results on the common path fit in registers.
#[derive(Debug)]
pub(crate) struct AccessError(Box<AccessCause>);

#[derive(Debug)]
pub(super) enum AccessCause {
    NoSuchKey(Mkey),
    Free(Mkey),
    OtherDomain(Mkey),
    OtherQueuePair(Mkey),
    Unbacked(Mkey),
    Unchangeable(Mkey, &'static str),
    Forbidden(Mkey, Rights),
    OutOfBounds { key: Mkey, address: u64, len: u64, start: u64, key_len: u64 },
    Dma(DmaFault),
}

impl AccessError {
    pub(super) fn key(&self) -> Option<Mkey> {
        use AccessCause::*;
        match *self.0 {
            NoSuchKey(key) | Free(key) | OtherDomain(key) | OtherQueuePair(key) | Unbacked(key) => Some(key),
            Unchangeable(key, _) | Forbidden(key, _) | OutOfBounds { key, .. } => Some(key),
            Dma(_) => None,
        }
    }
}

impl From<AccessCause> for AccessError {
    fn from(cause: AccessCause) -> Self {
        Self(Box::new(cause))
    }
}

impl From<DmaFault> for AccessError {
    #[cold]
    fn from(fault: DmaFault) -> Self {
        AccessCause::Dma(fault).into()
    }
}

impl fmt::Display for AccessError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            AccessCause::NoSuchKey(key) => write!(f, "key {key} does not exist"),
            AccessCause::OtherDomain(key) => write!(f, "key {key} belongs to another protection domain"),
            AccessCause::Free(key) => write!(f, "key {key} is free: it has been invalidated, or never bound"),
            AccessCause::OtherQueuePair(key) => write!(f, "key {key} belongs to another queue pair"),
            AccessCause::Unbacked(key) => write!(f, "window {key} is not bound to enough of an ordinary key"),
            AccessCause::Unchangeable(key, why) => write!(f, "key {key} cannot be changed: {why}"),
            AccessCause::Forbidden(key, rights) => write!(f, "key {key} does not grant {}", rights.0),
            AccessCause::OutOfBounds { key, address, len, start, key_len } => {
                write!(
                    f,
                    "{len} bytes at {address:#x} are outside key {key}, which covers {key_len} bytes at {start:#x}"
                )
            }
            AccessCause::Dma(fault) => fault.fmt(f),
        }
    }
}

/// Why a gather or scatter list could not be used.
#[derive(Debug)]
pub(crate) enum ListError {
    /// The list holds only this many bytes.
    TooShort(u64),
    Access(AccessError),
}

impl From<AccessError> for ListError {
    fn from(error: AccessError) -> Self {
        Self::Access(error)
    }
}

impl fmt::Display for ListError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooShort(len) => write!(f, "the message is longer than the buffer's {len} bytes"),
            Self::Access(error) => error.fmt(f),
        }
    }
}

/// Host memory as work requests see it.
pub(crate) struct Memory {
    pub(crate) iommu: Iommu,
    pub(crate) keys: Table<MkeyContext>,
    pub(crate) pds: Table<()>,
}

/// The entries of a list of data segments, as key, address and length.
#[inline(always)]
fn entries(list: &[u8]) -> impl Iterator<Item = (Mkey, u64, u64)> {
    let segments = list.as_chunks::<SEGMENT_BYTES>().0.iter().map(|&bytes| DataSegment(bytes));
    segments.take_while(|segment| segment.lkey() != Mkey::TERMINATOR).map(|segment| {
        let len = match segment.byte_count() {
            0 => ZERO_BYTE_COUNT_MEANS,
            len => len,
        };
        (segment.lkey(), segment.addr(), len.into())
    })
}

impl Memory {
    pub(super) fn new(salt: u32) -> Self {
        Self {
            iommu: Iommu::default(),
            keys: Table::new(24, log_limit::KEYS, salt ^ 0x5a_a5c3),
            pds: Table::new(24, log_limit::PDS, salt ^ 0x6d_21f4),
        }
    }

    /// Checks an access, and gives the key's memory with the offset of `address` in it.
    #[inline(always)]
    pub(crate) fn translate(
        &self,
        pd: u32,
        key: Mkey,
        address: u64,
        len: u64,
        rights: Rights,
    ) -> Result<(&DmaRegion, u64), AccessError> {
        if let Some(found) = self.keys.get(key.index())
            && (found.variant == key.variant()) & (found.pd == pd) & found.rights.contains(rights)
            && let offset = address.wrapping_sub(found.start)
            && found.len.checked_sub(offset).is_some_and(|room| len <= room)
        {
            return Ok((&found.region, offset));
        }
        self.translate_slowly(pd, key, address, len, rights)
    }

    /// The whole of the check, which follows a window to its key, or says what is wrong.
    #[cold]
    fn translate_slowly(
        &self,
        pd: u32,
        key: Mkey,
        address: u64,
        len: u64,
        rights: Rights,
    ) -> Result<(&DmaRegion, u64), AccessError> {
        let (found, offset) = self.check(pd, key, address, len, rights)?;
        if !found.is_window() {
            return Ok((&found.region, offset));
        }
        let writes = rights.intersects(Rights::LOCAL_WRITE | Rights::REMOTE_WRITE | Rights::ATOMIC);
        let local = if writes { Rights::LOCAL_WRITE } else { Rights::LOCAL_READ };
        let range = found.details.window;
        if offset + len > range.byte_count().into() {
            return Err(AccessCause::Unbacked(key).into());
        }
        match self.check(pd, range.lkey(), range.addr().wrapping_add(offset), len, local)? {
            (under, _) if under.is_window() => Err(AccessCause::Unbacked(key).into()),
            (under, offset) => Ok((&under.region, offset)),
        }
    }

    fn check(
        &self,
        pd: u32,
        key: Mkey,
        address: u64,
        len: u64,
        rights: Rights,
    ) -> Result<(&MkeyContext, u64), AccessCause> {
        let found = self.keys.get(key.index()).filter(|found| found.variant == key.variant());
        let found = found.ok_or(AccessCause::NoSuchKey(key))?;
        let (context, offset) = (&found.details.context, address.wrapping_sub(found.start));
        Err(match () {
            () if context.free() => AccessCause::Free(key),
            () if found.pd != pd => AccessCause::OtherDomain(key),
            () if ![ANY_QPN, self.iommu.serving].contains(&context.qpn()) => AccessCause::OtherQueuePair(key),
            () if !Rights::granted_by(context).contains(rights) => AccessCause::Forbidden(key, rights),
            () if found.len.checked_sub(offset).is_some_and(|room| len <= room) => {
                return Ok((found, offset));
            }
            () => AccessCause::OutOfBounds { key, address, len, start: found.start, key_len: found.len },
        })
    }

    #[inline(always)]
    pub(crate) fn list_len(list: &[u8]) -> u64 {
        entries(list).map(|(_, _, len)| len).sum()
    }

    /// Checks every entry of a list, so that a long message fails before any of it moves.
    pub(crate) fn check_list(&self, pd: u32, list: &[u8], rights: Rights) -> Result<(), AccessError> {
        entries(list)
            .try_for_each(|(key, address, len)| self.translate(pd, key, address, len, rights).map(drop))
    }

    /// The memory of `len` bytes from `skip` bytes into a list, if its first entry holds them all, as it usually does.
    #[inline(always)]
    fn translate_first(
        &self,
        (pd, rights): (u32, Rights),
        list: &[u8],
        skip: u64,
        len: usize,
    ) -> Option<Result<(&DmaRegion, u64), AccessError>> {
        let (key, address, _) =
            entries(list).next().filter(|&(.., entry_len)| len > 0 && skip + len as u64 <= entry_len)?;
        Some(self.translate(pd, key, address.wrapping_add(skip), len as u64, rights))
    }

    /// Calls `copy` for each piece of the `len` bytes that start `skip` bytes into the list.
    #[inline(never)]
    fn walk(
        &self,
        (pd, rights): (u32, Rights),
        list: &[u8],
        skip: u64,
        len: usize,
        mut copy: impl FnMut(&DmaRegion, u64, std::ops::Range<usize>) -> Result<(), DmaFault>,
    ) -> Result<(), ListError> {
        let (mut skip, mut done) = (skip, 0);
        if len == 0 {
            return Ok(());
        }
        for (key, address, entry_len) in entries(list) {
            if skip >= entry_len {
                skip -= entry_len;
                continue;
            }
            let piece = (entry_len - skip).min((len - done) as u64);
            let (region, offset) = self.translate(pd, key, address.wrapping_add(skip), piece, rights)?;
            copy(region, offset, done..done + piece as usize).map_err(AccessError::from)?;
            done += piece as usize;
            if done == len {
                return Ok(());
            }
            skip = 0;
        }
        Err(ListError::TooShort(Self::list_len(list)))
    }

    #[inline(always)]
    pub(crate) fn gather(&self, pd: u32, list: &[u8], skip: u64, into: &mut [u8]) -> Result<(), ListError> {
        let access = (pd, Rights::LOCAL_READ);
        match self.translate_first(access, list, skip, into.len()).transpose()? {
            Some((region, offset)) => {
                Ok(region.read(&self.iommu, offset, into).map_err(AccessError::from)?)
            }
            None => self.walk(access, list, skip, into.len(), |region, at, part| {
                region.read(&self.iommu, at, &mut into[part])
            }),
        }
    }

    #[inline(always)]
    pub(crate) fn scatter(&self, pd: u32, list: &[u8], skip: u64, from: &[u8]) -> Result<(), ListError> {
        let access = (pd, Rights::LOCAL_WRITE);
        match self.translate_first(access, list, skip, from.len()).transpose()? {
            Some((region, offset)) => {
                Ok(region.write_unordered(&self.iommu, offset, from).map_err(AccessError::from)?)
            }
            None => self.walk(access, list, skip, from.len(), |region, at, part| {
                region.write_unordered(&self.iommu, at, &from[part])
            }),
        }
    }
}
