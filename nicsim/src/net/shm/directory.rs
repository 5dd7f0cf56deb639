//! A fabric's folder, which only its owner can enter. Each function has a presence page and a socket there.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hwmodel::Mac;

use super::FabricOptions;
use super::check_fabric_name;
use super::presence::PresencePage;
use crate::error::Error;
use crate::port::LinkLayer;
use crate::sys::ipc;

const SOCKET_EXTENSION: &str = ".sock";
/// The name that a promiscuous function claims, as if it were a MAC.
pub(super) const PROMISCUOUS: &str = "promiscuous";
/// Another fabric is looked at only if nobody has joined or left it for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Directory {
    name: String,
    path: PathBuf,
}

impl Directory {
    pub(super) fn of(options: &FabricOptions) -> Result<Self, Error> {
        let from_environment = || std::env::var_os("BAREVERBS_FABRIC").filter(|name| !name.is_empty());
        let name = options.name.clone().or_else(|| Some(from_environment()?.to_string_lossy().into_owned()));
        let name = name.unwrap_or_else(|| "default".into());
        check_fabric_name(if options.name.is_some() { "fabric" } else { "BAREVERBS_FABRIC" }, &name)?;
        let root = std::env::var_os("BAREVERBS_FABRIC_DIR").filter(|root| !root.is_empty());
        let root = root.map_or_else(|| "/dev/shm".into(), PathBuf::from);
        let given = Self { path: root.join(prefix() + &name), name };
        // A relative path would lead elsewhere after a `chdir`, but it may be the only one that is short enough.
        let absolute = std::path::absolute(&given.path).map(|path| Self { path, name: given.name.clone() });
        let fits = |absolute: &Self| SocketAddr::from_pathname(absolute.socket(Ipv4Addr::BROADCAST)).is_ok();
        Ok(absolute.ok().filter(fits).unwrap_or(given))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn page(&self, address: Ipv4Addr) -> PathBuf {
        self.path.join(address.to_string())
    }

    pub(super) fn socket(&self, address: Ipv4Addr) -> PathBuf {
        self.path.join(format!("{address}{SOCKET_EXTENSION}"))
    }

    /// Takes the configured address or a free one, after clearing away the files of functions that have died.
    pub(super) fn claim(&self, options: &FabricOptions) -> Result<(Ipv4Addr, PresencePage), Error> {
        let _exclusive = self.lock()?;
        self.sweep();
        loop {
            let address = options.address.unwrap_or_else(|| random_address(options.link_layer));
            let path = self.page(address);
            match PresencePage::create(&path) {
                Ok(presence) => return Ok((address, presence)),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    if options.address.is_some() {
                        return Err(Error::AddressTaken { address, fabric: self.name.clone() });
                    }
                }
                Err(error) => return Err(file_error(&path, error)),
            }
        }
    }

    /// Removes a function's files, and the folder if it was the last.
    pub(super) fn leave(&self, address: Ipv4Addr) {
        let exclusive = self.lock();
        self.remove(address);
        self.sweep();
        let was_last = fs::remove_dir(&self.path).is_ok();
        drop(exclusive);
        if was_last {
            self.sweep_abandoned_fabrics();
        }
    }

    /// Nobody may ever again join a fabric that was named for one test, to clear away its dead.
    fn sweep_abandoned_fabrics(&self) {
        let (prefix, siblings) = (prefix(), self.path.parent().and_then(|root| fs::read_dir(root).ok()));
        for entry in siblings.into_iter().flatten().flatten() {
            if let Some(name) = entry.file_name().to_str().and_then(|name| name.strip_prefix(&prefix))
                && let Ok(changed) = entry.metadata().and_then(|found| found.modified())
                && changed.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
                && let fabric = (Self { name: name.into(), path: entry.path() })
                && let Ok(Some(_exclusive)) = fabric.lock_existing()
            {
                fabric.sweep();
                let _ = fs::remove_dir(&fabric.path);
            }
        }
    }

