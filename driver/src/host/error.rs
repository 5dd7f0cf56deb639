//! What can go wrong in looking at the host.

use std::io;
use std::path::{Path, PathBuf};

use super::PciAddress;

/// A failure to find or describe a PCI function.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HostError {
    /// The address names nothing.
    #[error("there is no PCI function at {address}; `bareverbs devices` lists the ones to use")]
    #[non_exhaustive]
    NoSuchFunction {
        /// The address asked for.
        address: PciAddress,
    },
    /// The address names some other kind of device.
    #[error(
        "{address} is no ConnectX (its id is {vendor:04x}:{device:04x}); `bareverbs devices` lists the ones to use"
    )]
    #[non_exhaustive]
    NotConnectX {
        /// The address asked for.
        address: PciAddress,
        /// Its PCI vendor id.
        vendor: u16,
        /// Its PCI device id.
        device: u16,
    },
    /// The card is older than ConnectX-5.
    #[error("{address} is a {model}; use a ConnectX-5 or later")]
    #[non_exhaustive]
    TooOld {
        /// The address asked for.
        address: PciAddress,
        /// The card's name.
        model: &'static str,
    },
    /// The record that `bind` wrote no longer reads as one.
    #[error("the bind record {} is damaged ({reason}); correct it or remove it", path.display())]
    #[non_exhaustive]
    BadRecord {
        /// The record's file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A file could not be read or written.
    #[error("cannot {operation} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried.
        operation: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
}

impl HostError {
    pub(super) fn io(operation: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { operation, path: path.to_owned(), cause }
    }
}
