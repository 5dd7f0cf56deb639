//! How firmware says no, and the checks that many commands share.

use hwmodel::cmd::Status;
use hwmodel::{Iova, LOG_PAGE_SIZE, Layout};

use super::Outcome;
use crate::device::dma::DmaRegion;
use crate::device::{Table, TableError};

#[derive(Debug)]
pub(super) enum CommandError {
    /// The command waits until the driver has given more pages.
    NeedsPages,
    Failed {
        status: Status,
        syndrome: u32,
        why: String,
    },
}

impl CommandError {
    /// As on a card, the syndrome is an opaque number that stands for one check.
    pub(super) fn new(status: Status, check: &str, why: String) -> Self {
        let syndrome = check.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        Self::Failed { status, syndrome: syndrome & 0xff_ffff, why }
    }
}

/// Returns from a command's handler with a status and an explanation.
macro_rules! refuse {
    ($status:expr, $why:literal $($arguments:tt)*) => {
        return Err($crate::device::firmware::error::CommandError::new($status, $why, format!($why $($arguments)*)))
    };
}

/// Refuses with a bad-parameter status unless the condition holds.
macro_rules! require {
    ($condition:expr, $($why:tt)*) => {
        if !$condition {
            $crate::device::firmware::error::refuse!(hwmodel::cmd::Status::BAD_PARAM_ERR, $($why)*);
        }
    };
}

pub(super) use {refuse, require};

pub(super) fn no_reserved_bits<L: Layout>(layout: &L, from: usize) -> Outcome<()> {
    match layout.first_undeclared_bit(from) {
        Some(bit) => refuse!(Status::BAD_PARAM_ERR, "reserved bit {bit:#x} of {:?} is set", L::ORIGIN),
        None => Ok(()),
    }
}

pub(super) fn at_most(field: &str, value: u8, limit: u8) -> Outcome<()> {
    if value > limit {
        refuse!(Status::BAD_PARAM_ERR, "{field} is {value}, and the limit is {limit}");
    }
    Ok(())
}

pub(super) fn find<'a, T>(table: &'a mut Table<T>, kind: &str, id: u32) -> Outcome<&'a mut T> {
    match table.get_mut(id) {
        Some(object) => Ok(object),
        None => refuse!(Status::BAD_RES_ERR, "{kind} {id:#x} does not exist"),
    }
}

pub(super) fn add<T>(table: &mut Table<T>, kind: &str, make: impl FnOnce(u32) -> T) -> Outcome<u32> {
    match table.insert(make) {
        Some(id) => Ok(id),
        None => refuse!(Status::LIM_ERR, "the function has {} of {kind}, and can have no more", table.len()),
    }
}

pub(super) fn remove<T>(table: &mut Table<T>, kind: &str, id: u32) -> Outcome<T> {
    match table.remove(id) {
        Ok(object) => Ok(object),
        Err(TableError::Missing) => refuse!(Status::BAD_RES_ERR, "{kind} {id:#x} does not exist"),
        Err(TableError::InUse(users)) => {
            refuse!(Status::BAD_RES_STATE_ERR, "{users} objects still use {kind} {id:#x}")
        }
    }
}

/// `len` bytes from `skip` bytes into the page list that follows a command.
pub(super) fn paged(list: &[u8], log_page_size: u8, skip: u64, len: u64) -> Outcome<DmaRegion> {
    match DmaRegion::paged(list, log_page_size, skip, len) {
        Some(region) => Ok(region),
        None => refuse!(
            Status::BAD_INP_LEN_ERR,
            "{} pages of 2^{log_page_size} bytes do not hold {len} bytes at offset {skip}",
            list.len() / 8
        ),
    }
}

/// A queue's buffer. Its page size is relative to 4 KiB, and its offset counts 64ths of a page.
pub(super) fn queue_buffer(list: &[u8], log_page_size: u8, page_offset: u8, len: u64) -> Outcome<DmaRegion> {
    at_most("log_page_size", log_page_size, 31)?;
    let log_page_size = log_page_size + LOG_PAGE_SIZE;
    paged(list, log_page_size, u64::from(page_offset) << (log_page_size - 6), len)
}

pub(super) fn doorbell_record(iova: Iova) -> Outcome<DmaRegion> {
    require!(iova.0.is_multiple_of(4), "the doorbell record at {iova} is not aligned");
    Ok(DmaRegion::contiguous(iova, 8))
}
