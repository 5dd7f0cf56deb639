//! The client's memory: maps each of its files once, and lends parts of them to the function.

#![allow(unsafe_code, reason = "the function reaches these mappings by address")]

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::rc::{Rc, Weak};

use memmap2::{MmapOptions, MmapRaw};

use super::protocol::{ProtocolError, Window};
use crate::Embedded;

/// What makes two descriptors good for the same mapping: device, inode, length and write access.
type FileKey = (u64, u64, u64, bool);

pub(super) struct ClientMemory<'a> {
    function: &'a Embedded,
    files: HashMap<FileKey, Weak<MmapRaw>>,
    /// Disjoint ranges of IOVA by their start, each with its end and the mapping that it keeps alive.
    lent: BTreeMap<u64, (u64, Rc<MmapRaw>)>,
}

impl<'a> ClientMemory<'a> {
    pub fn new(function: &'a Embedded) -> Self {
        Self { function, files: HashMap::new(), lent: BTreeMap::new() }
    }

    fn mapping_of(&mut self, file: &File, writable: bool) -> io::Result<Rc<MmapRaw>> {
        let facts = file.metadata()?;
        let key = (facts.dev(), facts.ino(), facts.len(), writable);
        if let Some(mapping) = self.files.get(&key).and_then(Weak::upgrade) {
            return Ok(mapping);
        }
        let options = MmapOptions::new();
        let mapping =
            Rc::new(if writable { options.map_raw(file) } else { options.map_raw_read_only(file) }?);
        self.files.retain(|_, mapping| mapping.strong_count() > 0);
        self.files.insert(key, Rc::downgrade(&mapping));
        Ok(mapping)
    }

    pub fn map(&mut self, file: &File, window: Window) -> Result<(), ProtocolError> {
        let Window { file_offset, iova, len, writable } = window;
        let mapping = self.mapping_of(file, writable).map_err(ProtocolError::invalid)?;
        let inside_file = file_offset.checked_add(len).is_some_and(|end| end <= mapping.len() as u64);
        let Some(end) = iova.checked_add(len).filter(|_| len > 0 && inside_file) else {
            return Err(ProtocolError::invalid(format!(
                "{window:x?} does not fit a file of {:#x} bytes",
                mapping.len()
            )));
        };
        if self.lent.range(..end).next_back().is_some_and(|(_, (other_end, _))| *other_end > iova) {
            return Err(ProtocolError::invalid(format!("{window:x?} overlaps an earlier mapping")));
        }
        let host = mapping.as_mut_ptr().wrapping_add(file_offset as usize);
        // SAFETY: the range lies inside `mapping`, which `lent` keeps until the function has unmapped it.
        unsafe { self.function.dma_map(iova, host, len as usize, writable) }
            .map_err(ProtocolError::invalid)?;
        self.lent.insert(iova, (end, mapping));
        Ok(())
    }

    /// Takes back whatever is lent in a range, which need not match what was mapped.
    pub fn unmap(&mut self, iova: u64, len: u64) {
        let end = iova.saturating_add(len);
        self.function.dma_unmap(iova, end - iova);
        self.split_at(iova);
        self.split_at(end);
        self.lent.extract_if(iova..end, |_, _| true).for_each(drop);
    }

    fn split_at(&mut self, iova: u64) {
        if let Some((_, (end, mapping))) = self.lent.range_mut(..iova).next_back()
            && *end > iova
        {
            let tail = (std::mem::replace(end, iova), Rc::clone(mapping));
            self.lent.insert(iova, tail);
        }
    }
}

impl Drop for ClientMemory<'_> {
    fn drop(&mut self) {
        self.unmap(0, u64::MAX);
    }
}
