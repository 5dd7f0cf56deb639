//! Doorbell records, a cache line each, cut from shared DMA pages.

use std::sync::{Arc, Mutex};

use hwmodel::Iova;

use super::{DmaMemory, DmaSpace};
use crate::error::Result;
use crate::sys::{ProcessLocal, lock};

const RECORD_BYTES: usize = 64;

type FreeList = Arc<Mutex<Vec<Line>>>;

#[derive(Clone)]
struct Line {
    page: Arc<DmaMemory>,
    offset: usize,
}

/// The records that no queue is using.
#[derive(Default)]
pub(crate) struct RecordPool(FreeList);

impl RecordPool {
    pub(crate) fn take(&self, space: &Arc<DmaSpace>) -> Result<DoorbellRecord> {
        let mut free = lock(&self.0);
        let line = match free.pop() {
            Some(line) => line,
            None => {
                let page = Arc::new(DmaMemory::new(space, RECORD_BYTES)?);
                let others = (RECORD_BYTES..page.len()).step_by(RECORD_BYTES);
                free.extend(others.map(|offset| Line { page: page.clone(), offset }));
                Line { page, offset: 0 }
            }
        };
        line.page.write(line.offset, &[0; RECORD_BYTES]);
        Ok(DoorbellRecord(ProcessLocal::new(Lease { line, free: self.0.clone() })))
    }
}

/// A zeroed cache line in which a queue tells the device how far it has got.
pub(crate) struct DoorbellRecord(ProcessLocal<Lease>);

struct Lease {
    line: Line,
    free: FreeList,
}

impl DoorbellRecord {
    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.0.line.page.as_ptr().wrapping_add(self.0.line.offset)
    }

    pub(crate) fn iova(&self) -> Iova {
        self.0.line.page.iova().offset(self.0.line.offset as u64)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.free).push(self.line.clone());
    }
}
