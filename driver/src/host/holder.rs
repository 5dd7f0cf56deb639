//! Finds the process that has an IOMMU group open, since VFIO says only that it is busy.

use std::fmt;
use std::fs;

use super::{Host, list};

/// A process that owns an IOMMU group. It prints as `process 4242 (name)`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// Its process id.
    pub pid: u32,
    /// The name of its program.
    pub name: String,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} ({})", self.pid, self.name.escape_debug())
    }
}

#[doc(hidden)]
impl Host {
    /// The process that has `group` open. Only root can see other users' processes.
    pub fn group_holder(&self, group: u32) -> Option<Holder> {
        let node = self.group_node(group);
        let processes = self.path("/proc");
        list(&processes).ok()?.iter().find_map(|entry| {
            let pid = entry.parse().ok()?;
            let process = processes.join(entry);
            let mut descriptors = fs::read_dir(process.join("fd")).ok()?.flatten();
            descriptors.find(|descriptor| fs::read_link(descriptor.path()).is_ok_and(|file| file == node))?;
            let name = fs::read_to_string(process.join("comm")).unwrap_or_default();
            Some(Holder { pid, name: name.trim_end().to_owned() })
        })
    }
}
