//! A function's two files, which it makes again if they are removed, as systemd does when a user logs out.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use hwmodel::Mac;
use rustix::io::DupFlags;

use super::directory::{PROMISCUOUS, file_error};
use super::proxied::link_name;
use super::{PresencePage, ShmPort};
use crate::error::Error;
use crate::port::Listening;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Files {
    /// The presence page's and the socket's.
    inodes: [Option<u64>; 2],
    /// The names of the links to its page.
    links: BTreeSet<String>,
    next_check: Duration,
    /// The function has been active since the last check, so a new peer may be about to look for it.
    pub(super) check_owed: bool,
}

impl Files {
    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.check_owed.then_some(self.next_check)
    }
}

impl ShmPort {
    fn inodes(&self) -> [Option<u64>; 2] {
        [self.directory.page(self.address), self.directory.socket(self.address)]
            .map(|path| fs::symlink_metadata(path).ok().map(|found| found.ino()))
    }

    pub(super) fn note_files(&mut self) {
        self.files.inodes = self.inodes();
    }

    /// Takes these frames from now on. Those for its own MAC, or a broadcast or multicast one, come unasked.
    pub(crate) fn listen(&mut self, listening: &Listening) {
        let (fixed, free): (Vec<&Mac>, Vec<_>) =
            listening.macs.iter().partition(|mac| mac.to_ipv4().is_some());
        for mac in fixed {
            self.explain_once(format!("no frame for {mac} will come: that is the MAC of another address"));
        }
        let promiscuous = listening.promiscuous.then(|| PROMISCUOUS.into());
        self.presence.identity().proxied.set(listening.proxied);
        let proxied =
            listening.proxied.map(|held| held.0).filter(|(ip, _)| *ip != self.address).map(link_name);
        let links: BTreeSet<_> =
            free.iter().map(ToString::to_string).chain(promiscuous).chain(proxied).collect();
        let before = std::mem::replace(&mut self.files.links, links.clone());
        before.difference(&links).for_each(|name| self.directory.unlink(name, self.address));
        for name in links.difference(&before) {
            if let Err(error) = self.directory.link(name, self.address) {
                self.explain_once(format!("no frame for {name} will come: {error}"));
            }
        }
    }

    /// Whether its files were removed, and another function has taken the address since.
    pub(super) fn has_lost_address(&self) -> bool {
        let [presence, _] = self.inodes();
        presence.is_some() && presence != self.files.inodes[0]
    }

    /// Checks the files, unless that was done just now.
    pub(crate) fn keep_files(&mut self, now: Duration) {
        if now < self.files.next_check {
            return;
        }
        (self.files.next_check, self.files.check_owed) = (now + CHECK_INTERVAL, false);
        self.spare.refill();
        self.outbound.forget_aliases();
        if self.inodes() != self.files.inodes
            && let Err(error) = self.restore_files()
        {
            self.explain_once(format!("its files were removed, and no new peer can reach it: {error}"));
        }
    }

    fn restore_files(&mut self) -> Result<(), Error> {
        let exclusive = self.directory.lock()?;
        let [presence, socket] = [self.directory.page(self.address), self.directory.socket(self.address)];
        if self.inodes()[0] != self.files.inodes[0] {
            let moved = PresencePage::create(&presence).and_then(|new| self.presence.move_to(new));
            moved.map_err(|error| file_error(&presence, error))?;
            self.files.inodes[0] = self.inodes()[0];
        }
        if self.inodes()[1] != self.files.inodes[1] {
            self.read_socket();
            let new = UnixDatagram::bind(&socket).map_err(|error| file_error(&socket, error))?;
            // It keeps its number, by which a forked child closes it.
            let mut old = OwnedFd::from(std::mem::replace(&mut self.socket, new));
            if rustix::io::dup3(&self.socket, &mut old, DupFlags::CLOEXEC).is_ok() {
                self.socket = old.into();
            }
        }
        self.note_files();
        drop(exclusive);
        self.files.links.iter().try_for_each(|name| self.directory.link(name, self.address))
    }
}
