//! Commands for memory on the card.

use hwmodel::caps::DeviceMemoryCap;
use hwmodel::cmd::{AllocMemicIn, AllocMemicOut, DeallocMemicIn, LOG_MEMIC_UNIT, Status};

use super::error::{at_most, refuse, require};
use super::{DONE, Executor, Outcome};
use crate::device::mkey::DEVICE_MEMORY;

const LOG_MAX_ALIGNMENT: u8 = hwmodel::LOG_PAGE_SIZE - LOG_MEMIC_UNIT;

pub(super) fn capabilities() -> DeviceMemoryCap {
    let (mut caps, size) = (DeviceMemoryCap::new(), (DEVICE_MEMORY.end - DEVICE_MEMORY.start) as u32);
    caps.set_memic(true).set_log_max_memic_addr_alignment(LOG_MAX_ALIGNMENT);
    *caps.set_memic_bar_start_addr(DEVICE_MEMORY.start).set_memic_bar_size(size).set_max_memic_size(size)
}

impl Executor<'_> {
    pub(super) fn alloc_memic(&mut self, command: AllocMemicIn, _: &[u8]) -> Outcome<AllocMemicOut> {
        let (start, len, unit) =
            (command.range_start_addr(), u64::from(command.memic_size()), 1 << LOG_MEMIC_UNIT);
        let range = start..start.saturating_add(command.range_size().into());
        require!(
            len > 0 && len.is_multiple_of(unit),
            "memic_size is {len}, and must be a multiple of {unit}"
        );
        require!(
            DEVICE_MEMORY.contains(&start) && range.end <= DEVICE_MEMORY.end,
            "device memory lies at {DEVICE_MEMORY:x?}, and not at {range:x?}"
        );
        at_most("log_memic_addr_alignment", command.log_memic_addr_alignment(), LOG_MAX_ALIGNMENT)?;
        match self.nic.memory.device.allocate(range, len, unit << command.log_memic_addr_alignment()) {
            Some(start) => Ok(*AllocMemicOut::new().set_memic_start_addr(start)),
            None => refuse!(Status::NO_RES_ERR, "that range of device memory has no room for {len} bytes"),
        }
    }

    pub(super) fn dealloc_memic(&mut self, command: DeallocMemicIn, _: &[u8]) -> Outcome {
        let (start, len) = (command.memic_start_addr(), command.memic_size());
        if !self.nic.memory.device.free(start, len.into()) {
            refuse!(Status::BAD_RES_ERR, "no allocation of device memory has {len} bytes at {start:#x}");
        }
        DONE
    }
}
