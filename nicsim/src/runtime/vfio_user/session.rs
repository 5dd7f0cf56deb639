//! Carries out one client's requests on the function.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;

use super::ResetCause;
use super::channel::Message;
use super::memory::ClientMemory;
use super::protocol::{Access, Body, MAX_DESCRIPTORS, MAX_TRANSFER, ProtocolError, Request};
use crate::device::starts_reset;
use crate::{CONFIG_BYTES, Embedded, INTERRUPT_VECTORS, ResourceCounts};

// VFIO's numbers for a PCI device.
const REGIONS: u32 = 9;
const BAR0: u32 = 0;
const CONFIG: u32 = 7;
const IRQ_KINDS: u32 = 5;
const MSIX: u32 = 2;
const DEVICE_CAN_RESET: u32 = 1 << 0;
const DEVICE_IS_PCI: u32 = 1 << 1;
const REGION_READ_WRITE: u32 = 0b11;
const IRQ_HAS_EVENTFD: u32 = 1 << 0;

pub(super) struct Session<'a> {
    function: &'a Embedded,
    memory: ClientMemory<'a>,
    report: &'a mut dyn FnMut(ResetCause, ResourceCounts),
    negotiated: bool,
}

impl<'a> Session<'a> {
    pub fn new(function: &'a Embedded, report: &'a mut dyn FnMut(ResetCause, ResourceCounts)) -> Self {
        Self { function, memory: ClientMemory::new(function), report, negotiated: false }
    }

    fn reset(&mut self, cause: ResetCause) {
        let resource_counts = self.function.resource_counts();
        self.function.reset();
        (self.report)(cause, resource_counts);
    }

    pub fn answer(&mut self, message: Message) -> Result<Body, ProtocolError> {
        let Message { header, body, descriptors } = message;
        let answer = Body::default();
        Ok(match Request::decode(&header, &body)? {
            Request::Version { major } => self.negotiate(major)?,
            _ if !self.negotiated => return Err(ProtocolError::invalid("it comes before VERSION")),
            Request::Map(window) => {
                // With no descriptor the range is not memory, and DMA to it faults.
                if let Some(descriptor) = descriptors.into_iter().next() {
                    self.memory.map(&File::from(descriptor), window)?;
                }
                answer
            }
            Request::Unmap { iova, len } => {
                self.memory.unmap(iova, len);
                answer.bytes(&body)
            }
            Request::DeviceInfo => {
                answer.u32(16).u32(DEVICE_CAN_RESET | DEVICE_IS_PCI).u32(REGIONS).u32(IRQ_KINDS)
            }
            Request::RegionInfo { region } => {
                // No region can be mapped: a store to a mapped doorbell would wake nobody.
                let len = self.region_len(region)?;
                let flags = if len > 0 { REGION_READ_WRITE } else { 0 };
                answer.u32(32).u32(flags).u32(region).u32(0).u64(len).u64(0)
            }
            Request::IrqInfo { kind } => {
                answer.u32(16).u32(IRQ_HAS_EVENTFD).u32(kind).u32(vector_count(kind)?)
            }
            Request::SetIrqs { kind, first, count } => {
                self.set_interrupts(vectors(kind, first, count)?, descriptors)?;
                answer
            }
            Request::ClearIrqs { kind } => {
                self.set_interrupts(vectors(kind, 0, vector_count(kind)?)?, Vec::new())?;
                answer
            }
            Request::Read(access) => self.read(access)?,
            Request::Write(access, data) => self.write(access, data)?,
            Request::Reset => {
                self.reset(ResetCause::Requested);
                answer
            }
        })
    }

    fn negotiate(&mut self, major: u16) -> Result<Body, ProtocolError> {
        if major != 0 {
            return Err(ProtocolError::unsupported(format_args!("protocol version {major}")));
        }
        self.negotiated = true;
        let limits = format!(r#""max_msg_fds":{MAX_DESCRIPTORS},"max_data_xfer_size":{MAX_TRANSFER}"#);
        Ok(Body::default().u16(0).u16(0).bytes(format!("{{\"capabilities\":{{{limits}}}}}\0").as_bytes()))
    }

    fn region_len(&self, region: u32) -> Result<u64, ProtocolError> {
        match region {
            BAR0 => Ok(self.function.bar_len()),
            CONFIG => Ok(CONFIG_BYTES as u64),
            REGIONS.. => Err(ProtocolError::invalid(format!("there is no region {region}"))),
            _ => Ok(0),
        }
    }

    fn check(&self, access: Access) -> Result<(), ProtocolError> {
        let len = self.region_len(access.region)?;
        let inside = access.offset.checked_add(access.count.into()).is_some_and(|end| end <= len);
        if inside && (1..=MAX_TRANSFER).contains(&(access.count as usize)) {
            return Ok(());
        }
        Err(ProtocolError::invalid(format!("{access:x?} does not fit a region of {len:#x} bytes")))
    }

    fn read(&self, access: Access) -> Result<Body, ProtocolError> {
        self.check(access)?;
        let mut data = vec![0; access.count as usize];
        match access.region {
            CONFIG => self.function.config_read(access.offset, &mut data),
            _ => self.function.bar_read(access.offset, &mut data),
        }
        Ok(access.echo().bytes(&data))
    }

    fn write(&mut self, access: Access, data: &[u8]) -> Result<Body, ProtocolError> {
        self.check(access)?;
        if data.len() != access.count as usize {
            return Err(ProtocolError::invalid(format!("{access:x?} comes with {} bytes", data.len())));
        }
        if access.region == CONFIG && starts_reset(access.offset, data) {
            self.reset(ResetCause::Requested);
        }
        match access.region {
            CONFIG => self.function.config_write(access.offset, data),
            _ => self.function.bar_write(access.offset, data),
        }
        Ok(access.echo())
    }

    /// Gives each vector an eventfd, or with none at all, takes theirs away.
    fn set_interrupts(&self, vectors: Range<u16>, eventfds: Vec<OwnedFd>) -> Result<(), ProtocolError> {
        if !eventfds.is_empty() && eventfds.len() != vectors.len() {
            return Err(ProtocolError::invalid(format!(
                "{} descriptors for vectors {vectors:?}",
                eventfds.len()
            )));
        }
        // A full counter, or a pipe in its place, must not stall the function.
        for eventfd in &eventfds {
            rustix::io::ioctl_fionbio(eventfd, true).map_err(ProtocolError::invalid)?;
        }
        let mut eventfds = eventfds.into_iter();
        vectors.for_each(|vector| self.function.set_interrupt(vector, eventfds.next()));
        Ok(())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if !self.negotiated {
            return;
        }
        // First, so that the function does not fault on memory that goes away under it.
        self.reset(ResetCause::Disconnected);
        self.function.config_write(hwmodel::pci::COMMAND, &[0; 2]);
        (0..INTERRUPT_VECTORS).for_each(|vector| self.function.set_interrupt(vector, None));
    }
}

fn vector_count(kind: u32) -> Result<u32, ProtocolError> {
    match kind {
        MSIX => Ok(INTERRUPT_VECTORS.into()),
        IRQ_KINDS.. => Err(ProtocolError::invalid(format!("there is no kind of interrupt {kind}"))),
        _ => Ok(0),
    }
}

fn vectors(kind: u32, first: u32, count: u32) -> Result<Range<u16>, ProtocolError> {
    let limit = vector_count(kind)?;
    match first.checked_add(count) {
        Some(end) if end <= limit => Ok(first as u16..end as u16),
        _ => Err(ProtocolError::invalid(format!("{count} vectors from {first} do not fit in {limit}"))),
    }
}
