//! Whichever host a [`Config`] asks for, behind the calls that a driver makes.

use std::os::fd::{OwnedFd, RawFd};

use crate::{BAR_BYTES, Config, Embedded, Error, VirtualFabric, VirtualFunction};

/// A function inside the calling process, on real or on virtual time. Its methods are those of [`Embedded`].
pub struct Host(Kind);

enum Kind {
    Embedded(Embedded),
    Virtual(VirtualFunction, Config),
}

/// Declares calls that an [`Embedded`] and a bare function both have.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("See [`Embedded::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $type),*) {
            match &self.0 {
                Kind::Embedded(embedded) => embedded.$name($($argument),*),
                Kind::Virtual(member, _) => member.with(|function| function.$name($($argument),*)),
            }
        }
    )*};
}

impl Host {
    /// Joins the fabric and starts the function.
    pub fn start(config: Config) -> Result<Self, Error> {
        Ok(Self(match config.virtual_time {
            false => Kind::Embedded(Embedded::start(config)?),
            true if config.is_strict() => {
                return Err(Error::bad_option(
                    "virtual",
                    "a strict function has a thread, and needs real time",
                ));
            }
            true => Kind::Virtual(VirtualFunction::start(&config)?, config),
        }))
    }

    /// The options that it was started with.
    pub fn config(&self) -> &Config {
        match &self.0 {
            Kind::Embedded(embedded) => embedded.config(),
            Kind::Virtual(_, config) => config,
        }
    }

    /// Its fabric, if it is on virtual time.
    pub fn virtual_fabric(&self) -> Option<&VirtualFabric> {
        match &self.0 {
            Kind::Embedded(_) => None,
            Kind::Virtual(member, _) => Some(member.fabric()),
        }
    }

    /// See [`Embedded::descriptors`]. A function on virtual time has none that keeps anything alive.
    pub fn descriptors(&self) -> Vec<RawFd> {
        match &self.0 {
            Kind::Embedded(embedded) => embedded.descriptors(),
            Kind::Virtual(..) => Vec::new(),
        }
    }

    /// The size of the BAR.
    pub fn bar_len(&self) -> u64 {
        BAR_BYTES
    }

    forward! {
        config_read(offset: u64, into: &mut [u8]);
        config_write(offset: u64, data: &[u8]);
        bar_read(offset: u64, into: &mut [u8]);
        bar_write(offset: u64, data: &[u8]);
        dma_unmap(iova: u64, len: u64);
        reset();
    }

    /// See [`Embedded::doorbell`].
    #[inline(always)]
    pub fn doorbell(&self, offset: u64, value: [u8; 8]) {
        match &self.0 {
            Kind::Embedded(embedded) => embedded.doorbell(offset, value),
            Kind::Virtual(member, _) => member.doorbell(offset, value),
        }
    }

    /// See [`Embedded::progress`].
    #[inline(always)]
    pub fn progress(&self) {
        match &self.0 {
            Kind::Embedded(embedded) => embedded.progress(),
            Kind::Virtual(member, _) => member.progress(),
        }
    }

    /// See [`Embedded::dma_map`].
    ///
    /// # Safety
    /// As for [`Embedded::dma_map`].
    #[allow(unsafe_code, reason = "passes the caller's promise on to the function")]
    pub unsafe fn dma_map(&self, iova: u64, host: *mut u8, len: usize, writable: bool) -> Result<(), Error> {
        // SAFETY: the contract is the same.
        unsafe {
            match &self.0 {
                Kind::Embedded(embedded) => embedded.dma_map(iova, host, len, writable),
                Kind::Virtual(member, _) => {
                    member.with(|function| function.dma_map(iova, host, len, writable))
                }
            }
        }
    }

    /// See [`Embedded::set_interrupt`].
    pub fn set_interrupt(&self, vector: u16, eventfd: Option<OwnedFd>) {
        match &self.0 {
            Kind::Embedded(embedded) => embedded.set_interrupt(vector, eventfd),
            Kind::Virtual(member, _) => member.set_interrupt(vector, eventfd),
        }
    }
}
