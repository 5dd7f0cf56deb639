//! Finding the functions that run on a fabric. Each shows a card in its beacon, so looking wakes none of them.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use super::directory::Directory;
use super::{Beacon, FabricPort, sys};
use crate::{Config, Error, LinkLayer};

const MAX_NAME: usize = 32;
/// Leaves room for a number after the name.
const NAME_BYTES: usize = MAX_NAME + 12;

/// Lives in memory that every peer maps. Any value is valid.
#[repr(C)]
pub(super) struct Card {
    /// The inode of the file that the function captures to, or zero.
    capture: AtomicU64,
    /// Zero until the rest has been written.
    process: AtomicU32,
    infiniband: AtomicU8,
    link_up: AtomicU8,
    name: [AtomicU8; NAME_BYTES],
}

impl Card {
    pub(super) fn copy_from(&self, other: &Self) {
        let bytes = self.name.iter().zip(&other.name);
        for (to, from) in
            bytes.chain([(&self.infiniband, &other.infiniband), (&self.link_up, &other.link_up)])
        {
            to.store(from.load(Relaxed), Relaxed);
        }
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
    pub(super) beacon: PathBuf,
    pub(super) socket: PathBuf,
}

fn folder(directory: &Directory) -> PathBuf {
    directory.beacon(Ipv4Addr::UNSPECIFIED).with_file_name("")
}

fn running(directory: &Directory) -> Vec<RunningFunction> {
    let read = |address| {
        let beacon = Beacon::open(&directory.beacon(address)).ok()?;
        let card = beacon.card();
        let process = Some(card.process.load(Acquire)).filter(|&process| process != 0)?;
        let name = card.name.iter().map(|byte| byte.load(Relaxed)).take_while(u8::is_ascii_graphic);
        Some(RunningFunction {
            name: name.map(char::from).collect(),
            address,
            process,
            link_layer: if card.infiniband.load(Relaxed) != 0 {
                LinkLayer::InfiniBand
            } else {
                LinkLayer::Ethernet
            },
            link_up: card.link_up.load(Relaxed) != 0,
            beacon: directory.beacon(address),
            socket: directory.socket(address),
        })
    };
    let entries = std::fs::read_dir(folder(directory)).into_iter().flatten().flatten();
    entries.filter_map(|entry| read(entry.file_name().to_str()?.parse().ok()?)).collect()
}

impl RunningFunction {
    /// The functions on the fabric that `config` names, in the order of their names.
    pub fn list(config: &Config) -> Result<Vec<Self>, Error> {
        let directory = Directory::of(config)?;
        let (path, uid) = (folder(&directory), sys::user_id());
        if path.metadata().is_ok_and(|found| found.uid() != uid) {
            return Err(Error::FabricNotPrivate { path, uid });
        }
        let mut functions = running(&directory);
        functions.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(functions)
    }
}

impl FabricPort {
    /// Fills in the function's card, and returns its name. A name that is taken gets a number after it.
    pub(crate) fn enrol(&self, config: &Config) -> Result<String, Error> {
        let (mut name, mut _exclusive) = (self.address.to_string(), None);
        if let Some(wanted) = &config.name {
            let plain = wanted.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            if !plain || wanted.starts_with('-') || !(1..=MAX_NAME).contains(&wanted.len()) {
                let expected =
                    format!("a name has 1 to {MAX_NAME} letters, digits, '-' or '_', and no '-' first");
                return Err(Error::bad_option(&format!("name={wanted}"), &expected));
            }
            let lock = File::open(folder(&self.directory)).and_then(sys::FileLock::wait_for);
            _exclusive = Some(lock.map_err(Error::system("lock the fabric's folder"))?);
            let (others, mut number) = (running(&self.directory), 1);
            name.clone_from(wanted);
            while others.iter().any(|other| other.name == name) {
                number += 1;
                name = format!("{wanted}.{number}");
            }
        }
        let card = self.beacon.card();
        card.name.iter().zip(name.bytes()).for_each(|(place, byte)| place.store(byte, Relaxed));
        card.infiniband.store((config.link_layer == LinkLayer::InfiniBand).into(), Relaxed);
        self.show_link(!config.physical);
        card.process.store(std::process::id(), Release);
        Ok(name)
    }

    /// Stores only a change, because peers keep reading the bell beside it.
    pub(crate) fn show_link(&self, up: bool) {
        let shown = &self.beacon.card().link_up;
        if shown.load(Relaxed) != u8::from(up) {
            shown.store(up.into(), Relaxed);
        }
    }

    pub(crate) fn show_capture(&self, inode: u64) {
        self.beacon.card().capture.store(inode, Relaxed);
    }

    /// The inode of the file that another function on the fabric captures to.
    pub(crate) fn capture_of(&self, address: Ipv4Addr) -> Option<u64> {
        Some(Beacon::open(&self.directory.beacon(address)).ok()?.card().capture.load(Relaxed))
    }
}
