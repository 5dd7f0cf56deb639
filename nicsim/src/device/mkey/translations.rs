//! The list that says where a key's bytes lie: pages (MTTs), or ranges of other keys (KLMs).

use hwmodel::Layout;
use hwmodel::cmd::{MTT_READ, MTT_WRITE};
use hwmodel::context::{ACCESS_MODE_KLMS, Mkc};
use hwmodel::wqe::{DataSegment, SEGMENT_BYTES, UMR_LIST_UNIT};

use crate::device::dma::DmaRegion;

/// The most ranges in a key, as a logarithm.
pub(crate) const LOG_MAX_KLMS: u8 = 16;
/// The most keys with ranges that an access may pass through. It also ends a cycle.
pub(crate) const MAX_INDIRECTION: u8 = 4;
/// What the lists of a function's keys may hold together: enough for 64 GiB in pages of 4 KiB.
pub(crate) const MAX_LIST_BYTES: usize = 128 << 20;

const MTT_BYTES: usize = 8;
const MTT_RIGHTS: u64 = MTT_READ | MTT_WRITE;

/// Only what has been loaded takes memory, however much room the key was made with.
#[derive(Debug, Default)]
pub(crate) struct Translations {
    bytes: Vec<u8>,
    /// Where each range ends, counted from the start of the key.
    ends: Vec<u64>,
}

impl Translations {
    /// The bytes of list that a key has room for. Linux fills whole units even in a key that it made for less.
    pub(crate) fn room(context: &Mkc) -> u64 {
        (u64::from(context.translations_octword_size()) * SEGMENT_BYTES as u64)
            .next_multiple_of(UMR_LIST_UNIT as u64)
    }

    /// The list that came with `CREATE_MKEY`, whose pages need no rights of their own.
    pub(crate) fn given(context: &Mkc, list: &[u8]) -> Self {
        let mut this = Self::default();
        this.load(context, 0, list);
        if context.access_mode() != ACCESS_MODE_KLMS {
            for page in this.bytes.as_chunks_mut::<MTT_BYTES>().0 {
                *page = (u64::from_be_bytes(*page) | MTT_RIGHTS).to_be_bytes();
            }
        }
        this
    }

    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Replaces the part that starts `at` bytes into the list.
    pub(super) fn load(&mut self, context: &Mkc, at: usize, part: &[u8]) {
        let size = self.size().max(at + part.len());
        self.bytes.reserve_exact(size - self.size());
        self.bytes.resize(size, 0);
        self.bytes[at..][..part.len()].copy_from_slice(part);
        if context.access_mode() == ACCESS_MODE_KLMS {
            let ends = self.bytes.as_chunks().0.iter().scan(0, |end, &range| {
                *end += u64::from(DataSegment(range).byte_count());
                Some(*end)
            });
            self.ends = ends.collect();
        }
    }

    /// What remains of the range that holds `offset`, if the ranges reach as far as `len` bytes from there.
    pub(super) fn range_at(&self, offset: u64, len: u64) -> Option<DataSegment> {
        self.ends.last().filter(|&&end| offset + len <= end)?;
        let index = self.ends.partition_point(|&end| end <= offset);
        let left = (self.ends.get(index)? - offset) as u32;
        let mut range = DataSegment::from_prefix(&self.bytes[index * DataSegment::SIZE..]);
        let address = range.addr().wrapping_add((range.byte_count() - left).into());
        Some(*range.set_addr(address).set_byte_count(left))
    }

    /// The bytes that remain of the page that holds `offset`, if it has been loaded with this right.
    pub(super) fn page_at(&self, context: &Mkc, offset: u64, right: u64) -> Option<u64> {
        let (page_size, skip) = page_size_and_skip(context);
        let position = skip.checked_add(offset)?;
        let page = self.pages().get(usize::try_from(position / page_size).ok()?)?;
        (u64::from_be_bytes(*page) & right != 0).then(|| page_size - position % page_size)
    }

    /// As much of a key's `len` bytes as has been loaded, and whether that is all of them, with every right.
    pub(super) fn region(&self, context: &Mkc, len: u64) -> (DmaRegion, bool) {
        let (page_size, skip) = page_size_and_skip(context);
        let loaded = (self.pages().len() as u64).saturating_mul(page_size).saturating_sub(skip).min(len);
        let Some(region) = DmaRegion::paged(&self.bytes, context.log_page_size(), skip, loaded) else {
            return (DmaRegion::empty(), false);
        };
        let mut used = self.pages().iter().take((skip + loaded).div_ceil(page_size) as usize);
        (region, loaded == len && used.all(|page| u64::from_be_bytes(*page) & MTT_RIGHTS == MTT_RIGHTS))
    }

    fn pages(&self) -> &[[u8; MTT_BYTES]] {
        self.bytes.as_chunks().0
    }
}

/// A key's start address gives the offset into its first page.
fn page_size_and_skip(context: &Mkc) -> (u64, u64) {
    let page_size = 1 << context.log_page_size();
    (page_size, context.start_addr() & (page_size - 1))
}

/// How many pages a key of `len` bytes needs, and how many `list_bytes` hold, if that is too few.
pub(crate) fn missing_pages(context: &Mkc, len: u64, list_bytes: u64) -> Option<(u64, u64)> {
    let (page_size, skip) = page_size_and_skip(context);
    let (needed, held) = (skip.saturating_add(len).div_ceil(page_size), list_bytes / MTT_BYTES as u64);
    (needed > held).then_some((needed, held))
}
