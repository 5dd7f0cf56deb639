//! Checks that no file which a subcommand writes is also one of its inputs or other outputs, by whatever name.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::support::failure::{Failure, Outcome};
use crate::support::variables;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    Output,
    /// Any number of functions can add to one.
    Capture,
    /// Stdout or stderr, which the caller may join.
    Stream,
}

#[derive(PartialEq)]
enum Identity {
    Inode(u64, u64),
    /// Where it would be made.
    Absent(PathBuf),
}

impl Identity {
    /// Only a regular file has contents to lose.
    fn of_found(found: &Metadata) -> Option<Self> {
        found.is_file().then(|| Self::Inode(found.dev(), found.ino()))
    }

    fn of(path: &Path) -> Option<Self> {
        if let Ok(found) = path.metadata() {
            return Self::of_found(&found);
        }
        let follow = |link: &PathBuf| Some(link.with_file_name(fs::read_link(link).ok()?));
        let target = std::iter::successors(std::path::absolute(path).ok(), follow).take(MOST_LINKS).last()?;
        Some(Self::Absent(target.parent()?.canonicalize().ok()?.join(target.file_name()?)))
    }
}

/// The files that have been named so far, and what to call each.
pub struct Distinct(Vec<(Identity, Role, String)>);

impl Distinct {
    /// Starts with the standard streams.
    pub fn new() -> Self {
        let streams = [("stdin", Role::Input), ("stdout", Role::Stream), ("stderr", Role::Stream)];
        let known = streams.into_iter().enumerate().filter_map(|(number, (name, role))| {
            let found = fs::metadata(format!("/proc/self/fd/{number}")).ok()?;
            Some((Identity::of_found(&found)?, role, name.to_owned()))
        });
        Self(known.collect())
    }

    pub fn add(&mut self, role: Role, what: &str, path: &Path) -> Outcome {
        let Some(identity) = Identity::of(path) else { return Ok(()) };
        let name = format!("{what} {}", path.display());
        let clashes = |other| other != role || role == Role::Output;
        if let Some((.., earlier)) =
            self.0.iter().find(|(known, other, _)| *known == identity && clashes(*other))
        {
            return Err(Failure::usage(format!("{earlier} and {name} are the same file; give each its own")));
        }
        self.0.push((identity, role, name));
        Ok(())
    }

    /// Adds the files in a device string.
    pub fn add_device(&mut self, device: &str) -> Outcome {
        variables::options_of(device).try_for_each(|option| {
            let path = Path::new(option.split_once('=').unwrap_or_default().1.trim());
            match variables::key(option).as_str() {
                "faults" => self.add(Role::Input, "the fault file", path),
                "pcap" => self.add(Role::Capture, "the capture", path),
                _ => Ok(()),
            }
        })
    }
}