    /// Makes the folder if need be, and locks it against other functions that are joining or leaving.
    pub(super) fn lock(&self) -> Result<ipc::FileLock, Error> {
        loop {
            match DirBuilder::new().mode(0o700).create(&self.path) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(file_error(&self.path, error));
                }
                _ => {}
            }
            match self.lock_existing() {
                Ok(Some(lock)) => return Ok(lock),
                Ok(None) => {
                    return Err(Error::FabricNotPrivate { path: self.path.clone(), uid: ipc::user_id() });
                }
                // The last function to leave has just removed it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(file_error(&self.path, error)),
            }
        }
    }

    /// `None` if the folder is not private.
    fn lock_existing(&self) -> io::Result<Option<ipc::FileLock>> {
        let found = fs::symlink_metadata(&self.path)?;
        if !found.is_dir() || found.uid() != ipc::user_id() || found.mode() & 0o077 != 0 {
            return Ok(None);
        }
        let folder = fs::File::open(&self.path)?;
        let inode = folder.metadata()?.ino();
        let lock = ipc::FileLock::wait_for(folder)?;
        if inode == found.ino() && inode == fs::symlink_metadata(&self.path)?.ino() {
            Ok(Some(lock))
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    /// Those of the functions that have files here.
    pub(super) fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    /// The address of the function that takes a MAC's frames. Most MACs hold it, and any other is a link to its page.
    pub(super) fn resolve(&self, mac: Mac) -> Option<Ipv4Addr> {
        mac.to_ipv4().or_else(|| self.follow(&mac.to_string()))
    }

    /// Makes two links to a function's page: `NAME@ADDRESS` for its claim, and `NAME`, which as on a switch goes to
    /// whoever claimed it last.
    pub(super) fn link(&self, name: &str, address: Ipv4Addr) -> Result<(), Error> {
        let _exclusive = self.lock()?;
        [format!("{name}@{address}"), name.into()].into_iter().try_for_each(|name| {
            let path = self.path.join(name);
            let _ = fs::remove_file(&path);
            symlink(address.to_string(), &path).map_err(|error| file_error(&path, error))
        })
    }

    /// Withdraws a function's claim.
    pub(super) fn unlink(&self, name: &str, address: Ipv4Addr) {
        let _exclusive = self.lock();
        let _ = fs::remove_file(self.path.join(format!("{name}@{address}")));
        if self.follow(name) == Some(address) {
            let _ = fs::remove_file(self.path.join(name));
            self.pass_on_links();
        }
    }

    /// Gives each name that has lost its link to a function that still claims it, such as a bond's other member.
    fn pass_on_links(&self) {
        for (name, address) in self.claims() {
            let _ = symlink(address.to_string(), self.path.join(name));
        }
    }

    fn claims(&self) -> impl Iterator<Item = (String, Ipv4Addr)> {
        fs::read_dir(&self.path).into_iter().flatten().flatten().filter_map(|entry| {
            let file_name = entry.file_name();
            let (name, address) = file_name.to_str()?.split_once('@')?;
            Some((name.into(), address.parse().ok()?))
        })
    }

    pub(super) fn follow(&self, name: &str) -> Option<Ipv4Addr> {
        fs::read_link(self.path.join(name)).ok()?.to_str()?.parse().ok()
    }

    /// The functions that take the frames for a MAC that nobody has.
    pub(super) fn promiscuous(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.claims().filter(|(name, _)| name == PROMISCUOUS).map(|(_, address)| address)
    }

    fn sweep(&self) {
        let dead = self.addresses().filter(|&address| PresencePage::is_gone(&self.page(address)));
        dead.for_each(|address| self.remove(address));
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) && !entry.path().exists() {
                let _ = fs::remove_file(entry.path());
            }
        }
        self.pass_on_links();
    }

    fn remove(&self, address: Ipv4Addr) {
        let _ = fs::remove_file(self.socket(address));
        let _ = fs::remove_file(self.page(address));
    }
}

/// What the names of this user's fabrics' folders start with.
fn prefix() -> String {
    format!("bareverbs-{}-", ipc::user_id())
}

pub(super) fn file_error(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            Error::SharedMemoryFull { path: path.into() }
        }
        _ => Error::system(format!("make {} (BAREVERBS_FABRIC_DIR moves it)", path.display()))(error),
    }
}

/// Random, so that functions on different fabrics can meet over a socket link, and a new function does not get
/// frames that were meant for a dead one.
fn random_address(link_layer: LinkLayer) -> Ipv4Addr {
    let [a, b, c, ..] = RandomState::new().hash_one(std::process::id()).to_le_bytes();
    match link_layer {
        // The last two bytes are a unicast LID.
        LinkLayer::InfiniBand => Ipv4Addr::new(127, 255, 1 + b % 0xbf, c),
        LinkLayer::Ethernet => Ipv4Addr::new(127, 1 + a % 254, b, 1 + c % 254),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_to_leave_clears_abandoned_fabrics_and_spares_living_ones() {
        let root = tempfile::tempdir().unwrap();
        let [own, dead, living] = ["own", "dead", "living"].map(|name| {
            let fabric = Directory { name: name.into(), path: root.path().join(prefix() + name) };
            let (address, presence) = fabric.claim(&FabricOptions::default()).unwrap();
            fs::File::open(&fabric.path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
            (fabric, address, presence)
        });
        drop(dead.2);
        own.0.leave(own.1);
        assert!(!own.0.path.exists() && !dead.0.path.exists() && living.0.page(living.1).exists());
    }
}
