//! The vfio-user wire format: bytes to requests, and answers to bytes. Numbers are in the host's byte order.

use rustix::io::Errno;

pub(super) const HEADER_LEN: usize = 16;
/// The most that QEMU lets a server ask for.
pub(super) const MAX_DESCRIPTORS: usize = 16;
/// The most bytes of a region that one message may move.
pub(super) const MAX_TRANSFER: usize = 4096;
/// Room for the largest write, and for any sensible list of capabilities.
pub(super) const MAX_MESSAGE_LEN: usize = 4 * MAX_TRANSFER;

const TYPE_MASK: u32 = 0xf;
const TYPE_COMMAND: u32 = 0;
const TYPE_REPLY: u32 = 1;
const NO_REPLY: u32 = 1 << 4;
const ERROR: u32 = 1 << 5;

const VERSION: u16 = 1;
const DMA_MAP: u16 = 2;
const DMA_UNMAP: u16 = 3;
const DEVICE_GET_INFO: u16 = 4;
const DEVICE_GET_REGION_INFO: u16 = 5;
const DEVICE_GET_IRQ_INFO: u16 = 7;
const DEVICE_SET_IRQS: u16 = 8;
const REGION_READ: u16 = 9;
const REGION_WRITE: u16 = 10;
const DEVICE_RESET: u16 = 13;

const DMA_WRITE: u32 = 1 << 1;
const UNMAP_ALL: u32 = 1 << 1;
const IRQ_DATA_NONE: u32 = 1 << 0;
const IRQ_DATA_EVENTFD: u32 = 1 << 2;
const IRQ_ACTION_TRIGGER: u32 = 1 << 5;

/// Why a request was not carried out: the client gets the number, and the log the reason.
#[derive(Debug)]
pub(super) struct ProtocolError {
    pub errno: Errno,
    pub reason: String,
}

impl ProtocolError {
    pub fn invalid(reason: impl ToString) -> Self {
        Self { errno: Errno::INVAL, reason: reason.to_string() }
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self { errno: Errno::NOTSUP, reason: format!("{what} is not supported") }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    id: u16,
    pub command: u16,
    pub len: u32,
    flags: u32,
}

impl Header {
    pub fn decode([a, b, c, d, e, f, g, h, i, j, k, l, ..]: [u8; HEADER_LEN]) -> Self {
        Self {
            id: u16::from_ne_bytes([a, b]),
            command: u16::from_ne_bytes([c, d]),
            len: u32::from_ne_bytes([e, f, g, h]),
            flags: u32::from_ne_bytes([i, j, k, l]),
        }
    }

    /// The whole message that answers this one, unless the client wants none.
    pub fn reply(&self, answer: Result<Body, ProtocolError>) -> Option<Vec<u8>> {
        let (flags, errno, body) = match answer {
            Ok(body) => (TYPE_REPLY, 0, body),
            Err(error) => (TYPE_REPLY | ERROR, error.errno.raw_os_error() as u32, Body::default()),
        };
        let len = (HEADER_LEN + body.0.len()) as u32;
        let message = Body::default().u16(self.id).u16(self.command).u32(len).u32(flags).u32(errno);
        (self.flags & NO_REPLY == 0).then(|| message.bytes(&body.0).0)
    }
}

/// The fields of an answer, in order.
#[derive(Default)]
pub(super) struct Body(Vec<u8>);

impl Body {
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u16(self, value: u16) -> Self {
        self.bytes(&value.to_ne_bytes())
    }

    pub fn u32(self, value: u32) -> Self {
        self.bytes(&value.to_ne_bytes())
    }

    pub fn u64(self, value: u64) -> Self {
        self.bytes(&value.to_ne_bytes())
    }
}

/// The fields of a request that are still unread.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], ProtocolError> {
        let (field, rest) =
            self.0.split_first_chunk().ok_or_else(|| ProtocolError::invalid("it is cut short"))?;
        self.0 = rest;
        Ok(*field)
    }

    fn u32(&mut self) -> Result<u32, ProtocolError> {
        self.take().map(u32::from_ne_bytes)
    }

    fn u64(&mut self) -> Result<u64, ProtocolError> {
        self.take().map(u64::from_ne_bytes)
    }

    /// Reads the size and flags that start VFIO's structures. No answer here outgrows its structure.
    fn flags(&mut self) -> Result<u32, ProtocolError> {
        self.u32().and_then(|_size| self.u32())
    }

    fn access(&mut self) -> Result<Access, ProtocolError> {
        Ok(Access { offset: self.u64()?, region: self.u32()?, count: self.u32()? })
    }
}

/// A read or write of part of a region.
#[derive(Clone, Copy, Debug)]
pub(super) struct Access {
    pub offset: u64,
    pub region: u32,
    pub count: u32,
}

impl Access {
    pub fn echo(self) -> Body {
        Body::default().u64(self.offset).u32(self.region).u32(self.count)
    }
}

/// Part of a file of the client's, and where the device sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    pub file_offset: u64,
    pub iova: u64,
    pub len: u64,
    pub writable: bool,
}

#[derive(Debug)]
pub(super) enum Request<'a> {
    Version { major: u16 },
    Map(Window),
    Unmap { iova: u64, len: u64 },
    DeviceInfo,
    RegionInfo { region: u32 },
    IrqInfo { kind: u32 },
    SetIrqs { kind: u32, first: u32, count: u32 },
    ClearIrqs { kind: u32 },
    Read(Access),
    Write(Access, &'a [u8]),
    Reset,
}

impl<'a> Request<'a> {
    pub fn decode(header: &Header, body: &'a [u8]) -> Result<Self, ProtocolError> {
        if header.flags & TYPE_MASK != TYPE_COMMAND {
            return Err(ProtocolError::invalid("it is not a command"));
        }
        let mut fields = Fields(body);
        Ok(match header.command {
            VERSION => Self::Version { major: u16::from_ne_bytes(fields.take()?) },
            DMA_MAP => {
                let writable = fields.flags()? & DMA_WRITE != 0;
                Self::Map(Window {
                    file_offset: fields.u64()?,
                    iova: fields.u64()?,
                    len: fields.u64()?,
                    writable,
                })
            }
            DMA_UNMAP => match fields.flags()? {
                0 => Self::Unmap { iova: fields.u64()?, len: fields.u64()? },
                UNMAP_ALL => Self::Unmap { iova: 0, len: u64::MAX },
                flags => {
                    return Err(ProtocolError::unsupported(format_args!("unmapping with flags {flags:#x}")));
                }
            },
            DEVICE_GET_INFO => Self::DeviceInfo,
            DEVICE_GET_REGION_INFO => Self::RegionInfo { region: fields.flags().and_then(|_| fields.u32())? },
            DEVICE_GET_IRQ_INFO => Self::IrqInfo { kind: fields.flags().and_then(|_| fields.u32())? },
            DEVICE_SET_IRQS => {
                let (flags, kind, first, count) =
                    (fields.flags()?, fields.u32()?, fields.u32()?, fields.u32()?);
                match flags ^ IRQ_ACTION_TRIGGER {
                    IRQ_DATA_EVENTFD => Self::SetIrqs { kind, first, count },
                    IRQ_DATA_NONE if count == 0 => Self::ClearIrqs { kind },
                    _ => return Err(ProtocolError::unsupported(format_args!("interrupt action {flags:#x}"))),
                }
            }
            REGION_READ => Self::Read(fields.access()?),
            REGION_WRITE => Self::Write(fields.access()?, fields.0),
            DEVICE_RESET => Self::Reset,
            command => return Err(ProtocolError::unsupported(format_args!("command {command}"))),
        })
    }
}
