//! Finding the functions that run on a fabric. Each shows an identity in its presence page, so looking wakes none of them.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use super::FabricOptions;
use super::directory::Directory;
use super::proxied::Proxied;
use super::{PresencePage, ShmPort};
use crate::error::Error;
use crate::port::LinkLayer;
use crate::sys::ipc;

const MAX_NAME: usize = 32;
/// Leaves room for a number after the name.
const NAME_BYTES: usize = MAX_NAME + 12;

/// Lives in memory that every peer maps. Any value is valid.
#[repr(C)]
pub(super) struct Identity {
    /// The inode of the file that the function captures to, or zero.
    pub(super) capture: AtomicU64,
    pub(super) proxied: Proxied,
    /// Zero until the rest has been written.
    process: AtomicU32,
    infiniband: AtomicU8,
    link_up: AtomicU8,
    name: [AtomicU8; NAME_BYTES],
}

impl Identity {
    pub(super) fn copy_from(&self, other: &Self) {
        let bytes = self.name.iter().zip(&other.name);
        for (to, from) in
            bytes.chain([(&self.infiniband, &other.infiniband), (&self.link_up, &other.link_up)])
        {
            to.store(from.load(Relaxed), Relaxed);
        }
        self.proxied.set(other.proxied.get());
        self.capture.store(other.capture.load(Relaxed), Relaxed);
        self.process.store(other.process.load(Relaxed), Release);
    }
}

/// A function that was running when its fabric was [listed](Self::list). It may be in any process.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunningFunction {
    /// No other on the fabric has it, and it never changes.
    pub name: String,
    /// Its address on the fabric.
    pub address: Ipv4Addr,
    /// The id of its process, as that process sees it.
    pub process: u32,
    /// Its personality.
    pub link_layer: LinkLayer,
    /// Whether its port was up.
    pub link_up: bool,
    pub(super) presence: PathBuf,
    pub(super) socket: PathBuf,
}

fn running(directory: &Directory) -> Vec<RunningFunction> {
    let read = |address| {
        let presence = PresencePage::open(&directory.page(address)).ok()?;
        let identity = presence.identity();
        let process = Some(identity.process.load(Acquire)).filter(|&process| process != 0)?;
        let name = identity.name.iter().map(|byte| byte.load(Relaxed)).take_while(u8::is_ascii_graphic);
        Some(RunningFunction {
            name: name.map(char::from).collect(),
            address,
            process,
            link_layer: if identity.infiniband.load(Relaxed) != 0 {
                LinkLayer::InfiniBand
            } else {
                LinkLayer::Ethernet
            },
            link_up: identity.link_up.load(Relaxed) != 0,
            presence: directory.page(address),
            socket: directory.socket(address),
        })
    };
    directory.addresses().filter_map(read).collect()
}

impl RunningFunction {
    /// The functions on the fabric that `options` names, in the order of their names.
    pub fn list(options: &impl AsRef<FabricOptions>) -> Result<Vec<Self>, Error> {
        let options = options.as_ref();
        let directory = Directory::of(options)?;
        let (path, uid) = (directory.path().to_owned(), ipc::user_id());
        if path.metadata().is_ok_and(|found| found.uid() != uid) {
            return Err(Error::FabricNotPrivate { path, uid });
        }
        let mut functions = running(&directory);
        functions.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(functions)
    }
}

impl ShmPort {
    /// Fills in the function's identity, and returns its name. A name that is taken gets a number after it.
    pub(crate) fn register(&self, options: &FabricOptions) -> Result<String, Error> {
        let (mut name, mut _exclusive) = (self.address.to_string(), None);
        if let Some(wanted) = &options.function {
            let plain = wanted.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            if !plain || wanted.starts_with('-') || !(1..=MAX_NAME).contains(&wanted.len()) {
                let expected =
                    format!("a name has 1 to {MAX_NAME} letters, digits, '-' or '_', and no '-' first");
                return Err(Error::bad_option(&format!("name={wanted}"), &expected));
            }
            let lock = File::open(self.directory.path()).and_then(ipc::FileLock::wait_for);
            _exclusive = Some(lock.map_err(Error::system("lock the fabric's folder"))?);
            let (others, mut number) = (running(&self.directory), 1);
            name.clone_from(wanted);
            while others.iter().any(|other| other.name == name) {
                number += 1;
                name = format!("{wanted}.{number}");
            }
        }
        let identity = self.presence.identity();
        identity.name.iter().zip(name.bytes()).for_each(|(place, byte)| place.store(byte, Relaxed));
        identity.infiniband.store((options.link_layer == LinkLayer::InfiniBand).into(), Relaxed);
        identity.process.store(std::process::id(), Release);
        Ok(name)
    }

    /// Stores only a change, because peers keep reading the futex beside it.
    pub(crate) fn show_link(&self, up: bool) {
        let shown = &self.presence.identity().link_up;
        if shown.load(Relaxed) != u8::from(up) {
            shown.store(up.into(), Relaxed);
        }
    }

    pub(crate) fn show_capture(&self, inode: u64) {
        self.presence.identity().capture.store(inode, Relaxed);
    }
}
