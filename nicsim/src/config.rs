//! What kind of function to model, and where to attach it.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::link::LinkOptions;
use crate::strict::Strictness;
use crate::{DeviceFault, Error, FaultPlan, ParseFaultError};

/// The longest name, so that a socket's path stays within the kernel's limit.
const MAX_FABRIC_NAME: usize = 48;

/// The personality of a function's port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Ethernet with RoCE v2.
    #[default]
    Ethernet,
    /// InfiniBand, with LIDs from the fabric.
    InfiniBand,
}

/// The options of a function. The default is an Ethernet virtual function on the default fabric.
///
/// It parses from a list such as `ib,fabric=tests`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub(crate) link_layer: LinkLayer,
    pub(crate) physical: bool,
    pub(crate) fabric: Option<String>,
    pub(crate) address: Option<Ipv4Addr>,
    pub(crate) faults: Vec<DeviceFault>,
    pub(crate) strict: Option<Strictness>,
    pub(crate) virtual_time: bool,
    pub(crate) name: Option<String>,
    pub(crate) plan: Option<FaultPlan>,
    pub(crate) link: LinkOptions,
}

impl Config {
    /// Chooses the port's personality.
    #[must_use]
    pub fn link_layer(mut self, link_layer: LinkLayer) -> Self {
        self.link_layer = link_layer;
        self
    }

    /// Models a physical function, whose port starts down and whose firmware asks for pages as it goes.
    #[must_use]
    pub fn physical(mut self, physical: bool) -> Self {
        self.physical = physical;
        self
    }

    /// Joins this fabric, whatever `BAREVERBS_FABRIC` says.
    #[must_use]
    pub fn fabric(mut self, name: impl Into<String>) -> Self {
        self.fabric = Some(name.into());
        self
    }

    /// Takes this address, which gives the function its MAC, GUID and LID, in place of a random free one.
    #[must_use]
    pub fn address(mut self, address: Ipv4Addr) -> Self {
        self.address = Some(address);
        self
    }

    /// Adds a failure of the device, which comes when its trigger is reached.
    #[must_use]
    pub fn fault(mut self, fault: DeviceFault) -> Self {
        self.faults.push(fault);
        self
    }

    /// Follows a plan of faults from the start.
    #[must_use]
    pub fn faults(mut self, plan: FaultPlan) -> Self {
        self.plan = Some(plan);
        self
    }

    /// Gives it a name, for fault rules and for `bareverbs sim`. The default is its address.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Whether the function delays its DMA and holds on to the pages that it is given, to show bugs.
    pub fn is_strict(&self) -> bool {
        self.strict.is_some()
    }

    /// Whether a fork takes pinned pages from the parent, as it did before Linux 5.9.
    pub fn is_legacy_kernel(&self) -> bool {
        self.strict.as_ref().is_some_and(|strict| strict.legacy_kernel)
    }

    /// The bytes that may be mapped for DMA at once, if a limit is modelled.
    pub fn locked_memory_limit(&self) -> Option<u64> {
        self.strict.as_ref()?.locked_memory
    }

    /// The only IOVAs that can be mapped, if a window is modelled.
    pub fn iova_window(&self) -> Option<Vec<RangeInclusive<u64>>> {
        self.strict.as_ref()?.iova_window()
    }

    fn with_option(mut self, option: &str) -> Result<Self, Error> {
        let (key, value) = option.split_once('=').map_or((option, None), |(k, v)| (k.trim(), Some(v.trim())));
        let key = key.to_ascii_lowercase().replace('_', "-");
        if let Some(strict) = self.strict.clone().unwrap_or_default().with_option(&key, value) {
            self.strict = Some(strict.map_err(|expected| Error::bad_option(option, expected))?);
            return Ok(self);
        }
        if self
            .link
            .apply(&key, value.unwrap_or_default())
            .map_err(|expected| Error::bad_option(option, expected))?
        {
            return Ok(self);
        }
        Ok(match (key.as_str(), value) {
            ("eth", None) => self.link_layer(LinkLayer::Ethernet),
            ("ib", None) => self.link_layer(LinkLayer::InfiniBand),
            ("vf", None) => self.physical(false),
            ("pf", None) => self.physical(true),
            ("virtual", None) => Self { virtual_time: true, ..self },
            // It is for the connection manager, which reads it from the device string.
            ("wait-for-stopped", None) => self,
            ("name", Some(name)) => self.name(name),
            ("faults", Some(path)) => self.faults(FaultPlan::load(path)?),
            ("fabric", Some(name)) => check_fabric_name("fabric", name).map(|()| self.fabric(name))?,
            ("fault", Some(fault)) => self.fault(
                fault
                    .parse()
                    .map_err(|error: ParseFaultError| Error::bad_option(option, &error.to_string()))?,
            ),
            ("address", Some(address)) => self
                .address(address.parse().map_err(|_| Error::bad_option(option, "expected an IPv4 address"))?),
            _ => return Err(Error::UnknownOption { option: option.into() }),
        })
    }
}

/// A fabric's name becomes part of a path. `origin` is the option or the variable that gave it.
pub(crate) fn check_fabric_name(origin: &str, name: &str) -> Result<(), Error> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if plain && !name.starts_with('.') && (1..=MAX_FABRIC_NAME).contains(&name.len()) {
        return Ok(());
    }
    let expected =
        format!("a name has 1 to {MAX_FABRIC_NAME} letters, digits, '-', '_' or '.', and no dot first");
    Err(Error::bad_option(&format!("{origin}={name}"), &expected))
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(options: &str) -> Result<Self, Error> {
        options
            .split(',')
            .map(str::trim)
            .filter(|o| !o.is_empty())
            .try_fold(Self::default(), Self::with_option)
    }
}
