//! The address of a PCI function.

use std::fmt;
use std::str::FromStr;

/// A PCI function's domain, bus, device and function numbers.
///
/// It parses with or without the domain, in either letter case, and prints as sysfs spells it.
///
/// ```
/// let address: bareverbs::host::PciAddress = "3B:00.1".parse().unwrap();
/// assert_eq!(address.to_string(), "0000:3b:00.1");
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

/// Text that is no PCI address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a PCI address: write it as `lspci -D` does, such as 0000:3b:00.1 or 3b:00.1")]
pub struct ParsePciAddressError(String);

impl PciAddress {
    fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: hex(domain, u32::MAX)?,
            bus: hex(bus, 0xff)? as u8,
            device: hex(device, 0x1f)? as u8,
            function: hex(function, 7)? as u8,
        })
    }
}

fn hex(digits: &str, max: u32) -> Option<u32> {
    // from_str_radix alone would take a sign.
    let plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    u32::from_str_radix(digits, 16).ok().filter(|&value| plain && value <= max)
}

impl FromStr for PciAddress {
    type Err = ParsePciAddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text.trim()).ok_or_else(|| ParsePciAddressError(text.to_owned()))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
    }
}

impl fmt::Debug for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_sysfs_name() {
        for text in ["0000:af:1f.7", "AF:1F.7", "0:aF:1f.7", " af:1f.7\r\n"] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), "0000:af:1f.7", "{text:?}");
        }
        assert_eq!("10000:01:00.0".parse::<PciAddress>().unwrap().to_string(), "10000:01:00.0");
    }

    #[test]
    fn malformed_addresses_are_refused() {
        for text in
            ["", "sim", "3b:00", "3b:20.0", "3b:00.8", "100:00.0", "+3b:00.0", ":3b:00.0", "0:0:3b:00.0"]
        {
            assert!(text.parse::<PciAddress>().is_err(), "{text:?}");
        }
    }
}
